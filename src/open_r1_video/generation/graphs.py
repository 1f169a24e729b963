"""Replaying a decode step as a CUDA graph: at one token a row, launching its kernels costs more than running them."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from open_r1_video.errors import notify, one_line
from open_r1_video.old_paths import forward_names

Step = Callable[[], None]


class DecodeSchedule(NamedTuple):
    """How often decoding syncs with the host, and how it pads its shapes.

    Larger values waste some work on finished rows and empty columns, for fewer syncs and fewer graphs to capture.
    """

    tokens: int = 1  # decoded between two checks for finished rows
    rows: int = 1  # the batch size is padded to a multiple of this, or to a power of two below it
    columns: int = 1  # the cache's width is padded to a multiple of this
    capture: Callable[[Step], Step] | None = None

    def batch(self, live: int) -> int:
        return min(_round_up(live, self.rows), 1 << (live - 1).bit_length())

    def width(self, used: int) -> int:
        return _round_up(used, self.columns)


def default_schedule(device: torch.device) -> DecodeSchedule:
    if device.type == "cpu":
        return DecodeSchedule()
    wanted = device.type == "cuda" and os.environ.get("OPEN_R1_VIDEO_CUDA_GRAPHS") != "0"
    return DecodeSchedule(16, 8, 256, capture_cuda_graph if wanted else None)


def capture_cuda_graph(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    # The outer block restores the stream if the capture fails. NCCL's threads may go on using the device meanwhile.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay


class Replayer:
    """Runs `step(rows, width)`: eagerly the first time, to warm up its kernels, and then as a graph.

    A shape never recurs, and the cache is freed after each batch, so only the newest graph is kept.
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


__getattr__ = forward_names("Pace=generation.graphs:DecodeSchedule", "pace_for=generation.graphs:default_schedule")
