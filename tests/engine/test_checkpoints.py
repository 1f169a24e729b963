"""Saving, resuming, and never losing an earlier run."""

import inspect
import json
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel
from support.clips import r2_row, unlike_rows
from support.runs import (
    StopAt,
    assert_same_weights,
    largest_change,
    make_trainer,
    metrics,
    rollouts,
    saved_weights,
    train,
    weights,
)
from support.tiny import ALL_FAMILIES
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer

from open_r1_video.checkpoint import checkpoints, resuming
from open_r1_video.engine.weight_copy import WeightCopy
from open_r1_video.errors import UserError

SAVING = {"save_strategy": "steps", "save_steps": 1}


def names(folder):
    return [path.name for path in checkpoints.all_checkpoints(folder)]


def test_the_private_method_that_we_extend_is_unchanged():
    assert list(inspect.signature(Trainer._save_checkpoint).parameters) == ["self", "model", "trial"]
    assert "self.args.save_total_limit" in inspect.getsource(Trainer._save_checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_saved_model_loads_with_plain_transformers(tiny, media, tmp_path, family, lora):
    trainer = train(tiny(family, tied=lora), unlike_rows(), media, tmp_path, use_peft=lora)
    trainer.save_model()
    source, saved = saved_weights(tiny(family, tied=lora)), saved_weights(tmp_path)
    source.pop("mtp.norm.weight", None)
    assert saved.keys() == source.keys()
    changed = {name for name in source if not torch.equal(source[name], saved[name])}
    assert changed
    assert not any(part in name for name in changed for part in ("visual", "vision_model", "connector"))
    ids = AutoProcessor.from_pretrained(tmp_path).tokenizer("Hello", return_tensors="pt").input_ids
    models = [AutoModelForImageTextToText.from_pretrained(tmp_path)]
    if lora:
        base = AutoModelForImageTextToText.from_pretrained(tiny(family))
        models.append(PeftModel.from_pretrained(base, tmp_path / "adapter"))
    for model in models:
        torch.testing.assert_close(model(input_ids=ids).logits, trainer.model(input_ids=ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "teacher", "lora"),
    [
        ("qwen3", "ema", False),
        ("qwen3", "ema", True),
        ("qwen2", "frozen", False),
        ("smol", "live", True),
        ("qwen3_5", "ema", True),
        ("qwen3_moe", "live", False),
        ("qwen3_5_moe", "ema", False),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tiny, media, tmp_path, family, teacher, lora):
    settings = {"teacher": teacher, "use_peft": lora, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
    settings.update(optim="adamw_torch", learning_rate=1e-2, lr_scheduler_type="linear", lora_dropout=0.1)
    run = tiny(family), unlike_rows(), media
    whole = train(*run, tmp_path / "whole", **settings)
    train(*run, tmp_path / "broken", extras={"callbacks": [StopAt(3)]}, resume="auto", **settings)
    resumed = train(*run, tmp_path / "broken", resume_from_checkpoint="auto", **settings)
    assert_same_weights(weights(resumed.model), weights(whole.model), 0)
    assert [line["step"] for line in metrics(tmp_path / "broken")] == [1, 2, 3, 4, 5, 6]
    assert rollouts(tmp_path / "broken") == rollouts(tmp_path / "whole")
    assert names(tmp_path / "broken") == ["checkpoint-4", "checkpoint-6"]


def test_a_new_run_leaves_an_earlier_one_alone_unless_told(tiny, media, tmp_path):
    train(tiny(), unlike_rows(), media, tmp_path, use_peft=True, **SAVING).save_model()
    (tmp_path / "notes.txt").write_text("mine")
    before = metrics(tmp_path)
    with pytest.raises(UserError, match=r"already holds checkpoint-2 .* --overwrite_output_dir"):
        train(tiny(), [r2_row(0)], media, tmp_path)
    assert (metrics(tmp_path), names(tmp_path)) == (before, ["checkpoint-2", "checkpoint-3"])
    train(tiny(), [r2_row(0)], media, tmp_path, overwrite_output_dir=True, **SAVING)
    assert (len(metrics(tmp_path)), names(tmp_path)) == (1, ["checkpoint-1"])
    assert not (tmp_path / "adapter").exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_resuming_does_not_overwrite_later_or_foreign_checkpoints(tiny, media, tmp_path):
    train(tiny(), unlike_rows(), media, tmp_path / "ours", **SAVING)
    with pytest.raises(UserError, match="already holds checkpoint-3"):
        train(tiny(), unlike_rows(), media, tmp_path / "ours", resume=tmp_path / "ours/checkpoint-2")
    (tmp_path / "theirs/checkpoint-9").mkdir(parents=True)
    with pytest.raises(UserError, match="already holds checkpoint-9"):
        train(tiny(), unlike_rows(), media, tmp_path / "theirs", resume="auto")


@pytest.mark.slow
@pytest.mark.parametrize("failing_save", [1, 3])
def test_a_failed_save_leaves_the_previous_checkpoint_whole(tiny, media, tmp_path, failing_save):
    settings = {"teacher": "ema", "save_total_limit": 1, **SAVING}
    whole = train(tiny(), unlike_rows(), media, tmp_path / "whole", **settings)
    save = WeightCopy.save

    def full_disk(self, folder):
        if folder.name == f"checkpoint-{failing_save}":
            raise OSError(28, "No space left on device")
        save(self, folder)

    with mock.patch.object(WeightCopy, "save", full_disk), pytest.raises((OSError, UserError), match="No space"):
        train(tiny(), unlike_rows(), media, tmp_path / "run", **settings)
    assert bool(checkpoints.read_manifest(tmp_path / "run/checkpoint-2")) == (failing_save == 3)
    resumed = train(tiny(), unlike_rows(), media, tmp_path / "run", resume="auto", **settings)
    assert_same_weights(weights(resumed.model), weights(whole.model), 0)


def test_auto_passes_over_a_checkpoint_with_a_cut_file(tiny, media, tmp_path):
    trainer = train(tiny(), unlike_rows(), media, tmp_path, **SAVING)
    (tmp_path / "checkpoint-3/optimizer.pt").write_bytes(b"cut")
    assert resuming.find_resume(trainer.args, "auto") == tmp_path / "checkpoint-2"
    with pytest.raises(UserError, match="not a complete checkpoint"):
        resuming.find_resume(trainer.args, str(tmp_path / "checkpoint-3"))


def test_a_checkpoint_that_does_not_match_is_refused_with_the_way_out(tiny, media, tmp_path):
    train(tiny(), [r2_row(0)], media, tmp_path, **SAVING)
    for change, said in (
        ({"teacher": "ema"}, "--teacher frozen"),
        ({"gradient_accumulation_steps": 2}, "2 rows a step"),
    ):
        with pytest.raises(UserError, match=f"was saved with {said}.* --model_name_or_path"):
            train(tiny(), [r2_row(0)], media, tmp_path, resume="auto", **change)
    manifest = tmp_path / "checkpoint-1/checkpoint.json"
    assert json.loads(manifest.read_text())["format_version"] == 1
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="newer release"):
        train(tiny(), [r2_row(0)], media, tmp_path, resume="auto")


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"target_modules": ["lm_head"]}], ids=str
)
def test_adapters_that_cannot_be_merged_exactly_are_refused(tiny, media, tmp_path, options):
    with pytest.raises(UserError, match="not supported"):
        make_trainer(tiny(tied=False), [r2_row(0)], media, tmp_path, extras={"peft_config": LoraConfig(**options)})


def test_lora_reaches_the_tower_only_when_it_is_not_frozen(tiny, media, tmp_path):
    for frozen in (True, False):
        settings = {"use_peft": True, "lora_target_modules": ["q_proj"], "freeze_vision": frozen, "teacher": "ema"}
        trainer = make_trainer(tiny("smol"), [r2_row(0)], media, tmp_path / str(frozen), **settings)
        before = {name: value for name, value in weights(trainer.model).items() if "vision_model" in name}
        trainer.train()
        assert (largest_change(before, weights(trainer.model)) == 0) == frozen
        assert all("lora_" in name for name in trainer.weights.copies["teacher"].names.values())
