import sys

import pytest
import torch
from support import three_pass
from support.clips import ROOT, r2_row, write_rows
from support.runs import (
    SFT_SETTINGS,
    StopAt,
    assert_same_weights,
    flags,
    make_trainer,
    metrics,
    run,
    skipped,
    train,
    weights,
)
from support.tiny import ALL_FAMILIES
from transformers import AutoModelForImageTextToText, AutoProcessor

from open_r1_video import evaluate, sft
from open_r1_video.data.formats.files import read_lines
from open_r1_video.data.messages import Turn
from open_r1_video.errors import UserError

TURNS = ["<video>Who?", "A man.", "Where?", "<think]Look.</think\n<answer]Here", "Why?", "No idea <|im_end|>"]
DIALOGUE = {
    "id": "talk",
    "video": "long.mp4",
    "messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(TURNS)],
}
TARGETS = ["A man.", "<think>\nLook.\n</think>\n<answer>\nHere\n</answer>", "No idea <|im_end|>"]


@pytest.mark.parametrize("family", [*ALL_FAMILIES, "qwen3_thinking"])
def test_the_update_is_that_of_each_reply_after_its_own_prompt(tiny, media, tmp_path, family):
    rows = [{**DIALOGUE, "messages": DIALOGUE["messages"][:4]}, {"question": "2 + 2?", "answer": 4}]
    trainer = train(tiny(family), rows, media, tmp_path, method="sft", freeze_vision=False, learning_rate=0.1)
    model, processor = AutoModelForImageTextToText.from_pretrained(tiny(family)), trainer.processing_class
    talk, sums = (trainer.builder(sample) for sample in trainer.train_dataset.samples)
    assert talk.student.turns[1:] == (Turn("assistant", ("A man.",)), Turn("user", ("Where?",)))
    losses = []
    for turns, target in (
        (talk.student.turns[:1], TARGETS[0]),
        (talk.student.turns, TARGETS[1]),
        (sums.student.turns, "4"),
    ):
        inputs = three_pass.processor_inputs(processor, turns, talk.pixels)
        thought, _, answer = target.removeprefix("<think>\n").rpartition("\n</think>\n")
        if family in ("qwen3_thinking", "qwen3_5_moe"):
            target = f"{thought}\n</think>\n\n{answer}"
            if not thought:  # the prompt's last line break joins the reply's first
                target = f"\n{target}"
                length = inputs["input_ids"].shape
                inputs = {name: each[:, :-1] if each.shape == length else each for name, each in inputs.items()}
        elif family == "qwen3_5":
            target = answer
        ids = processor.tokenizer.encode(" " * (family == "smol") + target + processor.tokenizer.eos_token)
        losses.append(
            torch.nn.functional.cross_entropy(
                three_pass.completion_logits(model, inputs, ids), torch.tensor(ids), reduction="none"
            )
        )
    loss = torch.cat(losses).mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_weights(weights(trainer.model), weights(model))
    assert len(trainer.passages(talk)) == 1 + (family in ("qwen3_thinking", "qwen3_5", "qwen3_5_moe"))


def test_only_replies_are_learnt_with_their_tags_repaired_and_their_text_as_text(tiny, media, tmp_path):
    trainer = make_trainer(tiny(), [DIALOGUE], media, tmp_path, method="sft")
    [passage], tokenizer = trainer.passages(trainer.builder(trainer.train_dataset[0])), trainer.family.tokenizer
    learnt = [(passage.prompt.ids + passage.reply)[at] for at in passage.learnt]
    assert tokenizer.decode(learnt) == "".join(f"{target}<|im_end|>" for target in TARGETS)
    assert (learnt.count(tokenizer.eos_token_id), len(passage.prompt.visuals)) == (3, 1)


@pytest.mark.slow
def test_it_fits_a_few_rows_of_several_forms(tiny, media, tmp_path):
    rows = [r2_row("r2"), {"question": "Which?", "options": ["x", "y"], "answer": "x", "video": "other.mp4"}]
    rows.append({"problem": "How many?", "solution": "<answer>7</answer>", "process": "Count.", "path": "still.png"})
    data = flags(jsonl_path=write_rows(tmp_path / "a.jsonl", rows), video_base_dir=media)
    settings = {**SFT_SETTINGS, "optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 90, "rows_per_step": 3}
    sft.main([*data, *flags(model_name_or_path=tiny("qwen3_thinking"), output_dir=tmp_path / "out", **settings)])
    AutoProcessor.from_pretrained(tmp_path / "out")
    # The tiny checkpoint stops at many ordinary tokens, so that rollouts differ in length.
    (tmp_path / "out/generation_config.json").write_text("{}")
    summary = evaluate.main(
        [*data, *flags(model_name_or_path=tmp_path / "out", output_dir=tmp_path / "eval", bf16=False)]
    )
    assert summary["trained"]["accuracy"] == 1
    assert (
        read_lines(tmp_path / "eval/predictions.jsonl")[2]["response"] == "Count.\n</think>\n\n<answer>\n7\n</answer>"
    )


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_a_long_reply_is_never_cut(tiny, media, tmp_path):
    rows = [DIALOGUE, r2_row(0), {"id": "long", "question": "?", "answer": "x" * 300}, {"id": "none", "question": "?"}]
    settings = {"method": "sft", "optim": "adamw_torch", "learning_rate": 1e-2, "num_train_epochs": 2}
    settings.update(save_strategy="steps", save_steps=1, per_device_train_batch_size=1)
    whole = train(tiny(), rows, media, tmp_path / "whole", **settings)
    train(tiny(), rows, media, tmp_path / "run", extras={"callbacks": [StopAt(2)]}, **settings)
    assert_same_weights(
        weights(train(tiny(), rows, media, tmp_path / "run", resume="auto", **settings).model), weights(whole.model), 0
    )
    assert [(line["id"], line["reason"][:13]) for line in skipped(tmp_path / "run")] == [
        ("none", "no answer to "),
        ("long", "its reply has"),
    ]


@pytest.mark.parametrize("flag", ["temperature", "num_generations"])
def test_a_sampling_flag_is_refused(flag):
    with pytest.raises(UserError, match=f"--{flag} does not apply to SFT"):
        sft.main(["--model_name_or_path=unread", f"--{flag}=2"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "recipe"),
    [("sft", None), pytest.param("grpo", None, marks=pytest.mark.exhaustive), ("grpo", "grpo_sdpo_2b")],
)
def test_the_slurm_templates_reach_their_commands_from_a_spool_folder(tiny, media, tmp_path, job, recipe):
    (tmp_path / "slurm_script").write_text((ROOT / f"slurm/{job}_2b.sbatch").read_text())
    env = {"MODEL_PATH": tiny(), "DATA_PATH": write_rows(tmp_path / "a.jsonl", [r2_row(0)]), "VIDEO_BASE_DIR": media}
    env.update(SLURM_SUBMIT_DIR=ROOT, VENV=sys.prefix, NUM_GPUS=4, RECIPE=recipe and ROOT / f"recipes/{recipe}.yaml")
    said = run(["bash", "slurm_script", "--dry_run=true"], env, cwd=tmp_path).stdout
    assert all(text in said for text in (f"{job.upper()} Training Configuration", "of 32 rows each", "ZeRO-2"))
    assert ("Teacher prompt" in said) == bool(recipe)
