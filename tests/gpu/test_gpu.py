"""What only a GPU can show. `bash scripts/gpu_check.sh` runs these."""

import os
from unittest import mock

import pytest
import torch
from support.bench import Bench
from support.clips import unlike_rows, write_rows
from support.runs import (
    SDPO,
    SETTINGS,
    SFT_SETTINGS,
    deepspeed_command,
    flags,
    largest_change,
    metrics,
    run,
    saved_weights,
)
from support.tiny import ALL_FAMILIES

from open_r1_video.generation.graphs import DecodeSchedule, Replayer

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the CPU only with --rehearse


@pytest.fixture(autouse=True)
def restored_environment():
    """A CPU trainer in this process sets DS_ACCELERATOR=cpu, which would keep later tests' runs off the GPU."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def trained(tiny, media, tmp_path):
    """Each run is a process of its own, as accelerate keeps its first device."""
    data = write_rows(tmp_path / "rows.jsonl", [{**row, "answer": "B"} for row in unlike_rows()])

    def trained(name, family="qwen3", method="sdpo", ranks=1, **settings):
        paths = {"model_name_or_path": tiny(family), "jsonl_path": data, "video_base_dir": media}
        base = {**(SFT_SETTINGS if method == "sft" else SETTINGS), "use_cpu": False, "rows_per_step": 6}
        options = flags(**paths, output_dir=tmp_path / name, **{**base, **settings})
        run([*deepspeed_command(ranks), SDPO.replace("sdpo.py", f"{method}.py"), *options], {"NVIDIA_TF32_OVERRIDE": 0})
        return tmp_path / name

    return trained


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_in_fp32_a_gpu_gives_the_cpus_update(trained, family):
    settings = {"include_temporal_video": True, "freeze_vision": False}
    gpu, cpu = (trained(str(on_cpu), family, use_cpu=on_cpu, **settings) for on_cpu in (False, True))
    assert largest_change(saved_weights(gpu), saved_weights(cpu)) < 1e-4


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_cuda_graphs_give_the_tokens_of_plain_decoding(tiny, media, tmp_path, family):
    bench, rows = Bench(tiny(family), unlike_rows(), media, tmp_path), [*range(6)] * 3
    bench.model.to(DEVICE)
    bench.features = {visual: features.to(DEVICE) for visual, features in bench.features.items()}
    for stops in (None, []):  # rows that leave, and a cache that grows past one width
        assert bench.roll_out(rows, 300, stops) == bench.roll_out(rows, 300, stops, pace=DecodeSchedule())
    assert not Replayer.failed


@pytest.mark.parametrize("engine", ["zero2", "zero3", "zero3_offload"])
def test_bf16_under_deepspeed_is_close_to_fp32(trained, engine):
    # One token, as in bf16 a longer rollout may take another turn.
    settings = {"teacher": "ema", "optim": "adamw_torch", "learning_rate": 1e-3, "max_completion_length": 1}
    fast = {"bf16": True, "attn_implementation": "flash_attention_2", "deepspeed": f"ds_configs/{engine}.json"}
    half, full = (
        trained("half", ranks=1 if torch.cuda.device_count() < 2 else 2, **settings, **fast),
        trained("full", **settings),
    )
    assert metrics(half)[0]["loss"] == pytest.approx(metrics(full)[0]["loss"], rel=0.1)


@pytest.mark.parametrize("method", ["sdpo", "grpo", "sft"])
def test_each_method_moves_the_weights_in_bf16(trained, tiny, method):
    settings = {"bf16": True, "attn_implementation": "flash_attention_2", "optim": "adamw_torch", "learning_rate": 2e-6}
    output = trained("run", method=method, **settings, **({"distillation_weight": 1} if method == "grpo" else {}))
    assert 0 < largest_change(saved_weights(tiny()), saved_weights(output)) < 1e-5
