"""The claims of docs/methods.md, by enumerating every token that could be drawn, in float64."""

import math

import pytest
import torch
from support.plain_losses import FORMS, exact

from open_r1_video.losses.divergences import estimate
from open_r1_video.settings.distillation import Objective

VOCAB = 300
KINDS = [("jsd", 0.5), ("jsd", 0.1), ("jsd", 0.9), ("forward_kl", 0.5), ("reverse_kl", 0.5)]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)
near_and_far = pytest.mark.parametrize("distance", [0.5, 3.0], ids=["near", "far"])


class Position:
    def __init__(self, distance):
        student, noise = torch.randn(2, VOCAB, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        self.logits = (2 * student).requires_grad_()
        self.log_p, self.log_q = self.logits.log_softmax(-1), (2 * student + distance * noise).log_softmax(-1)
        self.p, self.r = self.log_p.exp().detach(), (self.log_q - self.log_p).exp()

    def gradient(self, value):
        return torch.autograd.grad(value, self.logits, retain_graph=True)[0]

    def truth(self, kind):
        value = exact(self.log_p, self.log_q, *kind)
        return value.detach(), self.gradient(value)

    def each_draw(self, kind, *method):
        sides = (each.detach().expand(VOCAB, -1) for each in (self.log_p, self.log_q))
        return estimate(*sides, torch.arange(VOCAB), Objective(*kind, *method))

    def expected(self, kind, *method):
        found = self.each_draw(kind, *method)
        return self.p @ found.value, self.p @ found.logit_grad

    def spread(self, values):
        return (self.p @ (values - self.p @ values) ** 2).sqrt().item()


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-12, rtol=1e-9)


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


@every_kind
@near_and_far
@pytest.mark.parametrize(
    "method", [("full",), ("sampled",), *(("top_k_sampled", k) for k in (1, 20, VOCAB - 1, VOCAB + 1))], ids=str
)
def test_these_methods_are_unbiased_in_value_and_gradient(kind, distance, method):
    at = Position(distance)
    assert_equal(at.expected(kind, *method), at.truth(kind))
    assert_equal(at.each_draw(kind, *method).js, at.truth(("jsd", 0.5))[0].expand(VOCAB))


@near_and_far
def test_the_sampled_jsd_is_the_stated_f_with_the_stated_score_factor(distance):
    at = Position(distance)
    r, found = at.r.detach(), at.each_draw(("jsd", 0.5), "sampled")
    f = ((2 / (1 + r)).log() + r * (2 * r / (1 + r)).log()) / 2
    assert f.min() >= 0
    assert_equal(found.value, f)
    assert_equal(found.logit_grad, (2 / (1 + r)).log()[:, None] / 2 * (torch.eye(VOCAB) - at.p))


@pytest.mark.parametrize("beta", [0.5, 0.1, 0.9])
def test_the_control_variate_bounds_f_and_helps_only_with_a_distant_teacher(beta):
    for distance, helps in ((0.3, False), (3.0, True)):
        at = Position(distance)
        plain = at.each_draw(("jsd", beta), "sampled").value
        bounded = plain + beta * math.log(beta) * (at.r.detach() - 1)
        assert_equal(at.p @ bounded, at.truth(("jsd", beta))[0])
        assert bounded.max() <= -beta * math.log(beta) - (1 - beta) * math.log(1 - beta)
        assert (at.spread(bounded) < at.spread(plain)) == helps


def test_the_formula_on_the_drawn_tokens_two_probabilities_is_no_estimator():
    at = Position(1.0)
    pointwise = exact(at.log_p[:, None], at.log_q[:, None], "jsd", 0.5)
    assert at.p @ pointwise < at.truth(("jsd", 0.5))[0] / 10


@every_kind
@near_and_far
def test_backpropagating_through_an_unbiased_value_gives_a_wrong_gradient(kind, distance):
    at = Position(distance)
    mean = at.p @ FORMS[kind[0]][0](at.r, kind[1])
    value, gradient = at.truth(kind)
    assert_equal(mean.detach(), value)
    assert error(at.gradient(mean), gradient) > 0.1


@near_and_far
def test_backpropagating_through_k3_gives_the_gradient_of_forward_kl(distance):
    at = Position(distance)
    assert_equal(at.gradient(at.p @ (at.r - 1 - at.r.log())), at.truth(("forward_kl", 0.5))[1])


@every_kind
@near_and_far
def test_top_k_is_a_noiseless_lower_bound_that_rises_to_the_truth(kind, distance):
    at = Position(distance)
    found = [at.each_draw(kind, "top_k", k) for k in (1, 5, 20, 100, VOCAB - 1, VOCAB)]
    values = [each.value[0].item() for each in found]
    assert all((each.value == each.value[0]).all() and (each.logit_grad == each.logit_grad[0]).all() for each in found)
    assert 0 < values[0] < values[1] < values[2] < values[3] < values[4]
    assert error(found[0].logit_grad[0], at.truth(kind)[1]) > 0.1
    for each in found[4:]:
        assert_equal((each.value[0], each.logit_grad[0]), at.truth(kind))


@every_kind
def test_summing_more_of_the_top_removes_noise(kind):
    at = Position(0.5)
    spreads = [at.spread(at.each_draw(kind, "top_k_sampled", k).value) for k in (1, 20, 100, VOCAB)]
    assert spreads == sorted(spreads, reverse=True)
    assert spreads[-1] < 1e-12 < spreads[-2]


@every_kind
def test_the_clip_scales_value_and_gradient_by_one_constant(kind):
    at = Position(3.0)
    value, gradient = at.truth(kind)
    assert_equal(at.expected(kind, "full", 1, value.item() / 4), (value / 4, gradient / 4))
    assert_equal(at.expected(kind, "full", 1, value.item() * 2), (value, gradient))


@every_kind
@pytest.mark.filterwarnings("ignore:.*trl.experimental")
def test_the_exact_losses_and_top_k_equal_trls(kind):
    from trl.experimental.gkd import GKDTrainer
    from trl.experimental.sdpo.loss_utils import compute_topk_self_distillation_loss

    at, beta = Position(1.0), {"jsd": kind[1], "forward_kl": 0, "reverse_kl": 1}[kind[0]]
    logits = at.logits[None, None], at.log_q[None, None]
    whole = GKDTrainer.generalized_jsd_loss(*logits, beta=beta, reduction="sum")
    assert_equal(at.expected(kind, "full"), (whole.detach(), at.gradient(whole)))
    options = {"distillation_topk": 20, "distillation_alpha": beta, "distillation_add_tail": True}
    top = compute_topk_self_distillation_loss(*logits, **options).sum()
    torch.testing.assert_close(at.expected(kind, "top_k", 20), (top.detach(), at.gradient(top)))


@pytest.mark.parametrize("method", ["full", "top_k", "sampled"])
def test_a_sharper_teacher_changes_the_loss_and_not_the_logged_divergence(method):
    log_p, log_q = torch.randn(2, 5, 30, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    plain, sharp = (
        estimate(log_p, log_q, torch.arange(5), Objective(divergence_method=method, teacher_temperature=each))
        for each in (1.0, 0.3)
    )
    torch.testing.assert_close(sharp.js, plain.js)
    assert not torch.allclose(sharp.value, plain.value, atol=1e-3)
