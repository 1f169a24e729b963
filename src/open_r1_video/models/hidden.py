"""From prompts to hidden states, with vision features that are computed once and passed in."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from open_r1_video.data.media.visuals import Visual
from open_r1_video.data.messages import Media
from open_r1_video.kernels.kernel import autocast_dtype
from open_r1_video.models import layers
from open_r1_video.models.family import Family, Pixels
from open_r1_video.models.packing import Packing, pack
from open_r1_video.models.prompts import Prompt

Features = Mapping[Visual, torch.Tensor]  # [levels, tokens, hidden] each

TOWER_PIXELS = 2**23  # in one call without gradient, to bound its memory: two videos of the default size


@dataclass(frozen=True)
class Tokens:
    """One unpadded sequence with its own positions. The model's cached `rope_deltas` is never used."""

    ids: torch.Tensor  # [length]
    positions: torch.Tensor  # [..., length]
    is_visual: torch.Tensor  # [length]
    visuals: tuple[Visual, ...]

    @classmethod
    def of(cls, prompt: Prompt, model: PreTrainedModel, family: Family) -> "Tokens":
        ids = torch.tensor(prompt.ids)
        is_visual = torch.isin(ids, torch.tensor(family.placeholder_ids))
        return cls(ids, family.positions(model, ids, prompt.visuals), is_visual, prompt.visuals)

    @classmethod
    def of_text(cls, ids: Sequence[int], positions: torch.Tensor) -> "Tokens":
        return cls(torch.tensor(ids), positions, torch.zeros(len(ids), dtype=torch.bool), ())

    def __len__(self) -> int:
        return len(self.ids)

    def next_positions(self, count: int) -> torch.Tensor:
        return (self.positions.max() + 1 + torch.arange(count)).expand(*self.positions.shape[:-1], count)

    def extend(self, text_ids: Sequence[int]) -> "Tokens":
        """Append ids as text, even those of placeholders."""
        return Tokens(
            torch.cat([self.ids, torch.tensor(text_ids, dtype=torch.long)]),
            torch.cat([self.positions, self.next_positions(len(text_ids))], dim=-1),
            torch.cat([self.is_visual, torch.zeros(len(text_ids), dtype=torch.bool)]),
            self.visuals,
        )


class States(NamedTuple):
    """The hidden states of a pass. Rows that share a prefix point to the same states for it."""

    hidden: torch.Tensor  # [tokens computed, hidden]
    indices: list[torch.Tensor]  # for each row, where its tokens are in `hidden`

    def at(self, places: Sequence[Sequence[int]]) -> torch.Tensor:
        """`[all places, hidden]`, row after row."""
        if not places:
            return self.hidden[:0]
        chosen = torch.cat([row[list(own)] for row, own in zip(self.indices, places, strict=True)])
        return self.hidden[chosen.to(self.hidden.device)]


@torch.no_grad()
def encode_frozen(
    model: PreTrainedModel, family: Family, visuals: Iterable[Visual], pixels: Pixels
) -> dict[Visual, torch.Tensor]:
    """Each distinct visual once, in few calls of the tower."""

    def encode(missing: Sequence[Visual]) -> dict[Visual, torch.Tensor]:
        batches = _tower_batches(missing, family.pads_pictures)
        return {v: own for each in batches for v, own in zip(each, family.encode(model, each, pixels), strict=True)}

    distinct = list(dict.fromkeys(visuals))
    if distinct and family.feature_cache:
        return family.feature_cache.features(model, {visual: pixels[visual] for visual in distinct}, encode)
    return encode(distinct)


def _tower_batches(visuals: Sequence[Visual], by_size: bool) -> list[list[Visual]]:
    batches: list[list[Visual]] = []
    room = 0
    for visual in sorted(visuals, key=lambda visual: visual.size):
        needed = math.prod(visual.size) * max(len(visual.frames), 1)
        if needed > room or (by_size and visual.size != batches[-1][0].size):
            batches.append([])
            room = TOWER_PIXELS
        batches[-1].append(visual)
        room -= needed
    return batches


def encode_with_gradient(model: PreTrainedModel, family: Family, visuals: Iterable[Visual], pixels: Pixels) -> Features:
    """Calls the tower exactly once, on a blank image if need be: ranks that run different modules hang."""
    distinct = list(dict.fromkeys(visuals))
    if not distinct:
        side = family.fit_size((family.token_side,) * 2, 1, family.token_side**2)[0]
        blank = Visual(Media("image", Image.new("RGB", (side, side))), (side, side))
        return {blank: family.encode(model, [blank], {blank: np.zeros((1, side, side, 3), np.uint8)})[0]}
    return dict(zip(distinct, family.encode(model, distinct, pixels), strict=True))


def run_decoder(
    model: PreTrainedModel,
    family: Family,
    rows: Sequence[Tokens],
    features: Features,
    embeds: torch.Tensor | None = None,
    **inputs: object,
) -> torch.Tensor:
    """`[rows, longest, hidden]`. Padding is on the right, where causal attention needs no mask for it.

    `embeds`, of the same shape, stand in for the ids' own embeddings.
    """
    device = model.device
    _prepare(model, family)
    ids = pad_sequence([row.ids for row in rows], batch_first=True).to(device)
    is_visual = pad_sequence([row.is_visual for row in rows], batch_first=True).to(device)
    # Positions run on through the padding, as a restart would be read as a second, packed sequence.
    positions = [torch.cat([row.positions, row.next_positions(ids.shape[1] - len(row))], dim=-1) for row in rows]
    if embeds is None:
        embeds = model.get_input_embeddings()(ids)
    # Without media, an empty slice of the blank image's features still gives the tower a (zero) gradient.
    visible = [features[visual] for row in rows for visual in row.visuals]
    visible = visible or [each[:, :0] for each in features.values() if each.requires_grad]
    levels = torch.cat(visible, dim=1).to(embeds.dtype) if visible else embeds.new_zeros(1, 0, embeds.shape[-1])
    embeds = embeds.masked_scatter(is_visual[..., None], levels[0])
    inputs = {"position_ids": torch.stack(positions, dim=-2).to(device), "use_cache": False, **inputs}
    return family.decode(model, embeds, is_visual, levels[1:], **inputs)


def completion_states(
    model: PreTrainedModel,
    family: Family,
    prompts: Sequence[Tokens],
    completions: Sequence[Sequence[int]],
    features: Features,
) -> torch.Tensor:
    """`[all completion tokens, hidden]`: the state that predicts each of them, row after row."""
    return states_at(model, family, *with_completions(prompts, completions), features)


def with_completions(
    prompts: Sequence[Tokens], completions: Sequence[Sequence[int]]
) -> tuple[list[Tokens], list[range]]:
    """Each row's whole input, and the places in it that predict its completion."""
    rows = [prompt.extend(completion[:-1]) for prompt, completion in zip(prompts, completions, strict=True)]
    return rows, [range(len(prompt) - 1, len(row)) for prompt, row in zip(prompts, rows, strict=True)]


def states_at(
    model: PreTrainedModel, family: Family, rows: Sequence[Tokens], places: Sequence[Sequence[int]], features: Features
) -> torch.Tensor:
    """`[all places, hidden]`, row after row."""
    return run_rows(model, family, rows, features).at(places)


def run_rows(model: PreTrainedModel, family: Family, rows: Sequence[Tokens], features: Features) -> States:
    """One pass over all rows. They are packed, so no work goes to padding and a shared prefix is computed once."""
    # A rank without rows still runs every module, to keep step with the others.
    rows = rows or [Tokens.of(Prompt([0]), model, family)]
    if len(rows) == 1 or not _prepare(model, family):
        hidden = run_decoder(model, family, rows, features)
        indices = [number * hidden.shape[1] + torch.arange(len(row)) for number, row in enumerate(rows)]
        return States(hidden.flatten(0, 1), indices)
    packed, packing = pack_rows(family, rows)
    inputs = layers.packed_inputs(packing.segments, model.device)
    hidden = run_decoder(model, family, [packed], features, None, **inputs)
    return States(hidden[0], list(map(torch.from_numpy, packing.indices())))


def pack_rows(family: Family, rows: Sequence[Tokens]) -> tuple[Tokens, Packing]:
    """Tokens are shared if their ids, positions and visuals are equal: different videos may have the same ids."""
    visuals = list(dict.fromkeys(visual for row in rows for visual in row.visuals))
    numbers, count = {visual: number for number, visual in enumerate(visuals)}, functools.cache(family.feature_count)
    fields = []
    for row in rows:
        shown = np.full(len(row), -1)
        shown[row.is_visual.numpy()] = np.repeat([numbers[v] for v in row.visuals], list(map(count, row.visuals)))
        fields.append(np.column_stack([shown, row.ids.numpy(), row.positions.numpy().T]))
    packing = pack(fields)
    spans = [(segment.row, slice(segment.start, segment.end)) for segment in packing.segments]
    # Rows that agree up to a visual's first token agree on all of it, so no segment starts inside one.
    packed_visuals: list[Visual] = []
    for number, span in spans:
        row = rows[number]
        firsts = row.is_visual.numpy().nonzero()[0][np.cumsum([0, *map(count, row.visuals)])[:-1]]
        packed_visuals += [v for v, first in zip(row.visuals, firsts, strict=True) if span.start <= first < span.stop]
    packed = Tokens(
        torch.cat([rows[number].ids[span] for number, span in spans]),
        torch.cat([rows[number].positions[..., span] for number, span in spans], dim=-1),
        torch.cat([rows[number].is_visual[span] for number, span in spans]),
        tuple(packed_visuals),
    )
    return packed, packing


def can_pack(model: PreTrainedModel, family: Family) -> bool:
    """Otherwise rows are padded, and share nothing."""
    return layers.prepare_packing(family.decoder(model))


def memory_tokens(model: PreTrainedModel, family: Family, rows: Sequence[Tokens]) -> float:
    """What `run_rows` keeps for the backward pass, as a number of unshared tokens."""
    if not can_pack(model, family):
        return len(rows) * max(map(len, rows))
    return pack_rows(family, rows)[1].memory_tokens(pads_leaves=family.has_recurrent_state)


def _prepare(model: PreTrainedModel, family: Family) -> bool:
    """Returns whether the decoder takes packed rows."""
    embeddings: Any = model.get_input_embeddings()
    dtype = autocast_dtype(model.device) or embeddings.weight.dtype
    return layers.prepare(family.decoder(model), model.device, dtype)


@contextlib.contextmanager
def recording_routers(model: PreTrainedModel, family: Family) -> Iterator[list[torch.Tensor]]:
    """Gives a list that a pass fills with each layer's `[tokens, experts]` logits. A dense model has none."""
    logits: list[torch.Tensor] = []
    with contextlib.ExitStack() as hooks:
        for router in family.routers(model):
            hooks.enter_context(router.register_forward_hook(lambda module, inputs, output: logits.append(output[0])))
        yield logits
