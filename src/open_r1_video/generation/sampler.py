"""Sampling replies for a whole batch of prompts, from the model's raw distribution.

`generate` is not used: it applies the checkpoint's top-k and penalties, draws from a stream that depends on the
batch, and keeps computing rows that have finished.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from open_r1_video.generation.cache import RolloutCache
from open_r1_video.generation.filters import LogitsFilter
from open_r1_video.generation.fused_step import FusedStep
from open_r1_video.generation.graphs import DecodeSchedule, Replayer, default_schedule
from open_r1_video.generation.prefix import Prefix
from open_r1_video.generation.sampling import sample, scaled_logits
from open_r1_video.models.family import Family
from open_r1_video.models.hidden import Features, Tokens, run_decoder
from open_r1_video.models.token_step import fused_layout

PREFILL_TOKENS = 4096  # bounds a prefill's activations


@torch.no_grad()
def roll_out(
    model: PreTrainedModel,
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
    pace: DecodeSchedule | None = None,
    logits_filter: LogitsFilter | None = None,
) -> list[list[int]]:
    """Each prompt's completion, up to and including its first stop token. Without `draws` it is greedy.

    `prefixes`, if given, gets each row's part of the cache, and so keeps all of the cache alive. `embeds` is
    as for `run_decoder`. `pace` replaces the device's default schedule.
    """
    completions: list[list[int]] = [[] for _ in prompts]
    if not prompts:
        return completions
    schedule, stops = pace or default_schedule(model.device), set(stop_ids)
    batch = _Batch(model, family, prompts, draws, temperature, max_new_tokens, schedule, logits_filter)
    batch.choose(_prefill(model, family, prompts, features, embeds, batch.cache))
    if layout := fused_layout(batch.decoder):
        batch.fused_step = FusedStep(batch.decoder, layout, batch.cache, schedule.capture)
    advance = batch.advance if batch.fused_step else Replayer(batch.advance, schedule.capture)
    live, collected, generated = len(prompts), 0, 1
    with family.decoding(model):
        while True:
            for row, tokens in zip(batch.order, batch.tokens[:live, collected:generated].tolist(), strict=False):
                end = next((at + 1 for at, token in enumerate(tokens) if token in stops), None)
                completions[row] += tokens[:end]
            unfinished = [completions[row][-1] not in stops for row in batch.order[:live]]
            if not any(unfinished) or generated == max_new_tokens:
                break
            live = batch.drop_finished(unfinished, generated)
            collected, generated = generated, min(generated + schedule.tokens, max_new_tokens)
            for count in range(collected, generated):
                advance(min(schedule.batch(live), len(prompts)), schedule.width(batch.cache.start + count))
    if prefixes is not None:
        slots = {row: slot for slot, row in enumerate(batch.order)}
        for row, (prompt, ids) in enumerate(zip(prompts, completions, strict=True)):
            prefixes.append(
                Prefix(prompt.extend(ids[:-1]), batch.cache.keys_and_values(slots[row], len(prompt), len(ids) - 1))
            )
    return completions


class _Batch:
    """All that decoding reads and writes, at fixed addresses on the device. Unfinished rows come first."""

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        prompts: Sequence[Tokens],
        draws: Sequence[np.ndarray] | None,
        temperature: float,
        limit: int,
        schedule: DecodeSchedule,
        logits_filter: LogitsFilter | None = None,
    ) -> None:
        device, longest = model.device, max(map(len, prompts))
        self.decoder, self.head = family.decoder(model), model.get_output_embeddings().weight
        self.temperature, self.banned = temperature, family.placeholder_ids
        self.order = list(range(len(prompts)))  # which prompt each slot holds
        self.logits_filter, self.rows = (
            logits_filter,
            torch.arange(len(prompts), device=device),
        )  # `order`, on the device
        self.cache = RolloutCache(len(prompts), longest, schedule.width(longest + limit), device)
        self.columns = torch.arange(self.cache.capacity, device=device)
        self.newest = torch.zeros(1, dtype=torch.long, device=device)  # the index of the newest token
        self.tokens = torch.zeros(len(prompts), limit, dtype=torch.long, device=device)
        self.padding = torch.tensor([[longest - len(prompt)] for prompt in prompts], device=device)
        self.positions = torch.stack([prompt.next_positions(1) for prompt in prompts]).to(device)
        self.draws = None if draws is None else torch.from_numpy(np.stack(draws)).to(device)
        self.fused_step: FusedStep | None = None  # it replays graphs of its own

    def choose(self, hidden: torch.Tensor) -> None:
        logits, rows = scaled_logits(hidden, self.head, self.temperature, self.banned), len(hidden)
        if self.logits_filter:
            logits = self.logits_filter(logits, self.rows[:rows], self.tokens[:rows], self.newest)
        if self.draws is None:
            chosen = logits.argmax(-1)
        else:
            chosen = sample(logits, self.draws[:rows].index_select(1, self.newest)[:, 0])
        self.tokens[:rows].index_copy_(1, self.newest, chosen[:, None])

    def advance(self, rows: int, width: int) -> None:
        """One more token for the first `rows`. No value passes through Python, or a graph would freeze it."""
        ids = self.tokens[:rows].index_select(1, self.newest)
        positions = self.positions[:rows].movedim(0, -2) + self.newest
        if self.fused_step:
            hidden = self.fused_step(ids, positions, self.padding[:rows, 0])
        else:
            hidden = self._plain_step(ids, positions, width)
        self.newest += 1
        self.cache.column += 1
        self.choose(hidden)

    def _plain_step(self, ids: torch.Tensor, positions: torch.Tensor, width: int) -> torch.Tensor:
        columns = self.columns[:width]
        masked = (columns < self.padding[: len(ids)]) | (columns > self.cache.column)
        mask = self.head.new_zeros(masked.shape).masked_fill_(masked, -torch.inf)[:, None, None]
        self.cache.restrict(len(ids), width)
        output = self.decoder(
            input_ids=ids, attention_mask=mask, position_ids=positions, cache=self.cache, use_cache=True
        )
        return output.last_hidden_state[:, 0]

    def drop_finished(self, unfinished: list[bool], generated: int) -> int:
        """Swap rows that have finished behind those that have not, and count the latter."""
        live = sum(unfinished)
        front = [slot for slot in range(live) if not unfinished[slot]]
        back = [slot for slot in range(live, len(unfinished)) if unfinished[slot]]
        if front:
            targets, sources = torch.tensor([front + back, back + front], device=self.newest.device)
            self.cache.move_rows(targets, sources, self.cache.start + generated)
            for each in (self.tokens, self.padding, self.positions, self.draws, self.rows):
                if each is not None:
                    each[targets] = each[sources]
            for one, other in zip(front, back, strict=True):
                self.order[one], self.order[other] = self.order[other], self.order[one]
        if self.fused_step and live < len(unfinished):  # finished rows that only pad the batch then read no cache
            self.padding[live:] = self.cache.capacity
        return live


def _prefill(
    model: PreTrainedModel,
    family: Family,
    prompts: Sequence[Tokens],
    features: Features,
    embeds: torch.Tensor | None,
    cache: RolloutCache,
) -> torch.Tensor:
    """Fill the cache, rows of similar length together, and a repeated prompt once. Returns the last hidden states."""
    last = {}
    rows_of: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        rows_of.setdefault(id(prompt), []).append(row)
    waiting = sorted((prompts[rows[0]] for rows in rows_of.values()), key=len, reverse=True)
    while waiting:
        count = max(PREFILL_TOKENS // len(waiting[0]), 1)
        if family.has_recurrent_state:  # padding would enter it
            count = sum(len(prompt) == len(waiting[0]) for prompt in waiting[:count])
        group, waiting = waiting[:count], waiting[count:]
        filled = family.new_cache()
        group_embeds = None if embeds is None else embeds[[rows_of[id(prompt)][0] for prompt in group], : len(group[0])]
        hidden = run_decoder(model, family, group, features, group_embeds, cache=filled, use_cache=True)
        for at, prompt in enumerate(group):
            for row in rows_of[id(prompt)]:
                cache.add_prompt(row, len(prompt), filled, at)
                last[row] = hidden[at, len(prompt) - 1].clone()
    return torch.stack([last[row] for row in range(len(prompts))])
