"""Qwen3.5's linear attention, whose state is no list of keys."""

from unittest import mock

import pytest
import torch
from support import replay, three_pass
from support.bench import Bench
from support.clips import r2_row, unlike_rows
from support.runs import make_trainer, train
from support.sampling import roll_out

from open_r1_video.errors import notify_once
from open_r1_video.generation.graphs import DecodeSchedule
from open_r1_video.generation.sampling import rollout_draws
from open_r1_video.models import loading
from open_r1_video.models.hidden import Tokens
from open_r1_video.models.prompts import Prompt


@pytest.mark.parametrize("pace", [DecodeSchedule(), DecodeSchedule(5, 4, 16, replay.capture)], ids=["cpu", "gpu"])
def test_rows_keep_their_own_state_as_they_share_a_prefill_leave_and_change_places(tiny, media, tmp_path, pace):
    # The last two are as long as each other, and so share a pass.
    rows = [*unlike_rows()[:4], {"prompt": "Why?"}, {"prompt": "Who?"}]
    bench, order = Bench(tiny("qwen3_5"), rows, media, tmp_path), [4, 0, 0, 1, 5, 2, 4, 3, 0]
    assert len(bench.prompts[4]) == len(bench.prompts[5])
    draws = [rollout_draws(0, 0, row, at, 24) for at, row in enumerate(order)]
    options = {"max_new_tokens": 24, "stop_ids": bench.trainer.step.stop_ids, "draws": draws, "pace": pace}
    fast = roll_out(bench.model, bench.family, [bench.prompts[row] for row in order], bench.features, **options)
    assert fast == [three_pass.generate(bench.model, bench.inputs(r), own) for r, own in zip(order, draws, strict=True)]
    lengths = list(map(len, fast))
    assert lengths != sorted(lengths, reverse=True), "no row had to change places"


def test_a_prompt_shorter_than_the_convolution_decodes_as_with_generate(tiny, media, tmp_path):
    bench, ids = Bench(tiny("qwen3_5"), [{"prompt": "?"}], media, tmp_path), [[5], [6, 7], [8, 9, 10, 11, 12]]
    prompts = [Tokens.of(Prompt(own), bench.model, bench.family) for own in ids]
    draws = [rollout_draws(0, 0, row, 0, 8) for row in range(3)]
    stops = bench.trainer.step.stop_ids
    fast = roll_out(bench.model, bench.family, prompts, {}, max_new_tokens=8, stop_ids=stops, draws=draws)
    inputs = [{"input_ids": torch.tensor([own])} for own in ids]
    assert fast == [three_pass.generate(bench.model, *pair) for pair in zip(inputs, draws, strict=True)]


def test_a_live_teacher_reads_its_whole_prompt(tiny, media, tmp_path):
    trainer, lengths = make_trainer(tiny("qwen3_5"), [r2_row(0)], media, tmp_path, teacher="live"), []
    layer = trainer.family.decoder(trainer.weights.replica.model).layers[0]
    layer.register_forward_pre_hook(lambda module, inputs: lengths.append(inputs[0].shape[1]))
    trainer.train()
    assert lengths[-1] >= len(trainer.builder(trainer.train_dataset[0]).teacher.ids)


def test_lora_adapts_the_linear_attention_by_default(tiny, media, tmp_path):
    model = train(tiny("qwen3_5"), [r2_row(0)], media, tmp_path, use_peft=True).model
    moved = {name.split(".")[-4] for name, weight in model.named_parameters() if "lora_B" in name and weight.any()}
    assert moved >= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "down_proj"}


@pytest.mark.parametrize(
    ("family", "gpu", "warns"),
    [("qwen3_5", True, 1), ("qwen3_5_moe", True, 1), ("qwen3_5", False, 0), ("qwen3", True, 0)],
)
def test_a_gpu_without_the_fast_kernels_is_told_once_what_to_install(tiny, capsys, family, gpu, warns):
    folder = tiny(family)
    notify_once.cache_clear()
    with (
        mock.patch("torch.cuda.is_available", return_value=gpu),
        mock.patch("open_r1_video.models.qwen3_5.is_flash_linear_attention_available", return_value=False),
        mock.patch("open_r1_video.models.qwen3_5.is_causal_conv1d_available", return_value=True),
    ):
        loading.load_family(folder)
        loading.load_family(folder)
    assert capsys.readouterr().err.count("pip install flash-linear-attention\n") == warns
