"""Which samples an epoch holds, where that is not simply each of them once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

GAP = -1  # a place in the order that no sample fills


@dataclass(frozen=True)
class Epochs:
    always: Sequence[int]  # indices of samples, or GAP
    rotating: Sequence[tuple[Sequence[int], int]] = ()  # indices, and how many of them each epoch takes in turn

    def __len__(self) -> int:
        return len(self.always) + sum(count for _, count in self.rotating)

    def indices(self, seed: int, epoch: int) -> np.ndarray:
        """`[len(self)]`, not yet shuffled. They depend on nothing else, so a resumed run gets the same."""
        parts = [np.asarray(self.always, dtype=int)]
        for at, (pool, count) in enumerate(self.rotating):
            order = np.random.default_rng([seed, len(pool), at]).permutation(pool)
            parts.append(np.sort(order.take(epoch * count + np.arange(count), mode="wrap")))
        return np.concatenate(parts)
