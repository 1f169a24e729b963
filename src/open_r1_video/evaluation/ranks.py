"""The little that an evaluation's ranks say to each other. Each holds a whole model, and answers its own rows."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

Item = TypeVar("Item")


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    if world_size() == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo", timeout=timedelta(days=1))  # a rank may finish long before the others
    yield
    dist.destroy_process_group()  # not after an error, when it would wait for the other ranks


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """The other ranks then find what it has fetched, or fetch their own on a node with another disk."""
    if rank() > 0:
        dist.barrier()
    yield
    if rank() == 0 and world_size() > 1:
        dist.barrier()


def gather(items: list[Item]) -> list[Item]:
    """Every rank's items, on every rank."""
    if world_size() == 1:
        return items
    shares: list[list[Item]] = [[] for _ in range(world_size())]
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]
