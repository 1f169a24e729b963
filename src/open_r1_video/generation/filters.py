"""Penalties, temperature, top-k and top-p, in the order that vLLM and `generate` apply them. Training uses none."""

from collections.abc import Sequence

import torch

from open_r1_video.settings.decoding import Decoding


class LogitsFilter:
    """For one batch of prompts. It never waits for the device, so it can be part of a CUDA graph."""

    def __init__(self, decoding: Decoding, prompts: Sequence[torch.Tensor], device: torch.device) -> None:
        self.decoding = decoding
        # A prompt is padded with its own first token, which adds nothing to the set of its tokens.
        longest = max(map(len, prompts))
        self.prompts = torch.stack([torch.cat([ids, ids[:1].expand(longest - len(ids))]) for ids in prompts]).to(device)

    def __call__(
        self, logits: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, count: torch.Tensor
    ) -> torch.Tensor:
        """`logits` is `[batch, vocabulary]`, `rows` `[batch]` indexes the prompts, and the replies so far are the
        first `count` (`[1]`) columns of `tokens` (`[batch, limit]`)."""
        decoding = self.decoding
        if decoding.repetition_penalty != 1 or decoding.presence_penalty:
            is_made = (torch.arange(tokens.shape[1], device=tokens.device) < count).expand_as(tokens)
            in_reply = torch.zeros_like(logits).scatter_add_(1, tokens, is_made.to(logits.dtype)) > 0
            is_repeat = in_reply.scatter(1, self.prompts.index_select(0, rows), True)
            penalty = decoding.repetition_penalty
            logits = torch.where(is_repeat, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
            logits = logits - decoding.presence_penalty * in_reply
        if decoding.is_sampled:
            logits = logits / decoding.temperature
        if 0 < decoding.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(decoding.top_k).values[:, -1:], -torch.inf)
        if decoding.top_p < 1:
            probabilities, order = logits.softmax(-1).sort(descending=True)
            is_surplus = probabilities.cumsum(-1) - probabilities >= decoding.top_p
            logits = logits.masked_fill(is_surplus.scatter(1, order, is_surplus), -torch.inf)
        return logits
