"""Sampling replies for a whole batch of prompts, from the model's raw distribution.

`generate` is not used: it applies the checkpoint's top-k and penalties, draws from a stream that depends on the
batch, and keeps computing rows that have finished.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from open_r1_video.generation.cache import RolloutCache
from open_r1_video.generation.filters import LogitsFilter
from open_r1_video.generation.graphs import Pace, Replayer, pace_for
from open_r1_video.generation.prefix import Prefix
from open_r1_video.generation.sampling import sample, scaled_logits
from open_r1_video.models.family import Family
from open_r1_video.models.hidden import Features, Tokens, run_decoder

_PREFILL_TOKENS = 4096  # bounds a prefill's activations


@torch.no_grad()
def roll_out(
    model: Any,
    family: Family,
    prompts: Sequence[Tokens],
    features: Features,
    *,
    max_new_tokens: int,
    stop_ids: Collection[int],
    draws: Sequence[np.ndarray] | None = None,
    temperature: float = 1.0,
    prefixes: list[Prefix] | None = None,
    embeds: torch.Tensor | None = None,
    pace: Pace | None = None,
    logits_filter: LogitsFilter | None = None,
) -> list[list[int]]:
    """Each prompt's completion, up to and including its first stop token. Without `draws` it is greedy.

    `prefixes`, if given, gets each row's part of the cache, and so keeps all of the cache alive. `embeds` is
    as for `run_decoder`.
    """
    completions: list[list[int]] = [[] for _ in prompts]
    if not prompts:
        return completions
    pace, stops = pace or pace_for(model.device), set(stop_ids)
    batch = _Batch(model, family, prompts, draws, temperature, max_new_tokens, pace, logits_filter)
    batch.choose(_prefill(model, family, prompts, features, embeds, batch.cache))
    advance, live, read, made = Replayer(batch.advance, pace.capture), len(prompts), 0, 1
    with family.decoding(model):
        while True:
            for row, tokens in zip(batch.order, batch.tokens[:live, read:made].tolist(), strict=False):
                end = next((at + 1 for at, token in enumerate(tokens) if token in stops), None)
                completions[row] += tokens[:end]
            going = [completions[row][-1] not in stops for row in batch.order[:live]]
            if not any(going) or made == max_new_tokens:
                break
            live = batch.bring_forward(going, made)
            read, made = made, min(made + pace.tokens, max_new_tokens)
            for count in range(read, made):
                advance(min(pace.batch(live), len(prompts)), pace.width(batch.cache.start + count))
    if prefixes is not None:
        slots = {row: slot for slot, row in enumerate(batch.order)}
        for row, (prompt, ids) in enumerate(zip(prompts, completions, strict=True)):
            prefixes.append(
                Prefix(prompt.extend(ids[:-1]), batch.cache.keys_and_values(slots[row], len(prompt), len(ids) - 1))
            )
    return completions


class _Batch:
    """All that decoding reads and writes, at fixed addresses on the device. The rows still going come first."""

    def __init__(
        self,
        model: Any,
        family: Family,
        prompts: Sequence[Tokens],
        draws: Sequence[np.ndarray] | None,
        temperature: float,
        limit: int,
        pace: Pace,
        logits_filter: LogitsFilter | None = None,
    ) -> None:
        device, longest = model.device, max(map(len, prompts))
        self.decoder, self.head = family.decoder(model), model.get_output_embeddings().weight
        self.temperature, self.banned = temperature, family.placeholder_ids
        self.order = list(range(len(prompts)))  # which prompt each slot holds
        self.logits_filter, self.rows = logits_filter, torch.arange(len(prompts), device=device)  # `order` again
        self.cache = RolloutCache(len(prompts), longest, pace.width(longest + limit), device)
        self.columns = torch.arange(self.cache.capacity, device=device)
        self.at = torch.zeros(1, dtype=torch.long, device=device)  # the index of the newest token
        self.tokens = torch.zeros(len(prompts), limit, dtype=torch.long, device=device)
        self.padding = torch.tensor([[longest - len(prompt)] for prompt in prompts], device=device)
        self.positions = torch.stack([prompt.next_positions(1) for prompt in prompts]).to(device)
        self.draws = None if draws is None else torch.from_numpy(np.stack(draws)).to(device)

    def choose(self, hidden: torch.Tensor) -> None:
        logits, rows = scaled_logits(hidden, self.head, self.temperature, self.banned), len(hidden)
        if self.logits_filter:
            logits = self.logits_filter(logits, self.rows[:rows], self.tokens[:rows], self.at)
        if self.draws is None:
            chosen = logits.argmax(-1)
        else:
            chosen = sample(logits, self.draws[:rows].index_select(1, self.at)[:, 0])
        self.tokens[:rows].index_copy_(1, self.at, chosen[:, None])

    def advance(self, rows: int, width: int) -> None:
        """One more token for the first `rows`. No value passes through Python, or a graph would freeze it."""
        columns = self.columns[:width]
        unseen = (columns < self.padding[:rows]) | (columns > self.cache.column)
        self.cache.restrict(rows, width)
        hidden = self.decoder(
            input_ids=self.tokens[:rows].index_select(1, self.at),
            attention_mask=self.head.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)[:, None, None],
            position_ids=self.positions[:rows].movedim(0, -2) + self.at,
            cache=self.cache,
            use_cache=True,
        ).last_hidden_state[:, 0]
        self.at += 1
        self.cache.column += 1
        self.choose(hidden)

    def bring_forward(self, going: list[bool], made: int) -> int:
        """Swap rows that have finished behind those that have not, and count the latter."""
        live = sum(going)
        front = [slot for slot in range(live) if not going[slot]]
        back = [slot for slot in range(live, len(going)) if going[slot]]
        if front:
            targets, sources = torch.tensor([front + back, back + front], device=self.at.device)
            self.cache.move_rows(targets, sources, self.cache.start + made)
            for each in (self.tokens, self.padding, self.positions, self.draws, self.rows):
                if each is not None:
                    each[targets] = each[sources]
            for one, other in zip(front, back, strict=True):
                self.order[one], self.order[other] = self.order[other], self.order[one]
        return live


def _prefill(
    model: Any,
    family: Family,
    prompts: Sequence[Tokens],
    features: Features,
    embeds: torch.Tensor | None,
    cache: RolloutCache,
) -> torch.Tensor:
    """Fill the cache, rows of like length together, and a repeated prompt once. Returns the last hidden states."""
    last = {}
    rows_of: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        rows_of.setdefault(id(prompt), []).append(row)
    waiting = sorted((prompts[rows[0]] for rows in rows_of.values()), key=len, reverse=True)
    while waiting:
        count = max(_PREFILL_TOKENS // len(waiting[0]), 1)
        if family.has_recurrent_state:  # padding would enter it
            count = sum(len(prompt) == len(waiting[0]) for prompt in waiting[:count])
        group, waiting = waiting[:count], waiting[count:]
        filled = family.new_cache()
        own = None if embeds is None else embeds[[rows_of[id(prompt)][0] for prompt in group], : len(group[0])]
        hidden = run_decoder(model, family, group, features, own, cache=filled, use_cache=True)
        for at, prompt in enumerate(group):
            for row in rows_of[id(prompt)]:
                cache.add_prompt(row, len(prompt), filled, at)
                last[row] = hidden[at, len(prompt) - 1].clone()
    return torch.stack([last[row] for row in range(len(prompts))])
