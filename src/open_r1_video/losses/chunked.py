"""The output layer and the loss in chunks, from hidden states. Only one chunk's logits ever exist."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from open_r1_video.generation.sampling import masked_logits, scaled_logits
from open_r1_video.kernels.products import add_product
from open_r1_video.losses import fused
from open_r1_video.losses.terms import Metrics, Piece, Scores, Term, entropy

# Each matrix product reads the whole output layer, so a chunk has many positions: 441 for Qwen, or 268 MB in fp32.
CHUNK_ENTRIES = 2**26
# A term makes a dozen temporaries, so it works on smaller pieces of a chunk: on a CPU, ones that stay in its cache.
PIECE_ENTRIES = {"cpu": 2**19, "other": 2**23}
# The fused loss holds three chunks, the two models' logits and the gradient, and no more than the plain one in all.
_FUSED_CHUNK_BYTES = 2**28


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
    weight_grad = torch.empty_like(weight, dtype=torch.float32) if wants_weight else None
    for is_first in (True, False) if wants_weight else ():
        add_product.check(weight.device, dtype, is_first)
    is_fused = count > 0 and fused.can_fuse(terms, weight, dtype, temperature)
    entries = _FUSED_CHUNK_BYTES // dtype.itemsize if is_fused else CHUNK_ENTRIES
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        sums = _Sums(Scores(hidden, weight.to(dtype)), tokens, terms, temperature, banned)
        for chunk in _slices(0, count, chunk_size or entries // len(weight)):
            logit_grad = sums.add_fused(chunk) if is_fused else sums.add_in_pieces(chunk).to(dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = logit_grad @ sums.student.output_layer
            if weight_grad is not None:
                add_product(weight_grad, logit_grad.T, hidden[chunk].to(dtype), chunk.start == 0)
            del logit_grad
    return Loss(_KnownGradient.apply(hidden, weight, sums.total, hidden_grad, weight_grad), sums.metrics)


@torch.no_grad()
def token_log_probs(scores: Scores, tokens: Tensor, temperature: float, banned: Sequence[int]) -> Tensor:
    """The log-probabilities of `[positions]` tokens, for a model that needs no gradient."""
    weight, parts = scores.output_layer, []
    is_fused = len(tokens) > 0 and fused.normalize.check(weight.device, weight.dtype, len(weight), temperature)
    for at in _slices(0, len(tokens), CHUNK_ENTRIES // len(weight)):
        if is_fused:
            logits = masked_logits(scores.hidden[at], weight, banned)
            parts.append(fused.Normalized.of(logits, temperature)[0].log_probs(tokens[at, None], temperature)[:, 0])
        else:
            logits = scaled_logits(scores.hidden[at], weight, temperature, banned)
            parts.append(logits.log_softmax(-1).gather(-1, tokens[at, None])[:, 0])
    return torch.cat(parts)


class _Sums:
    """Collects the total and the metrics. Each way of adding a chunk returns the gradient of its logits."""

    def __init__(
        self, student: Scores, tokens: Tensor, terms: Sequence[Term], temperature: float, banned: Sequence[int]
    ) -> None:
        self.student, self.tokens, self.terms = student, tokens, terms
        self.temperature, self.banned, device = temperature, banned, student.hidden.device
        self.weights = [torch.as_tensor(term.weight, device=device).expand(len(tokens)) for term in terms]
        self.total = torch.zeros((), dtype=torch.float32, device=device)
        self.metrics: Metrics = {}

    def add_in_pieces(self, chunk: slice) -> Tensor:
        logits = _ChunkLogits(chunk, self.temperature, self.banned)
        logit_grad = logits.of(self.student)  # each piece's gradient overwrites its logits
        entries = PIECE_ENTRIES.get(logit_grad.device.type, PIECE_ENTRIES["other"])
        for at in _slices(chunk.start, chunk.stop, entries // logit_grad.shape[1]):
            log_probs_of = functools.partial(logits.log_probs, at)
            piece = Piece(at, self.tokens[at], log_probs_of(self.student), log_probs_of)
            values = [term(piece) for term in self.terms]
            for value, weight in zip(values, self.weights, strict=True):
                value.logit_grad.mul_(weight[at, None] / self.temperature)
            gradient = functools.reduce(Tensor.add_, (value.logit_grad for value in values))
            logit_grad[at.start - chunk.start : at.stop - chunk.start] = gradient
            metrics = [_student_metrics(piece), *(value.metrics for value in values)]
            self._add(at, [value.loss for value in values], metrics)
            del piece, values, value, gradient
        return logit_grad

    def add_fused(self, chunk: slice) -> Tensor:
        def logits_of(scores: Scores) -> Tensor:
            return masked_logits(scores.hidden[chunk], scores.output_layer, self.banned)

        tokens, weights = self.tokens[chunk], [weight[chunk] for weight in self.weights]
        found = fused.fused_chunk(logits_of, self.student, chunk, tokens, self.terms, weights, self.temperature)
        self._add(chunk, found.losses, found.metrics)
        return found.logit_grad

    def _add(self, at: slice, losses: Sequence[Tensor], metrics: Sequence[Metrics]) -> None:
        for loss, weight in zip(losses, self.weights, strict=True):
            self.total += (loss * weight[at]).sum()
        _store(self.metrics, len(self.tokens), at, metrics)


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
        ctx.dtypes = hidden.dtype, weight.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        return *(grad if grad is None else _scaled(grad, outputs[0], dtype) for grad, dtype in pairs), None, None, None


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """With no fp32 temporary, as the weight's gradient is as large as the output layer."""
    if grad.dtype == dtype or grad.is_cpu:
        return grad.mul_(factor)  # autograd then refuses a second pass
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))  # a GPU rounds in the same kernel
