"""--use_vllm, as far as it can be tested without vLLM. The last test runs the rest, in vLLM's own environment."""

import contextlib
import importlib.metadata
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.clips import ROOT, r2_row
from support.runs import StopAt, assert_same_weights, make_trainer, metrics, run, weights
from support.sampling import as_sampler, roll_out

from open_r1_video.engine import step
from open_r1_video.errors import UserError
from open_r1_video.generation import vllm_engine, vllm_setup
from open_r1_video.generation.interface import Completion
from open_r1_video.losses.chunked import chunked_loss
from open_r1_video.losses.importance import ImportanceWeighted, SampledWith
from open_r1_video.losses.terms import Scores, cross_entropy
from open_r1_video.models.hidden import Tokens
from open_r1_video.models.loading import load_family
from open_r1_video.settings.vllm import VllmSettings
from open_r1_video.trainer import SDPOConfig, SFTConfig


def installed(version):
    real = importlib.metadata.version

    def lookup(name):
        return real(name) if name != "vllm" else version or real("a package that is not installed")

    return mock.patch("importlib.metadata.version", lookup)


def test_the_extra_pins_the_version_that_the_code_asks_for():
    assert (ROOT / "requirements-vllm.txt").read_text() == f"vllm=={vllm_setup.VERSION}\n"


@pytest.mark.parametrize(("version", "words"), [(None, ""), ("0.1.0", r", and 0\.1\.0 is installed")])
def test_one_line_says_how_to_install_it_before_any_weights_load(tiny, media, tmp_path, version, words):
    message = rf"^--use_vllm needs vLLM {vllm_setup.VERSION}{words}: run `bash scripts/setup.sh --vllm`[^\n]*$"
    never = mock.patch("open_r1_video.engine.model_setup.load_model", side_effect=AssertionError)
    with installed(version), never, pytest.raises(UserError, match=message):
        make_trainer(tiny(), [r2_row(0)], media, tmp_path, use_vllm=True)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (SFTConfig, {"use_vllm": True}, "for methods that train on sampled replies"),
        (SDPOConfig, {"vllm_importance_sampling_correction": True}, "does nothing without --use_vllm"),
        (SDPOConfig, {"vllm_gpu_memory_utilization": 0.5}, "does nothing without --use_vllm"),
        (SDPOConfig, {"use_vllm": True, "vllm_gpu_memory_utilization": 40}, "at most 1"),
        (SDPOConfig, {"use_vllm": True, "vllm_importance_sampling_clip_max": 2}, "needs --vllm_importance_sampling_c"),
        (SDPOConfig, {"use_vllm": True, "vllm_importance_sampling_clip_max": 0.5}, "at least 1"),
        (SDPOConfig, {"use_vllm": True, "vllm_engine_kwargs": "enforce_eager"}, "must be a JSON object"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(kind, settings, message):
    with pytest.raises(UserError, match=message):
        kind(**settings, use_cpu=True)


@pytest.mark.parametrize(
    ("config", "kwargs", "tokens", "message"),
    [
        ({}, '{"tensor_parallel_size": 2}', 9, "cannot set tensor_parallel_size"),
        ({"name_or_path": ""}, None, 9, "has neither"),
        ({"quantization_config": {"quant_method": "fp8"}}, None, 9, "quantized"),
        ({}, None, 128_010, "Lower --max_prompt_length or --max_completion_length by 10$"),
    ],
)
def test_what_vllm_cannot_serve_is_refused(tiny, config, kwargs, tokens, message):
    family = load_family(tiny())
    family.config.update(config)
    with installed(f"{vllm_setup.VERSION}+cu130"), pytest.raises(UserError, match=message):
        vllm_setup.require_usable(VllmSettings(True, vllm_engine_kwargs=kwargs), family, tokens)


def test_a_reply_to_other_prompt_ids_is_an_error():
    reply = SimpleNamespace(finish_reason="stop", token_ids=[7], logprobs=[{7: SimpleNamespace(logprob=-0.5)}])
    output = SimpleNamespace(prompt_token_ids=[1, 2], outputs=[reply])
    assert vllm_engine._completion(output, Tokens.of_text([1, 2], torch.arange(2))).log_probs == [-0.5]
    with pytest.raises(RuntimeError, match="other prompt ids"):
        vllm_engine._completion(output, Tokens.of_text([1, 3], torch.arange(2)))


@given(seed=st.integers(0, 999), count=st.integers(1, 9), clip_max=st.floats(1, 4), temperature=st.floats(0.5, 2))
def test_importance_weights_are_the_truncated_ratio_as_a_constant(seed, count, clip_max, temperature):
    torch.manual_seed(seed)
    hidden, head = torch.randn(count, 4, requires_grad=True), torch.randn(6, 4, requires_grad=True)
    tokens, weight, sampler = torch.randint(6, (count,)), torch.rand(count), -3 * torch.rand(count)
    sampler[0] = math.nan if seed % 2 else sampler[0]
    log_p = (hidden @ head.T / temperature).log_softmax(-1)[range(count), tokens]
    ratio = (log_p.detach() - sampler).exp().nan_to_num(1).clamp(max=clip_max)
    expected = -(log_p * weight * ratio).sum()

    sampled = SampledWith(sampler, torch.full((count,), math.nan))
    terms = [ImportanceWeighted(cross_entropy(weight), sampled, clip_max)]
    got = chunked_loss(Scores(hidden, head), tokens, terms, torch.float32, temperature=temperature, chunk_size=4)
    values = [(each, *torch.autograd.grad(each, (hidden, head))) for each in (got.total, expected)]
    torch.testing.assert_close(*values, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(sampled.metrics(got.metrics["log_prob"], clip_max)["vllm_importance_weight"], ratio)


def with_a_surer_sampler(*given, **settings):
    """A trainer whose sampler draws the built-in one's tokens, but claims to have been certain of each."""

    def sampler(*arguments, **options):
        return [Completion(ids, [0.0] * len(ids)) for ids in roll_out(*arguments, **options)]

    engine = mock.MagicMock()
    engine.serving = lambda model: contextlib.nullcontext(as_sampler(sampler, model, load_family(given[0])))
    with (
        mock.patch("open_r1_video.engine.trainer.vllm_setup"),
        mock.patch.object(step, "VllmEngine", lambda *_, **__: engine),
    ):
        return make_trainer(*given, use_vllm=True, vllm_importance_sampling_correction=True, **settings)


@pytest.mark.slow
def test_replayed_rollouts_keep_their_first_importance_weights_even_across_a_resume(tiny, media, tmp_path):
    given = tiny(), [r2_row(0)], media
    settings = {"method": "grpo", "num_generations": 2, "num_iterations": 2, "distillation_weight": 100.0}
    settings |= {"save_strategy": "steps", "save_steps": 1}
    whole = with_a_surer_sampler(*given, tmp_path / "whole", **settings)
    whole.train()
    first, second = metrics(tmp_path / "whole")
    assert first["entropy"] != pytest.approx(second["entropy"], abs=1e-4)
    assert first["vllm_importance_weight"] == pytest.approx(second["vllm_importance_weight"], rel=1e-6)
    assert first["vllm_log_prob_gap"] > 1
    plain = make_trainer(*given, tmp_path / "plain", **settings, extras={"callbacks": [StopAt(1)]})
    plain.train()
    assert 0 < first["loss"] < 0.1 * metrics(tmp_path / "plain")[0]["loss"]

    with_a_surer_sampler(*given, tmp_path / "cut", **settings, extras={"callbacks": [StopAt(1)]}).train()
    resumed = with_a_surer_sampler(*given, tmp_path / "cut", **settings)
    resumed.train("auto")
    assert_same_weights(weights(resumed.model), weights(whole.model))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_against_the_real_vllm():
    run(["bash", "tests/with_vllm/run.sh", "-x", "-q"], {"PYTHON": sys.executable}, timeout=3500)
