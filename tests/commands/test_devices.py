"""A job that was given GPUs does not run on the CPU unasked."""

from unittest import mock

import pytest
import torch
from support.clips import r2_row, write_rows
from support.driving import scene_row
from support.runs import DRIVE_SETTINGS, SETTINGS, flags

from open_r1_video import drive, evaluate, preflight, sdpo
from open_r1_video.errors import UserError
from open_r1_video.models import devices

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_usable_gpu(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "CROSS_RANK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(devices, "driver_version", lambda: "")


@pytest.mark.parametrize(
    ("visible", "on_node", "named"),
    [
        (None, None, None),
        ("", None, None),
        ("", "4", None),
        ("-1", "4", None),
        ("NoDevFiles", None, None),  # SLURM's word for a job without GPUs
        (None, "0", None),
        ("0", None, "CUDA_VISIBLE_DEVICES=0"),
        ("GPU-5f3a,GPU-77b1", "2", "CUDA_VISIBLE_DEVICES=GPU-5f3a,GPU-77b1"),
        (None, "8", "SLURM_GPUS_ON_NODE=8"),
    ],
)
def test_only_gpus_that_were_given_are_missed(monkeypatch, visible, on_node, named):
    for name, value in {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_ON_NODE": on_node}.items():
        if value is not None:
            monkeypatch.setenv(name, value)
    assert devices.choose_device(use_cpu=True) == CPU
    assert next(preflight.check_gpu(CPU)).level == ("FAIL" if named else "warn")
    if named:
        with pytest.raises(UserError, match=f"^{named} gives this job GPUs, .* --use_cpu true$"):
            devices.choose_device()
    else:
        assert devices.choose_device() == CPU


@pytest.mark.parametrize(
    ("driver", "on_node", "named"),
    [("", "", None), ("550.54.15", "", "CUDA_VISIBLE_DEVICES=0,1"), ("", "2", "SLURM_GPUS_ON_NODE=2")],
)
def test_the_deepspeed_launchers_own_numbering_is_no_gpu(monkeypatch, driver, on_node, named):
    for name, value in {"CROSS_RANK": "0", "CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_ON_NODE": on_node}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(devices, "driver_version", lambda: driver)
    assert devices.gpu_allocation() == named


def test_a_usable_gpu_is_taken_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    assert [devices.choose_device(use_cpu).type for use_cpu in (False, True)] == ["cuda", "cpu"]


@pytest.mark.parametrize(
    ("cuda", "driver", "cause"),
    [
        (None, "580.65.06", "built without CUDA; .* TORCH_INDEX=cu126 bash scripts/setup.sh"),
        ("13.0", "", "no NVIDIA driver answers"),
        ("13.0", "550.54.15", "needs driver 580, and this node has 550.54.15; .* TORCH_INDEX=cu126"),
        ("12.6", "550.54.15", "CUDA says: Error 802: system not yet initialized"),
    ],
)
def test_the_likely_cause_is_named(monkeypatch, cuda, driver, cause):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(devices, "driver_version", lambda: driver)
    monkeypatch.setattr(
        torch.cuda, "init", mock.Mock(side_effect=RuntimeError("Error 802: system not yet initialized"))
    )
    with pytest.raises(UserError, match=cause):
        devices.choose_device()


def test_the_preflight_passes_a_gpu_node_without_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    found = preflight.check_cuda_home(torch.device("cuda"))
    assert (found.level, "has no bin/nvcc" in found.detail) == ("warn", True)


def test_each_command_refuses_unusable_gpus_and_runs_with_use_cpu(tiny, media, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    model = flags(model_name_or_path=tiny())
    rows = flags(jsonl_path=write_rows(tmp_path / "rows.jsonl", [r2_row(0)]), video_base_dir=media)
    scenes = flags(jsonl_path=write_rows(tmp_path / "scenes.jsonl", [scene_row(0)]), image_base_dir=media)
    driven = flags(model_name_or_path=tmp_path / "2", max_new_tokens=2, num_workers=0)
    commands = [
        (sdpo.main, [*model, *rows, *flags(**SETTINGS)]),
        (evaluate.main, [*model, *rows, *flags(max_completion_length=2, dataloader_num_workers=0)]),
        (drive.main, ["train", *model, *scenes, *flags(**DRIVE_SETTINGS)]),
        (drive.main, ["evaluate", *driven, *scenes]),
        (drive.main, ["predict", *driven, *scenes]),
    ]
    for number, (main, words) in enumerate(commands):
        words.append(f"--output_dir={tmp_path / str(number)}")
        with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES=0 gives this job GPUs"):
            main([*words, "--use_cpu=false"])
        main([*words, "--use_cpu=true"])
    assert capsys.readouterr().out.count("\nDevice: CPU\n") == 2
    sdpo.main([*commands[0][1], "--use_cpu=false", "--dry_run"])  # as on a login node
