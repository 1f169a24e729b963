"""Sampling replies for a whole batch of prompts, from the model's raw distribution.

`generate` is not used: it applies the checkpoint's top-k and penalties, draws from a stream that depends on the
batch, and keeps computing rows that have finished.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from open_r1_video.generation.cache import RolloutCache
from open_r1_video.generation.filters import LogitsFilter
from open_r1_video.generation.fused_step import FusedStep
from open_r1_video.generation.graphs import DecodeSchedule, Replayer, default_schedule
from open_r1_video.generation.interface import UNFILTERED, Reply, Request
from open_r1_video.generation.prefix import Prefix
from open_r1_video.generation.sampling import sample, scaled_logits
from open_r1_video.models.family import Family
from open_r1_video.models.hidden import Features, Tokens, run_decoder
from open_r1_video.models.token_step import fused_layout
from open_r1_video.settings.decoding import Decoding

PREFILL_TOKENS = 4096  # bounds a prefill's activations


@dataclass
class BuiltInSampler:
    model: PreTrainedModel
    family: Family
    batch_size: int | None = None  # by default, all requests at once
    schedule: DecodeSchedule | None = None  # by default, the device's

    @torch.no_grad()
    def __call__(
        self,
        requests: Sequence[Request],
        features: Features,
        *,
        max_new_tokens: int,
        stop_ids: Collection[int],
        decoding: Decoding = UNFILTERED,
        keep_cache: bool = False,
        embeds: torch.Tensor | None = None,
    ) -> Iterator[Reply]:
        """As `Sampler`. Any `prefix` keeps its whole batch's cache alive. `embeds` is as for `run_decoder`."""
        size, schedule = self.batch_size or len(requests) or 1, self.schedule or default_schedule(self.model.device)
        # Several batches mean that memory is short. A recurrent state has moved past the end of the shared prompt.
        keep_cache = keep_cache and size >= len(requests) and not self.family.has_recurrent_state
        for is_greedy in (False, True):
            waiting = [number for number, request in enumerate(requests) if (request.draws is None) == is_greedy]
            for numbers in (waiting[start : start + size] for start in range(0, len(waiting), size)):
                own, own_embeds = [requests[at] for at in numbers], None if embeds is None else embeds[numbers]
                batch = _Batch(self.model, self.family, own, decoding, max_new_tokens, schedule)
                batch.choose(_prefill(self.model, self.family, batch.prompts, features, own_embeds, batch.cache))
                for row, ids, prefix in batch.decode(set(stop_ids), keep_cache):
                    yield Reply(numbers[row], ids, prefix)
                del batch  # or two caches would exist at once


class _Batch:
    """All that decoding reads and writes, at fixed addresses on the device. Unfinished rows come first."""

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        requests: Sequence[Request],
        decoding: Decoding,
        limit: int,
        schedule: DecodeSchedule,
    ) -> None:
        prompts, draws = [each.prompt for each in requests], [each.draws for each in requests if each.draws is not None]
        device, longest = model.device, max(map(len, prompts))
        self.model, self.family, self.prompts, self.limit, self.schedule = model, family, prompts, limit, schedule
        self.decoder, self.head = family.decoder(model), model.get_output_embeddings().weight
        is_filtered = decoding != Decoding(decoding.temperature, seed=decoding.seed)
        self.logits_filter = LogitsFilter(decoding, [prompt.ids for prompt in prompts], device) if is_filtered else None
        self.temperature = 1.0 if is_filtered else decoding.temperature or 1.0  # a filter applies it itself
        self.order = list(range(len(prompts)))  # which prompt each slot holds
        self.rows = torch.arange(len(prompts), device=device)  # `order`, on the device
        self.cache = RolloutCache(len(prompts), longest, schedule.width(longest + limit), device)
        self.columns = torch.arange(self.cache.capacity, device=device)
        self.newest = torch.zeros(1, dtype=torch.long, device=device)  # the index of the newest token
        self.tokens = torch.zeros(len(prompts), limit, dtype=torch.long, device=device)
        self.padding = torch.tensor([[longest - len(prompt)] for prompt in prompts], device=device)
        self.positions = torch.stack([prompt.next_positions(1) for prompt in prompts]).to(device)
        self.draws = torch.from_numpy(np.stack(draws)).to(device) if draws else None
        self.fused_step: FusedStep | None = None  # it replays graphs of its own

    def decode(self, stops: set[int], keep_cache: bool) -> Iterator[Reply]:
        """After the first tokens are chosen. Finished rows are yielded at each sync with the CPU."""
        completions: list[list[int]] = [[] for _ in self.prompts]
        if layout := fused_layout(self.decoder):
            self.fused_step = FusedStep(self.decoder, layout, self.cache, self.schedule.capture)
        advance = self.advance if self.fused_step else Replayer(self.advance, self.schedule.capture)
        live, collected, generated = len(completions), 0, 1
        while True:
            for row, tokens in zip(self.order, self.tokens[:live, collected:generated].tolist(), strict=False):
                end = next((at + 1 for at, token in enumerate(tokens) if token in stops), None)
                completions[row] += tokens[:end]
            unfinished = [generated < self.limit and completions[row][-1] not in stops for row in self.order[:live]]
            live = self.drop_finished(unfinished, generated)
            for slot in range(live, len(unfinished)):  # these rows will not move again
                row = self.order[slot]
                yield Reply(row, completions[row], self._prefix(slot, completions[row]) if keep_cache else None)
            if not live:
                return
            collected, generated = generated, min(generated + self.schedule.tokens, self.limit)
            with self.family.decoding(self.model):  # never across a yield, as the caller may use the model
                for count in range(collected, generated):
                    rows = min(self.schedule.batch(live), len(completions))
                    advance(rows, self.schedule.width(self.cache.start + count))

    def _prefix(self, slot: int, ids: list[int]) -> Prefix:
        prompt = self.prompts[self.order[slot]]
        return Prefix(prompt.extend(ids[:-1]), self.cache.keys_and_values(slot, len(prompt), len(ids) - 1))

    def choose(self, hidden: torch.Tensor) -> None:
        logits, rows = scaled_logits(hidden, self.head, self.temperature, self.family.placeholder_ids), len(hidden)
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
