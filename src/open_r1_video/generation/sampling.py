"""The distribution that rollouts are drawn from, and the draws."""

from collections.abc import Sequence

import numpy as np
import torch

_MASKED = -1e30  # finite, so that a row with every token masked gives no NaN


def scaled_logits(
    hidden: torch.Tensor, weight: torch.Tensor, temperature: float, banned: Sequence[int]
) -> torch.Tensor:
    """fp32 logits of the distribution that rollouts are drawn from and the loss is taken on."""
    logits = (hidden.to(weight.dtype) @ weight.T).float()
    if temperature != 1:
        logits /= temperature
    for token in banned:
        logits[..., token].fill_(_MASKED)
    return logits


def rollout_draws(seed: int, step: int, row: int, generation: int, count: int) -> np.ndarray:
    """One uniform number for each token. They depend on neither the batch nor the rank."""
    return np.random.default_rng([seed, step, row, generation]).random(count)


def sample(logits: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Invert each row's cumulative distribution, in float64 so that rare tokens keep their share."""
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
    return tokens[:, 0].clamp(max=logits.shape[-1] - 1)  # NaN logits: the loss reports them
