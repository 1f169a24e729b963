"""Replaying a decode step as a CUDA graph: at one token a row, launching its kernels costs more than running them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from open_r1_video.errors import notify, one_line

Step = Callable[[], None]


class Pace(NamedTuple):
    """How coarsely decoding follows its rows. Coarser wastes some work, for fewer waits and fewer shapes."""

    tokens: int = 1  # decoded between two looks from the host
    rows: int = 1  # the batch is a multiple of this, or a power of two below it
    columns: int = 1  # the cache is read in multiples of this
    capture: Callable[[Step], Step] | None = None

    def batch(self, live: int) -> int:
        return min(_round_up(live, self.rows), 1 << (live - 1).bit_length())

    def width(self, used: int) -> int:
        return _round_up(used, self.columns)


def pace_for(device: torch.device) -> Pace:
    if device.type == "cpu":
        return Pace()
    wanted = device.type == "cuda" and os.environ.get("OPEN_R1_VIDEO_CUDA_GRAPHS") != "0"
    return Pace(16, 8, 256, capture_cuda_graph if wanted else None)


def capture_cuda_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream if the capture fails. NCCL's threads may go on using the device meanwhile.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


class Replayer:
    """Runs `step(rows, width)`: plainly the first time, which warms its kernels up, and then as a capture.

    Shapes never come back, and the cache is freed after each batch, so only the newest capture is kept.
    """

    failed = False  # for the whole process: a capture that failed once would fail again

    def __init__(self, step: Callable[[int, int], None], capture: Callable[[Step], Step] | None) -> None:
        self.step, self.capture = step, capture
        self._shape = 0, 0
        self._replay: Step | None = None

    def __call__(self, rows: int, width: int) -> None:
        if (rows, width) != self._shape:
            self._shape, self._replay = (rows, width), None
        elif self.capture and not self._replay and not Replayer.failed:
            try:
                self._replay = self.capture(lambda: self.step(rows, width))
            except RuntimeError as error:
                Replayer.failed = True
                notify(f"Warning: decoding goes on more slowly, without CUDA graphs: {one_line(error)}", any_rank=True)
        if self._replay:
            self._replay()
        else:
            self.step(rows, width)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
