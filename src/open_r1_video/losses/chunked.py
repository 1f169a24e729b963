"""The output layer and the loss in chunks, from hidden states. Only one chunk's logits ever exist."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_r1_video.generation.sampling import scaled_logits
from open_r1_video.losses.terms import Metrics, Piece, Scores, Term, entropy

# Each matrix product reads the whole output layer, so a chunk has many positions: 441 for Qwen, or 268 MB in fp32.
_CHUNK_ENTRIES = 2**26
# A term makes a dozen temporaries, so it works on smaller pieces of a chunk: on a CPU, ones that stay in its cache.
_PIECE_ENTRIES = {"cpu": 2**19, "other": 2**23}


class Loss(NamedTuple):
    total: Tensor  # a scalar with gradient: the weighted sum over terms and positions
    metrics: Metrics  # the student's `log_prob` and `entropy`, and the terms' own


def chunked_loss(
    student: Scores,
    tokens: Tensor,
    terms: Sequence[Term],
    dtype: torch.dtype,
    *,
    temperature: float = 1.0,
    banned: Sequence[int] = (),
    chunk_size: int | None = None,
) -> Loss:
    """The loss on `[positions]` tokens, with its gradient formed in the same pass.

    The matrix products run in `dtype`, and the rest in fp32.
    """
    hidden, weight, count = student.hidden, student.output_layer, len(tokens)
    wants_hidden, wants_weight = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight))
    hidden_grad = torch.empty_like(hidden, dtype=torch.float32) if wants_hidden else None
    weight_grad = torch.zeros_like(weight, dtype=torch.float32) if wants_weight else None
    piece_size = _PIECE_ENTRIES.get(hidden.device.type, _PIECE_ENTRIES["other"]) // len(weight)
    term_weights = [torch.as_tensor(term.weight, device=hidden.device).expand(count) for term in terms]
    metrics: Metrics = {}
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        student, total = Scores(hidden, weight.to(dtype)), hidden.new_zeros((), dtype=torch.float32)
        for chunk in _slices(0, count, chunk_size or _CHUNK_ENTRIES // len(weight)):
            logits = _ChunkLogits(chunk, temperature, banned)
            logit_grad = logits.of(student)  # each piece's gradient overwrites its logits
            for at in _slices(chunk.start, chunk.stop, piece_size):
                piece = Piece(at, tokens[at], logits.log_probs(at, student), functools.partial(logits.log_probs, at))
                values = [term(piece) for term in terms]
                for value, term_weight in zip(values, term_weights, strict=True):
                    total += (value.loss * term_weight[at]).sum()
                    value.logit_grad.mul_(term_weight[at, None] / temperature)
                gradient = functools.reduce(Tensor.add_, (value.logit_grad for value in values))
                logit_grad[at.start - chunk.start : at.stop - chunk.start] = gradient
                _store(metrics, count, at, [_student_metrics(piece), *(value.metrics for value in values)])
                del piece, values, value, gradient
            del logits
            logit_grad = logit_grad.to(dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = logit_grad @ student.output_layer
            if weight_grad is not None:
                _add_product(weight_grad, logit_grad.T, hidden[chunk].to(dtype))
    return Loss(_KnownGradient.apply(hidden, weight, total, hidden_grad, weight_grad), metrics)


def token_log_probs(scores: Scores, tokens: Tensor, temperature: float, banned: Sequence[int]) -> Tensor:
    """The log-probabilities of `[positions]` tokens, for a model that needs no gradient."""
    parts = []
    for at in _slices(0, len(tokens), _CHUNK_ENTRIES // len(scores.output_layer)):
        logits = scaled_logits(scores.hidden[at], scores.output_layer, temperature, banned)
        parts.append(logits.log_softmax(-1).gather(-1, tokens[at, None])[:, 0])
    return torch.cat(parts)


@dataclass
class _ChunkLogits:
    """One chunk's logits for each model, computed once for all of its pieces."""

    chunk: slice
    temperature: float
    banned: Sequence[int]
    _logits: dict[Scores, Tensor] = field(default_factory=dict)

    def of(self, scores: Scores) -> Tensor:
        if scores not in self._logits:
            hidden = scores.hidden[self.chunk]
            self._logits[scores] = scaled_logits(hidden, scores.output_layer, self.temperature, self.banned)
        return self._logits[scores]

    def log_probs(self, at: slice, scores: Scores) -> Tensor:
        return self.of(scores)[at.start - self.chunk.start : at.stop - self.chunk.start].log_softmax(-1)


def _student_metrics(piece: Piece) -> Metrics:
    return {"log_prob": piece.log_probs.gather(-1, piece.tokens[:, None])[:, 0], "entropy": entropy(piece.log_probs)}


def _store(metrics: Metrics, count: int, at: slice, by_term: Sequence[Metrics]) -> None:
    """Write into tensors that are allocated once: small ones kept from every piece would fragment the heap."""
    taken: set[str] = set()
    for number, own in enumerate(by_term):
        for name, value in own.items():
            name = f"{name}_{number}" if name in taken else name  # two terms of one kind
            taken.add(name)
            if name not in metrics:
                metrics[name] = value.new_empty(count, *value.shape[1:])
            metrics[name][at] = value


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without a temporary as large as the output layer."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    for rows in _slices(0, len(total), _CHUNK_ENTRIES // total.shape[1]):
        total[rows] += left[rows] @ right


def _slices(start: int, stop: int, step: int) -> list[slice]:
    """At least one, so that a rank without rows gets empty results."""
    step = max(step, 1)
    return [slice(at, min(at + step, stop)) for at in range(start, max(stop, start + 1), step)]


class _KnownGradient(torch.autograd.Function):
    """Ties a value to `hidden` and `weight`, with gradients that were computed along with it."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        value: Tensor,
        hidden_grad: Tensor | None,
        weight_grad: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(hidden_grad, weight_grad)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        # In place, as the weight's gradient is as large as the output layer. Autograd refuses a second pass.
        grads = [grad if grad is None else grad.mul_(outputs[0]) for grad in ctx.saved_tensors]
        return *grads, None, None, None
