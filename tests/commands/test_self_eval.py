"""Launch scripts from self_eval run here, and its objective is within reach."""

import copy
import re
from unittest import mock

import numpy as np
import pytest
import torch
from support import three_pass
from support.clips import r2_row, unlike_rows, write_rows
from support.runs import flags, make_trainer, metrics, rollouts, weights
from transformers import AutoModelForImageTextToText

from open_r1_video import cli, sdpo
from open_r1_video.data.context import key_frames
from open_r1_video.data.media.video import index_video
from open_r1_video.data.messages import Media
from open_r1_video.engine import command
from open_r1_video.errors import UserError
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.trainer import SDPOConfig

# Every flag of its two SDPO scripts, but for paths, DeepSpeed and SwanLab. Replies are shorter.
SCRIPT = """
--include_answer true --include_temporal_text true --include_temporal_video true --include_reasoning false
--temporal_fps 1.0 --temporal_max_frames 8 --max_temporal_segments 5 --point_frames_count 4 --point_frames_range 1.0
--use_fixed_teacher true --divergence_method top_k --divergence_top_k 100 --max_prompt_length 16384
--max_completion_length 4 --learning_rate 2e-6 --beta 0.04 --warmup_ratio 0.05 --per_device_train_batch_size 8
--gradient_accumulation_steps 1 --num_train_epochs 1 --bf16 true --torch_dtype bfloat16 --gradient_checkpointing true
--attn_implementation flash_attention_2 --logging_steps 1 --run_name trial --save_steps 100 --save_only_model true
--data_seed 42 --dataloader_pin_memory false --remove_unused_columns false --teacher_temporal_max_pixels 16384
--max_train_samples 1000 --max_total_extra_frames 48
"""
HERE = flags(use_cpu=True, report_to="none", dataloader_num_workers=0)


def parse(words, tmp_path):
    common = flags(model_name_or_path="org/model", output_dir=tmp_path)
    return command.parse(SDPOConfig, [*common, *HERE, *words.split()], "")


def test_its_script_trains_and_is_told_what_differs(tiny, media, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.json", [r2_row(0), r2_row(1, "other.mp4")])
    paths = {"model_name_or_path": tiny(), "teacher_model_path": tiny(seed=5, width=64), "video_base_dir": media}
    sdpo.main([*SCRIPT.split(), *HERE, *flags(**paths, jsonl_path=data, output_dir=tmp_path / "run")])
    assert metrics(tmp_path / "run")[0]["loss"] > 0
    assert rollouts(tmp_path / "run")[0]["teacher_prompt"].partition("[Key Temporal Frames]")[2].count("seconds>") == 5
    [line] = [line for line in capsys.readouterr().err.splitlines() if "--config sdpo_self_eval" in line]

    # The line's own flags are the recipe, and the recorded settings are ours alone.
    advised = " ".join(re.findall(r"--\w+ \w+", line.partition("are the JSD")[2])).split()
    recipe = cli.parse_settings(SDPOConfig, ["--config=sdpo_self_eval"], "")
    assert (
        cli.parse_settings(SDPOConfig, advised, "")
        | {"fps": 1, "max_frames": 32, "teacher": "live", "eval_ratio": "auto"}
        == recipe
    )
    recorded = cli.parse_settings(SDPOConfig, [f"--config={tmp_path}/run/config.yaml"], "")
    assert (recorded["teacher"], recorded["teacher_frame_max_pixels"], recorded["temporal_fps"]) == ("frozen", 16384, 1)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("words", "expected", "said"),
    [
        ("--use_fixed_teacher", {"teacher": "frozen"}, "sdpo_self_eval"),
        ("--use_fixed_teacher false --teacher_model_path big", {"teacher_model_path": None}, "path is not used"),
        ("--use_fixed_teacher false --config sdpo_2b --deepspeed=", {"teacher": "live"}, "sdpo_self_eval"),
        ("--use_fixed_teacher false --teacher ema", {"teacher": "ema"}, "sdpo_self_eval"),
        ("--beta 0.04 --teacher_model_path big", {"teacher": "frozen", "jsd_beta": 0.5}, "is the teacher here"),
        ("--divergence_method k3", {"divergence": "forward_kl"}, "sdpo_self_eval"),
        ("--max_total_extra_frames 9", {"divergence": "jsd", "temporal_fps": None}, "sdpo_self_eval"),
        ("--model_revision main --dataset_test_split test", {"model_name_or_path": "org/model"}, "split is not used"),
    ],
)
def test_what_its_flags_stand_for(tmp_path, capsys, words, expected, said):
    args = parse(words, tmp_path)
    assert {name: getattr(args, name) for name in expected} == expected
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--use_fixed_teacher true --teacher ema", "disagree"),
        ("--use_fixed_teacher false --teacher frozen", "disagree"),
        ("--teacher_temporal_max_pixels 9000 --teacher_frame_max_pixels 8000", "disagree"),
        ("--divergence_method k3 --divergence reverse_kl", "use --divergence_method sampled"),
        ("--divergence_method k3 --divergence_clip 1", "would bias"),
        ("--temporal_fps 0", "--temporal_fps must be a number above 0"),
        ("--model_revision v2 --model_name_or_path .", "needs a Hub id"),
    ],
)
def test_what_cannot_take_effect_is_refused(tmp_path, words, message):
    with pytest.raises(UserError, match=message):
        parse(words, tmp_path)


def test_a_revision_is_read_from_the_hubs_cache(tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--org--model", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert parse("--model_revision v2", tmp_path).model_name_or_path == str(repository / "snapshots" / commit)
    with pytest.raises(UserError, match="cannot fetch org/model at --model_revision v3"):
        parse("--model_revision v3", tmp_path)
    with pytest.raises(UserError, match="--temporal_fps must be"):  # before any download
        parse("--model_revision v3 --temporal_fps 0", tmp_path)


def test_a_datasets_test_split_is_evaluated_on(media, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/train.jsonl", [r2_row("seen")])
    write_rows(tmp_path / "data/test.jsonl", [r2_row("unseen", "other.mp4")])
    words = f"--dataset_name {tmp_path}/data --dataset_config default --dataset_test_split test --eval_strategy epoch"
    parts = sdpo.SDPOTrainer.load_data(parse(f"{words} --video_base_dir {media}", tmp_path / "run"))
    assert [[sample.origin.id for sample in part.samples] for part in parts] == [["seen"], ["unseen"]]


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, [4, 4, 4, 4, 4]),
        ({"temporal_fps": 1.0, "temporal_max_frames": 5}, [1, 2, 5, 3, 4]),
        ({"temporal_fps": 2.0}, [1, 4, 8, 6, 4]),
        ({"temporal_max_frames": 2}, [1, 2, 2, 2, 4]),
        ({"temporal_fps": 2.0, "max_total_extra_frames": 23}, [1, 4, 8, 6, 4]),
        ({"temporal_fps": 2.0, "max_total_extra_frames": 12}, [1, 2, 4, 3, 2]),
    ],
)
def test_key_frames_by_rate_and_under_a_total(media, settings, counts):
    clip = str(media / "clock.mp4")  # 10 seconds
    spans = ((1.0, 1.4), (0.3, 2.3), (0.0, 9.0), (7.0, np.inf), (5.0, 5.0))
    found = key_frames(Media("video", clip), index_video(clip), spans, TeacherContextConfig(**settings))
    each = (
        key_frames(Media("video", clip), index_video(clip), (span,), TeacherContextConfig(**fixed))
        for span, count in zip(spans, counts, strict=True)
        for fixed in [{"temporal_frames_count": count, "point_frames_count": count}]
    )
    assert [label for label, _ in found] == [label for frames in each for label, _ in frames]


def its_loss(log_p, log_q, tokens, args):
    """At each position of one reply, from the formulas, for autograd."""
    if args.divergence_method == "k3":
        log_ratio = (log_q - log_p).gather(-1, tokens[:, None])[:, 0]
        return log_ratio.exp() - 1 - log_ratio
    if args.divergence_method == "top_k":
        top = log_q.topk(args.divergence_top_k).indices
        kept = [each.gather(-1, top).exp() for each in (log_p, log_q)]
        log_p, log_q = (torch.cat([each, 1 - each.sum(-1, keepdim=True)], -1).log() for each in kept)
    return (log_q.exp() * (log_q - log_p)).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "top_k", "k3"])
def test_the_recipe_gives_its_loss_and_gradients(tiny, media, tmp_path, method):
    recipe = cli.parse_settings(SDPOConfig, ["--config=sdpo_self_eval", f"--divergence_method={method}"], "")
    trainer = make_trainer(
        tiny(), unlike_rows(), media, tmp_path, **recipe | {"eval_ratio": 0}, rows_per_step=6, warmup_steps=0
    )
    trainer.train()

    student = AutoModelForImageTextToText.from_pretrained(tiny())
    examples = [trainer.builder(sample) for sample in trainer.train_dataset.samples]
    # The oracle takes the mean of all that it is given, so one value for each reply is a mean over replies.
    with mock.patch.object(three_pass, "plain_loss", lambda *arguments: its_loss(*arguments).mean()[None]):
        loss, rows = three_pass.step(
            student, copy.deepcopy(student), trainer.processing_class, examples, trainer.args, 0
        )
    assert len({len(completion) for completion, _ in rows.values()}) > 1
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss, rel=1e-4)
    assert student.model.visual.patch_embed.proj.weight.grad.any()
    torch.optim.SGD(student.parameters(), trainer.args.learning_rate).step()
    torch.testing.assert_close(weights(trainer.model), weights(student), atol=5e-6, rtol=0)
