import functools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import three_pass
from support.plain_losses import plain_loss
from torch.utils._python_dispatch import TorchDispatchMode

from open_r1_video.losses.chunked import PIECE_ENTRIES, chunked_loss
from open_r1_video.losses.terms import DivergenceTerm, Scores
from open_r1_video.settings.distillation import DIVERGENCES, METHODS, Objective
from open_r1_video.trainer import compute_js_divergence

seeds = st.integers(0, 2**31)
scales = st.sampled_from([1e-3, 1.0, 10.0, 300.0])
objectives = st.builds(
    Objective,
    divergence=st.sampled_from(DIVERGENCES),
    jsd_beta=st.sampled_from([0.5, 0.1, 0.9]),
    divergence_method=st.sampled_from(METHODS),
    divergence_top_k=st.sampled_from([1, 3, 15]),
) | st.builds(Objective, divergence=st.sampled_from(DIVERGENCES), divergence_clip=st.just(0.1))


def chunked_divergence(hidden, weight, teacher_hidden, teacher_weight, tokens, objective, top_tokens=0, **options):
    """The total, and the metrics with each position's loss among them."""
    divergence = DivergenceTerm(Scores(teacher_hidden, teacher_weight), objective, top_tokens=top_tokens)

    def term(piece):
        value = divergence(piece)
        return value._replace(metrics={"loss": value.loss, **value.metrics})

    term.weight = 1.0
    return chunked_loss(Scores(hidden, weight), tokens, [term], torch.float32, **options)


def randn(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@given(seeds, scales, st.integers(1, 40))
def test_it_is_the_textbook_value_symmetric_and_bounded(seed, scale, vocab):
    p, q = ((x * scale).log_softmax(-1) for x in randn(seed, (2, 3, vocab), (2, 3, vocab)))
    value = compute_js_divergence(p, q)
    assert value.shape == (2, 3)
    torch.testing.assert_close(value.double(), three_pass.js_divergence(p.double(), q.double()), atol=1e-6, rtol=0)
    assert torch.equal(value, compute_js_divergence(q, p))
    assert 0 <= value.min() <= value.max() <= math.log(2) + 1e-6


@given(seeds, scales, objectives)
def test_equal_distributions_give_exactly_no_value_and_no_gradient(seed, scale, objective):
    hidden, weight = (x.mul(scale).requires_grad_() for x in randn(seed, (5, 4), (30, 4)))
    total, _ = chunked_divergence(
        hidden, weight, hidden.detach(), weight.detach(), torch.arange(5), objective, banned=[7]
    )
    total.backward()
    assert total == 0
    assert not hidden.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_stays_finite_where_probabilities_vanish(dtype):
    p = torch.tensor([[0, -math.inf, -math.inf, -500], [-math.inf] * 4], dtype=dtype, requires_grad=True)
    q = torch.tensor([[-math.inf, 0, -math.inf, -900], [-math.inf] * 4], dtype=dtype)
    value = compute_js_divergence(p, q)
    value.sum().backward()
    assert value.tolist() == pytest.approx([math.log(2), 0])
    assert p.grad.isfinite().all()


def test_its_gradient_passes_gradcheck():
    p, q = (x.double().requires_grad_() for x in randn(0, (3, 7), (3, 7)))
    assert torch.autograd.gradcheck(lambda p, q: compute_js_divergence(p.log_softmax(-1), q.log_softmax(-1)), (p, q))


@settings(max_examples=200)
@given(
    seeds, st.integers(1, 12), st.integers(0, 9), st.sampled_from([0.5, 1.0, 2.0]), st.sampled_from([0, 2]), objectives
)
def test_chunks_equal_the_plain_loss(seed, chunk, positions, temperature, masked, objective):
    hidden, weight, teacher_hidden, teacher_weight = randn(seed, (positions, 4), (20, 4), (positions, 6), (20, 6))
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    logits = hidden @ weight.T, teacher_hidden @ teacher_weight.T
    log_p, log_q = ((each[:, masked:].double() / temperature).log_softmax(-1) for each in logits)
    tokens = torch.multinomial(log_p.exp(), 1, generator=torch.Generator().manual_seed(seed))[:, 0]
    options = {"temperature": temperature, "banned": range(masked), "chunk_size": chunk, "top_tokens": 2}
    with mock.patch.dict(PIECE_ENTRIES, cpu=3 * 20):
        total, metrics = chunked_divergence(
            *inputs, teacher_hidden, teacher_weight, tokens + masked, objective, **options
        )
    plain = plain_loss(log_p, log_q, tokens, objective)
    entropies = (torch.special.entr(each.exp()).sum(-1) for each in (log_p, log_q))
    expected = plain, three_pass.js_divergence(log_p, log_q), *entropies, *(log_q.exp().topk(2))
    close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4, check_dtype=False)
    names = "loss", "js_divergence", "entropy", "teacher_entropy", "teacher_top_probs"
    close((*(metrics[name] for name in names), metrics["teacher_top_ids"] - masked), expected)
    close(torch.autograd.grad(3 * total, inputs), torch.autograd.grad(3 * plain.sum(), inputs))


@given(seeds, objectives, st.sampled_from([[], [0], [0, 1, 2]]))
def test_it_stays_finite_far_below_minus_100_and_with_every_token_masked(seed, objective, banned):
    hidden, weight, other = (30 * each for each in randn(seed, (3, 4), (3, 4), (3, 4)))
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    total, metrics = chunked_divergence(*inputs, other, weight.detach(), torch.arange(3), objective, banned=banned)
    results = total, *metrics.values(), *torch.autograd.grad(total, inputs)
    assert all(each.isfinite().all() for each in results)
    if len(banned) == 3:
        assert total == 0
        assert not results[-1].any()


@pytest.mark.parametrize("method", METHODS)
def test_logits_for_a_whole_sequence_never_exist(method):
    class Largest(TorchDispatchMode):
        entries = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.entries = max(self.entries, result.numel())
            return result

    hidden, weight, other = randn(0, (200, 4), (500, 4), (200, 4))
    inputs = hidden.requires_grad_(), weight.requires_grad_(), other, weight, torch.arange(200)
    with Largest() as seen:
        chunked_divergence(*inputs, Objective(divergence_method=method), chunk_size=10)[0].backward()
    assert seen.entries == 10 * 500
