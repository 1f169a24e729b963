"""Recipes, templates, the dry run and the preflight check."""

import json
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.clips import ROOT, r2_row, unlike_rows, write_rows
from support.runs import SDPO, SETTINGS, assert_same_weights, deepspeed_command, flags, metrics, run, train, weights
from support.shapes import qwen3_vl
from transformers import AutoProcessor

from open_r1_video import cli, preflight, sdpo
from open_r1_video.config_files import read_config
from open_r1_video.errors import UserError
from open_r1_video.models.qwen import Qwen3VL
from open_r1_video.planning import memory
from open_r1_video.trainer import SDPOConfig


def recipe(name, gpus, *extra):
    argv = [f"--config={ROOT}/recipes/{name}.yaml", "--dry_run", f"--dry_run_gpus={gpus}", *extra]
    return SDPOConfig(**cli.parse_settings(SDPOConfig, argv, ""))


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("recipes/sdpo_[0-9]*.yaml"))])
def test_recipes_take_32_rows_a_step_on_any_number_of_gpus(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for gpus in (1, 3, 8, 64):
        args = recipe(name, gpus)
        width = gpus * args.per_device_train_batch_size
        assert (args.step_rows, args.teacher, args.plan.zero["stage"] > 1) == (32, "frozen", True)
        assert 32 <= args.gradient_accumulation_steps * width < 32 + width


def test_accumulation_that_is_asked_for_wins_aloud():
    args = recipe("sdpo_2b", 2, "--gradient_accumulation_steps=1")
    assert args.step_rows == 4
    assert "makes a step 4 rows, in place of --rows_per_step 32" in args.notes[-1]


def test_a_config_cannot_be_its_own_base(tmp_path):
    (tmp_path / "a.yaml").write_text("base: b.yaml")
    (tmp_path / "b.yaml").write_text("base: a.yaml")
    with pytest.raises(UserError, match="is its own base"):
        read_config(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("name", "gpus", "gigabytes"),
    [("sdpo_2b", 1, 80), ("sdpo_2b_40gb", 2, 40), ("sdpo_7b", 8, 80), ("sdpo_7b_40gb", 8, 40)],
)
def test_by_the_estimate_each_recipe_fits_the_gpus_that_it_names(tiny, name, gpus, gigabytes):
    args = recipe(name, gpus)
    family = Qwen3VL(qwen3_vl("8B" if "7b" in name else "2B"), AutoProcessor.from_pretrained(tiny()))
    sizes = memory.Sizes.of(family, args)
    assert sizes.total == pytest.approx(8.77e9 if "7b" in name else 2.13e9, rel=0.005)
    needed = sum(memory.gpu_bytes(family, args, sizes, 2300, 2800).values()) / 1e9
    assert gigabytes / 2 < needed < gigabytes
    assert memory.checkpoint_bytes(args, sizes) == pytest.approx(116e9 if "7b" in name else 27e9, rel=0.1)
    with_ema = recipe(name, gpus, "--teacher=ema")  # the size that the jobs' warning times allow for
    assert memory.checkpoint_bytes(with_ema, sizes) == pytest.approx(150e9 if "7b" in name else 34e9, rel=0.1)


def test_a_smaller_rollout_batch_changes_nothing(tiny, media, tmp_path):
    runs = [
        train(tiny(), unlike_rows(), media, tmp_path / str(size), rows_per_step=5, rollout_batch_size=size)
        for size in (None, 2)
    ]
    assert_same_weights(*(weights(trainer.model) for trainer in runs))
    assert [line["rows"] for line in metrics(tmp_path / "2")] == [5, 1]


def test_a_dry_run_needs_no_weights_writes_nothing_and_foretells_the_run(tiny, media, tmp_path, capsys):
    bare = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    data = write_rows(tmp_path / "rows.jsonl", [*unlike_rows(), r2_row("bad", "broken.mp4")])
    settings = {**SETTINGS, "save_strategy": "epoch", "optim": "adamw_torch", "teacher": "ema", "rows_per_step": 7}
    common = flags(jsonl_path=data, video_base_dir=media, output_dir=tmp_path / "out", num_train_epochs=2, **settings)
    with mock.patch.object(memory, "checkpoint_bytes", wraps=memory.checkpoint_bytes) as estimate:
        sdpo.main([*common, f"--model_name_or_path={bare}", "--dry_run=true"])
    said = capsys.readouterr().out
    assert not (tmp_path / "out").exists()
    student, teacher = said.partition("Student prompt")[2].split("Teacher prompt")
    assert ("[Correct Answer]" in student, "[Correct Answer]" in teacher) == (False, True)
    assert all(text in said for text in ("line 7 (id bad): cannot read", "Steps: 2, of 7 rows", "memory per GPU"))
    sdpo.main([*common, f"--model_name_or_path={tiny()}"])
    shortest, longest = map(int, re.search(r"student: shortest (\d+), .* longest (\d+)", said).groups())
    assert [shortest < line["prompt_length"] < longest for line in metrics(tmp_path / "out")] == [True, True]
    files = json.loads((tmp_path / "out/checkpoint-2/checkpoint.json").read_text())["files"]
    assert memory.checkpoint_bytes(*estimate.call_args.args) == pytest.approx(sum(files.values()), rel=0.15)


@pytest.mark.slow
def test_the_template_takes_its_settings_from_the_environment_and_plans_for_the_job(tiny, media, tmp_path):
    shutil.copytree(media, tmp_path / "my $data")
    write_rows(tmp_path / "my $data/rows.jsonl", [r2_row(0)])
    env = {"MODEL_PATH": tiny(), "DATA_PATH": "my $data/rows.jsonl", "INCLUDE_REASONING": "false", "VENV": sys.prefix}
    command = ["bash", ROOT / "scripts/train_sdpo.sh", "--dry_run", "true", "--completion_prefix", "a  $b *"]
    said = run(command, {**env, "NUM_GPUS": 4, "GPU_TYPE": "a100-40gb"}, cwd=tmp_path).stdout
    assert all(
        text in said for text in ("context: Answer, KeyMoments\n", "ZeRO-3, GPUs 4", "a  $b *", "accumulation 4")
    )
    assert "GPU_TYPE must be" in run(command, {**env, "GPU_TYPE": "v100"}, succeeds=False).stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_the_deepspeed_launcher_bad_input_is_said_once(tiny, tmp_path):
    settings = flags(model_name_or_path=tiny(), jsonl_path="gone.json", output_dir=tmp_path)
    said = run([*deepspeed_command(), SDPO, "--deepspeed", "ds_configs/zero2.json", *settings], succeeds=False).stderr
    assert (said.count("cannot read the data file"), "Traceback" in said) == (1, False)


@pytest.mark.slow
def test_the_preflight_checks_every_item_on_all_ranks(tmp_path):
    env = {"NUM_GPUS": 2, "VENV": sys.prefix, "NODE_CACHE_DIR": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    result = run(["bash", "scripts/preflight.sh", "--min_free_gb=1e9"], env, succeeds=False)
    assert set(re.findall(r"  (\S+): ", result.stdout)) == {
        "driver",
        "bf16",
        "flash-attn",
        "CUDA_HOME",
        "disk",
        "all-reduce",
    }
    assert "ok    all-reduce: the sum over 2 ranks is right" in result.stdout
    assert re.search(r"FAIL  disk: \d+ GB free", result.stdout)
    assert preflight.check_disk(Path(tmp_path, "new/run"), 0.001).level == "ok"
