"""The policy-gradient loss: advantages within a group, and the clipped loss of one token."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from open_r1_video.losses.modes import advantage_factor
from open_r1_video.losses.terms import Metrics, Term, TokenTerm
from open_r1_video.settings.rewards import PolicySettings

_SMALLEST_SPREAD = 1e-4
_LARGEST_GAP = 30.0  # keeps exp finite, and so a clipped token's gradient 0 and not NaN


class PolicyInputs(NamedTuple):
    """Each is `[tokens]`."""

    advantage: Tensor
    sampled_log_p: Tensor  # under the weights that sampled the token; NaN if those are the present ones
    reference_log_p: Tensor | None
    routed: Tensor | None = None  # `route`: true where the teacher's divergence takes this loss's place
    teacher_log_p: Tensor | None = None  # `reweight`: of the sampled token
    mix: Tensor | None = None  # `reweight`: the teacher's share in the advantage's factor


class PolicyLoss(NamedTuple):
    loss: Tensor  # [tokens], with a gradient
    kl: Tensor
    clipped: Tensor


def advantages(rewards: Sequence[float | None]) -> tuple[list[float], float]:
    """One group's, and its standard deviation. A rollout to which no reward applies gets 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards), 0.0
    mean, spread = statistics.fmean(known), statistics.stdev(known)
    return [0.0 if reward is None else (reward - mean) / (spread + _SMALLEST_SPREAD) for reward in rewards], spread


def policy_loss(
    log_p: Tensor,
    sampled_log_p: Tensor,
    reference_log_p: Tensor | None,
    advantage: Tensor,
    *,
    epsilon: float,
    beta: float,
    correct_kl: bool,
    epsilon_high: float | None = None,
) -> PolicyLoss:
    """All are `[tokens]`. `sampled_log_p` is from the weights that drew them."""
    ratio = (log_p - sampled_log_p).clamp(max=_LARGEST_GAP).exp()
    free, bounded = ratio * advantage, ratio.clamp(1 - epsilon, 1 + (epsilon_high or epsilon)) * advantage
    kl = torch.zeros_like(log_p)
    if reference_log_p is not None:
        gap = (reference_log_p - log_p).clamp(max=_LARGEST_GAP)
        # Without the ratio this estimate's gradient is that of the other KL; see docs/methods.md.
        kl = (gap.expm1() - gap) * (ratio if correct_kl else 1)
    return PolicyLoss(beta * kl - torch.minimum(free, bounded), kl.detach(), bounded < free)


def policy_term(inputs: PolicyInputs, settings: PolicySettings, weight: Tensor | float = 1.0) -> Term:
    def loss_and_metrics(log_p: Tensor, inputs: PolicyInputs) -> tuple[Tensor, Metrics]:
        sampled_log_p = torch.where(inputs.sampled_log_p.isnan(), log_p.detach(), inputs.sampled_log_p)
        advantage, metrics = inputs.advantage, {}
        if inputs.teacher_log_p is not None and inputs.mix is not None:
            factor = advantage_factor(log_p, inputs.teacher_log_p, advantage, inputs.mix, settings.reweight_clip)
            advantage, metrics["advantage_change"] = advantage * factor, (factor - 1).abs()
        loss, kl, clipped = policy_loss(
            log_p,
            sampled_log_p,
            inputs.reference_log_p,
            advantage,
            epsilon=settings.epsilon,
            beta=settings.beta,
            correct_kl=settings.use_bias_correction_kl,
            epsilon_high=settings.epsilon_high,
        )
        if inputs.routed is not None:  # not through the term's weight, which a router's loss shares
            loss, metrics["routed_rate"] = loss.masked_fill(inputs.routed, 0), inputs.routed
        return loss, {"policy_loss": loss, "kl": kl, "clip_ratio": clipped, **metrics}

    return TokenTerm(loss_and_metrics, inputs, weight)
