"""The fused paths under DeepSpeed, on two ranks with unequal work."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from support import fused, replay
from support.forked import on_ranks
from support.ranks import SEQUENTIAL, engine, run_case, uneven_rows
from support.runs import assert_same_weights, saved_weights, train

from open_r1_video.generation import sampler
from open_r1_video.generation.graphs import DecodeSchedule
from open_r1_video.models import token_step

SETTINGS = {"teacher": "frozen", "max_completion_length": 3, "learning_rate": 0.1}


def run_fused(output, model, media, deepspeed):
    capture, views = mock.Mock(wraps=replay.capture), []

    def joined(weights, plain=token_step.joined):
        views.append(plain(weights) is not None)
        return plain(weights)

    with (
        fused.on_cpu(),
        mock.patch.object(sampler, "default_schedule", lambda _: DecodeSchedule(16, 8, 16, capture)),
        mock.patch.object(token_step, "joined", joined),
    ):
        run_case(output, model, media, deepspeed=deepspeed, **SETTINGS)
        assert not fused.failed_kernels()
    if dist.get_rank() == 0:
        Path(output, "fused.json").write_text(json.dumps({"captures": capture.call_count, "joined": views[-4:]}))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("name", "captures"), [("zero2", 2), ("zero3", 3)])
def test_two_ranks_with_fused_kernels_give_one_plain_processs_result(tiny, media, tmp_path, name, captures):
    """Rank 0 samples 2, 2 and 1 rows. ZeRO-3's replica is made anew for each step."""
    on_ranks(2, run_fused, str(tmp_path / name), tiny(), str(media), engine(name))
    train(tiny(), uneven_rows(), media, tmp_path / "alone", **SEQUENTIAL, **SETTINGS).save_model()
    assert_same_weights(saved_weights(tmp_path / name), saved_weights(tmp_path / "alone"), 2e-5)
    assert json.loads((tmp_path / name / "fused.json").read_text()) == {"captures": captures, "joined": [True] * 4}
