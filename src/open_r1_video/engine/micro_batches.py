"""Splitting a rank's rows into micro-batches. The gradient is a sum, so their order is free."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from open_r1_video.data.clips import grouped

T = TypeVar("T")


def split_by_clip(
    rows: Sequence[T],
    size: int,
    count: int,
    clip: Callable[[T], Hashable],
    memory: Callable[[list[T]], Sequence[float]],
) -> list[list[T]]:
    """Exactly `count` micro-batches, of which the last may be empty. Rows about one clip stay together if they fit.

    `size` rows always fit. More of one clip do while each pass over them needs no more `memory` than `size` of the
    largest rows would. Otherwise the rows keep their order.
    """
    if len(rows) > size * count:
        raise ValueError(f"{len(rows)} rows do not fit in {count} micro-batches of {size}")

    @functools.cache
    def limits() -> list[float]:
        return [size * max(one_pass) for one_pass in zip(*(memory([row]) for row in rows), strict=True)]

    def fits(batch: list[T]) -> bool:
        return len(batch) <= size or all(need <= limit for need, limit in zip(memory(batch), limits(), strict=True))

    batches: list[list[T]] = [[]]
    left = len(rows)
    for group in sorted(grouped(rows, clip), key=len, reverse=True):
        # Rather than split a clip, leave a micro-batch short, if the later ones surely have room for all that is left.
        room = size - len(batches[-1])
        if batches[-1] and room < len(group) and left <= size * (count - len(batches)):
            batches.append([])
        for row in group:
            if fits([*batches[-1], row]):
                batches[-1].append(row)
            else:
                batches.append([row])
        left -= len(group)
    return [batches[at] if at < len(batches) else [] for at in range(count)]
