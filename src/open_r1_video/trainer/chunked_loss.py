"""The output layer and the loss in chunks, from hidden states. Only one chunk's logits ever exist."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from open_r1_video.generation.sampling import scaled_logits
from open_r1_video.trainer.divergences import Objective, estimate

# The products want many positions at once, as each reads the whole output layer: 441 of Qwen's, or 268 MB in fp32.
_CHUNK_ENTRIES = 2**26
# The rest makes a dozen temporaries, so it takes smaller pieces: on a CPU, ones that stay in its cache.
_PIECE_ENTRIES = {"cpu": 2**19, "other": 2**23}


class Positions(NamedTuple):
    """What was found at each position. None of it has a gradient."""

    loss: torch.Tensor
    js: torch.Tensor
    entropy: torch.Tensor
    teacher_entropy: torch.Tensor
    teacher_top_probs: torch.Tensor  # [positions, alternatives]
    teacher_top_ids: torch.Tensor

    def split(self, lengths: list[int]) -> list["Positions"]:
        if not lengths:
            return []
        return [Positions(*row) for row in zip(*(each.cpu().split(lengths) for each in self), strict=True)]


@dataclass
class _ChunkLogits:
    """One product with an output layer for each model in a chunk, given out piece by piece as log-probabilities."""

    chunk: slice
    temperature: float
    banned: Sequence[int]
    _logits: dict[tuple[int, int], torch.Tensor] = field(default_factory=dict)

    def of(self, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if (key := (id(hidden), id(weight))) not in self._logits:
            self._logits[key] = scaled_logits(hidden[self.chunk], weight, self.temperature, self.banned)
        return self._logits[key]

    def __call__(self, hidden: torch.Tensor, weight: torch.Tensor, at: slice) -> torch.Tensor:
        return self.of(hidden, weight)[at.start - self.chunk.start : at.stop - self.chunk.start].log_softmax(-1)


LogProbs = Callable[[torch.Tensor, torch.Tensor, slice], torch.Tensor]


class Term(Protocol):
    def __call__(self, at: slice, log_p: torch.Tensor, log_probs: LogProbs) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss at these positions, and its gradient with respect to their logits."""


@dataclass
class DivergenceTerm:
    teacher_hidden: torch.Tensor  # [positions, hidden]
    teacher_weight: torch.Tensor  # [vocab, hidden]
    tokens: torch.Tensor  # [positions], as sampled
    objective: Objective
    alternatives: int = 0  # how many of the teacher's likeliest tokens to note
    _found: list[torch.Tensor] = field(default_factory=list)

    def __call__(self, at: slice, log_p: torch.Tensor, log_probs: LogProbs) -> tuple[torch.Tensor, torch.Tensor]:
        log_q = log_probs(self.teacher_hidden, self.teacher_weight, at)
        value, logit_grad, js = estimate(log_p, log_q, self.tokens[at], self.objective)
        top = log_q.topk(self.alternatives)
        entropies = _entropy(log_p), _entropy(log_q)
        _note(self._found, len(self.tokens), at, value, js, *entropies, top.values.exp(), top.indices)
        return value, logit_grad

    def positions(self) -> Positions:
        return Positions(*self._found)


@dataclass
class TokenTerm:
    """Any loss that sees the distribution only through the log-probability of one token."""

    tokens: torch.Tensor
    loss_of: Callable[[torch.Tensor, slice], torch.Tensor]
    _found: list[torch.Tensor] = field(default_factory=list)

    def __call__(self, at: slice, log_p: torch.Tensor, log_probs: LogProbs) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.tokens[at, None]
        chosen = log_p.gather(-1, tokens)[:, 0].requires_grad_()
        with torch.enable_grad():
            loss = self.loss_of(chosen, at)
            slope = torch.autograd.grad(loss.sum(), chosen)[0][:, None]
        _note(self._found, len(self.tokens), at, chosen.detach(), _entropy(log_p))
        return loss.detach(), log_p.exp().mul_(-slope).scatter_add_(-1, tokens, slope)

    def positions(self) -> list[torch.Tensor]:
        """Each token's log-probability, and the entropy at its position."""
        return self._found


def chunked_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    terms: Sequence[tuple[Term, torch.Tensor | float]],
    dtype: torch.dtype,
    *,
    temperature: float = 1.0,
    banned: Sequence[int] = (),
    chunk_size: int | None = None,
) -> torch.Tensor:
    """The sum of `terms`, each times a factor or one for each position. Its gradient is formed in the same pass.

    `hidden` is `[positions, hidden]` and `weight` `[vocab, hidden]`. Their products run in `dtype`, the rest in fp32.
    """

    wants_hidden, wants_weight = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight))
    hidden_grad = torch.empty_like(hidden, dtype=torch.float32) if wants_hidden else None
    weight_grad = torch.zeros_like(weight, dtype=torch.float32) if wants_weight else None
    piece = _PIECE_ENTRIES.get(hidden.device.type, _PIECE_ENTRIES["other"])
    factors = [torch.as_tensor(factor, device=hidden.device).expand(len(hidden)) for _, factor in terms]
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        matrix, total = weight.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        for chunk in _slices(0, len(hidden), chunk_size or _CHUNK_ENTRIES // len(weight)):
            states, log_probs = hidden[chunk].to(dtype), _ChunkLogits(chunk, temperature, banned)
            logit_grad = log_probs.of(hidden, matrix)  # each piece's gradient takes the place of its logits
            for at in _slices(chunk.start, chunk.stop, piece // len(weight)):
                log_p, gradients = log_probs(hidden, matrix, at), []
                for (term, _), factor in zip(terms, factors, strict=True):
                    value, gradient = term(at, log_p, log_probs)
                    total += (value * factor[at]).sum()
                    gradients.append(gradient.mul_(factor[at, None] / temperature))
                logit_grad[at.start - chunk.start : at.stop - chunk.start] = functools.reduce(
                    torch.Tensor.add_, gradients
                )
            del log_probs
            logit_grad = logit_grad.to(dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = logit_grad @ matrix
            if weight_grad is not None and dtype == torch.float32:
                weight_grad.addmm_(logit_grad.T, states)
            elif weight_grad is not None:  # in parts, or the 16-bit product would be as large as the layer
                for entries in _slices(0, len(weight), _CHUNK_ENTRIES // weight.shape[1]):
                    weight_grad[entries] += logit_grad[:, entries].T @ states
    return _KnownGradient.apply(hidden, weight, total, hidden_grad, weight_grad)


def token_log_probs(
    hidden: torch.Tensor, weight: torch.Tensor, tokens: torch.Tensor, temperature: float, banned: Sequence[int]
) -> torch.Tensor:
    """`[positions]`, for a model that needs no gradient."""
    parts = (
        scaled_logits(hidden[at], weight, temperature, banned).log_softmax(-1).gather(-1, tokens[at, None])[:, 0]
        for at in _slices(0, len(hidden), _CHUNK_ENTRIES // len(weight))
    )
    return torch.cat(list(parts))


def _slices(start: int, stop: int, step: int) -> list[slice]:
    """At least one, so that a rank without rows gets empty results."""
    step = max(step, 1)
    return [slice(at, min(at + step, stop)) for at in range(start, max(stop, start + 1), step)]


def _note(found: list[torch.Tensor], count: int, at: slice, *values: torch.Tensor) -> None:
    """Into tensors made once: small ones kept from every piece would pin the freed temporaries around them."""
    if not found:
        found += [value.new_empty(count, *value.shape[1:]) for value in values]
    for whole, value in zip(found, values, strict=True):
        whole[at] = value


def _entropy(log_p: torch.Tensor) -> torch.Tensor:
    return -log_p.exp().mul_(log_p).sum(-1)


class _KnownGradient(torch.autograd.Function):
    """Ties a value to `hidden` and `weight`, with gradients that were computed along with it."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        value: torch.Tensor,
        hidden_grad: torch.Tensor | None,
        weight_grad: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden_grad, weight_grad)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # In place, as the weight's gradient is as large as the output layer. Autograd refuses a second pass.
        grads = [grad if grad is None else grad.mul_(outputs[0]) for grad in ctx.saved_tensors]
        return *grads, None, None, None
