"""Divergences between the student's p and the teacher's q, and their estimators. docs/methods.md defines them.

Each is a sum over entries of t = p·f(q/p), with f(1) = f'(1) = 0. With h = p·dt/dp, the gradient with respect to
the student's logits is h - p·sum(h). An estimator only chooses which t and h it sums.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from open_r1_video.settings.distillation import Objective

_LOG_ZERO = -1e4  # exp gives exactly 0, and unlike -inf it can be subtracted from itself
_LARGEST_GAP = 60.0  # keeps q/p finite in fp32; no token so unlikely is ever drawn


class Estimate(NamedTuple):
    value: Tensor  # [positions]
    logit_grad: Tensor  # [positions, vocab]
    js: Tensor  # [positions]: the exact JSD at beta 0.5, whatever the objective and the teacher's temperature


def compute_js_divergence(log_p_student: Tensor, log_p_teacher: Tensor) -> Tensor:
    """`[..., vocab]` log-probabilities to `[...]` divergences: symmetric, between 0 and ln 2."""
    dtype = torch.promote_types(torch.result_type(log_p_student, log_p_teacher), torch.float32)
    return terms(log_p_student.to(dtype), log_p_teacher.to(dtype), "jsd", 0.5)[0].sum(-1).clamp(min=0)


def terms(log_p: Tensor, log_q: Tensor, divergence: str, beta: float) -> tuple[Tensor, Tensor]:
    """t and h for each entry.

    Written in the gap between the two logs, so that p = q gives exactly 0. Rounding noise there would not be
    harmless: Adam scales any gradient up to a full step.
    """
    log_p, log_q = log_p.clamp(min=_LOG_ZERO), log_q.clamp(min=_LOG_ZERO)
    gap, p, q = log_q - log_p, log_p.exp(), log_q.exp()
    if divergence == "forward_kl":
        slope = p - q
        return q * gap + slope, slope
    if divergence == "reverse_kl":
        slope = -p * gap
        return slope + (q - p), slope
    # The mixture over the larger of p and q is 1 + (the smaller one's weight)·(smaller / larger - 1).
    weight = 0.5 if beta == 0.5 else torch.full_like(gap, beta).masked_fill_(gap > 0, 1 - beta).clamp_(max=1 - 1e-7)
    log_m_over_larger = torch.log1p(torch.expm1(-gap.abs()) * weight)
    slope = (beta - 1) * p * (gap.clamp(min=0) + log_m_over_larger)
    return slope + beta * q * (gap.clamp(max=0) - log_m_over_larger), slope


@torch.no_grad()
def estimate(log_p: Tensor, log_q: Tensor, tokens: Tensor, objective: Objective) -> Estimate:
    """For `[positions, vocab]` log-probabilities and the `[positions]` tokens that were drawn from p."""
    kind, method, p = (objective.divergence, objective.jsd_beta), objective.divergence_method, log_p.exp()
    plain_log_q = log_q
    if objective.teacher_temperature != 1:
        log_q = (log_q / objective.teacher_temperature).log_softmax(-1)
    if method == "full":
        values, slopes = terms(log_p, log_q, *kind)
        value = values.sum(-1)
    else:
        count = 0 if method in ("sampled", "k3") else min(objective.divergence_top_k, log_p.shape[-1])
        top = (log_q if objective.divergence_top_k_of == "teacher" else log_p).topk(count).indices
        values, top_slopes = terms(log_p.gather(-1, top), log_q.gather(-1, top), *kind)
        if method == "top_k":
            rest, slopes = _bucket(log_p, log_q, top, kind)
        else:
            rest, slopes = _one_draw(log_p, log_q, top, tokens[:, None], kind)
        if method == "k3":  # reverse KL's value, whose own derivative is the forward KL's slope above
            rest = _one_draw(log_p, log_q, top, tokens[:, None], ("reverse_kl", objective.jsd_beta))[0]
        value, slopes = values.sum(-1) + rest[:, 0], slopes.scatter_(-1, top, top_slopes)
    value = value.clamp(min=0)
    js = value if objective.is_plain_jsd else compute_js_divergence(log_p, plain_log_q)
    logit_grad = slopes.addcmul_(p, slopes.sum(-1, keepdim=True), value=-1)
    if cap := objective.divergence_clip:
        logit_grad *= (cap / value.clamp(min=cap))[:, None]
        value = value.clamp(max=cap)
    return Estimate(value, logit_grad, js)


def _bucket(log_p: Tensor, log_q: Tensor, top: Tensor, kind: tuple[str, float]) -> tuple[Tensor, Tensor]:
    """All entries outside `top` as one, whose slope they share in proportion to p.

    Its mass is summed: 1 less the top's would be rounding noise.
    """
    rest_p, rest_q = (each.scatter(-1, top, -math.inf) for each in (log_p, log_q))
    total_p, total_q = (each.logsumexp(-1, keepdim=True).clamp(min=_LOG_ZERO) for each in (rest_p, rest_q))
    value, slope = terms(total_p, total_q, *kind)
    return value, rest_p.sub_(total_p).exp_().mul_(slope)


def _one_draw(
    log_p: Tensor, log_q: Tensor, top: Tensor, token: Tensor, kind: tuple[str, float]
) -> tuple[Tensor, Tensor]:
    """t / p and h / p of the drawn token, unless `top` has it. The second is the score function's factor."""
    gap = log_q.gather(-1, token).clamp(min=_LOG_ZERO) - log_p.gather(-1, token).clamp(min=_LOG_ZERO)
    value, slope = terms(torch.zeros_like(gap), gap.clamp(max=_LARGEST_GAP), *kind)
    outside = (top != token).all(-1, keepdim=True)
    return value * outside, torch.zeros_like(log_p).scatter_(-1, token, slope * outside)
