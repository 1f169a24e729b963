"""Packing rows into one sequence in which a shared prefix stands once.

The rows form a prefix tree. Each node is a segment of the packed sequence, and attends to its ancestors and to itself.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MIN_SAVING = 32  # tokens; a smaller saving does not pay for one more call of attention in every layer
# A segment holds a copy of its ancestors' keys and values, which are at most this share of a token's activations.
KEY_VALUE_SHARE = 1 / 16


class Segment(NamedTuple):
    """Tokens `start` to `end` of `row`, and of every row that shares them."""

    row: int
    start: int
    end: int
    parent: int | None  # the segment that ends at `start`

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Packing:
    segments: tuple[Segment, ...]  # in the packed sequence's order, each after its parent
    last_segments: tuple[int, ...]  # of each row

    def indices(self) -> list[np.ndarray]:
        """For each row, where its tokens are in the packed sequence."""
        paths: list[np.ndarray] = []
        for segment, end in zip(self.segments, itertools.accumulate(s.length for s in self.segments), strict=True):
            own = np.arange(end - segment.length, end)
            paths.append(own if segment.parent is None else np.concatenate([paths[segment.parent], own]))
        return [paths[last] for last in self.last_segments]

    def memory_tokens(self, pads_leaves: bool = False) -> float:
        """The number of unshared tokens whose activations would take as much memory.

        With `pads_leaves`, a parent's leaves count as much as the longest of them, as linear attention pads them.
        """
        parents = {segment.parent for segment in self.segments}
        leaves: dict[int | None, list[int]] = {}
        for number, segment in enumerate(self.segments):
            if pads_leaves and number not in parents:
                leaves.setdefault(segment.parent, []).append(segment.length)
        padding = sum(len(lengths) * max(lengths) - sum(lengths) for lengths in leaves.values())
        return padding + sum(segment.length + KEY_VALUE_SHARE * segment.start for segment in self.segments)


def most_memory_tokens(prompt: int, reply: int, replies: int) -> int:
    """An upper bound on what a prompt and its replies add to `Packing.memory_tokens`, whatever else they share."""
    # Each reply copies the prompt's keys. Two more copies cover the prompt's own segments, or a part left unshared.
    shared = prompt + replies * reply + math.ceil((replies + 2) * KEY_VALUE_SHARE * prompt) + MIN_SAVING
    return min(shared, replies * (prompt + reply))


def pack(rows: Sequence[np.ndarray]) -> Packing:
    """Each row is `[tokens, fields]`, and two tokens are the same input if all their fields are equal."""
    segments: list[Segment] = []
    last_segments: dict[int, int] = {}

    def add(members: list[int], start: int, parent: int | None) -> None:
        """`members` are equal up to `start` at least, where `parent` ends."""
        end = _common_length([rows[row] for row in members], start)
        saving = (len(members) - 1) * (end - start) - KEY_VALUE_SHARE * (start + len(members) * (end - start))
        if len(members) == 1 or saving >= MIN_SAVING:
            segments.append(Segment(members[0], start, end, parent))
            start, parent = end, len(segments) - 1
        branches: dict[object, list[int]] = {}
        for row in members:
            if parent is not None and len(rows[row]) == start:
                last_segments[row] = parent
            else:  # a row that ends in a prefix too short to share is a branch of its own
                branches.setdefault(rows[row][end].tobytes() if len(rows[row]) > end else row, []).append(row)
        for branch in branches.values():
            add(branch, start, parent)

    add(list(range(len(rows))), 0, None)
    return Packing(tuple(segments), tuple(last_segments[row] for row in range(len(rows))))


def _common_length(rows: Sequence[np.ndarray], start: int) -> int:
    end = min(map(len, rows))
    for row in rows[1:]:
        differences = (row[start:end] != rows[0][start:end]).any(1).nonzero()[0]
        end = start + int(differences[0]) if len(differences) else end
    return end
