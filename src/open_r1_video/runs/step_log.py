"""A step's measurements, gathered from all ranks and averaged until they are logged."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
from accelerate.utils import gather_object

from open_r1_video.data.dataset import Skip
from open_r1_video.data.samples import Origin
from open_r1_video.models.devices import peak_bytes


@dataclass
class RowResult:
    origin: Origin
    generation: int
    token_sums: dict[str, tuple[float, int]]  # a sum and its tokens; logged as means over all of a step's
    row_values: dict[str, float]  # logged as means over rollouts
    counts: dict[str, int] = field(default_factory=dict)  # logged as totals
    sample: dict[str, object] | None = None  # a line of rollouts.jsonl


class StepSummary(NamedTuple):
    """One step on all ranks, in the order of the data."""

    rows: list[RowResult]
    skips: list[Skip]
    means: dict[str, float]


class StepLog:
    def __init__(self, samples_wanted: int) -> None:
        self.samples_wanted = samples_wanted
        self._means: dict[str, list[float]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        self._samples: list[dict[str, object]] = []
        self.begin()

    def begin(self) -> None:
        self.rows: list[RowResult] = []
        self.skips: list[Skip] = []
        self.values: dict[str, Sequence[float]] = {}  # those that belong to no row
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = self._last = time.perf_counter()

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = _now()
        yield
        self._last = _now()
        self._seconds[f"{phase}_seconds"] += self._last - began

    def end(self, device: torch.device) -> StepSummary:
        """All ranks must call this."""
        self._seconds["update_seconds"] = _now() - self._last
        shares = gather_object([(self.rows, self.skips, self.values, peak_bytes(device))])
        all_rows, all_skips, all_values, peaks = zip(*shares, strict=True)
        rows = sorted((row for share in all_rows for row in share), key=lambda row: (row.origin.number, row.generation))
        skips = sorted((skip for share in all_skips for skip in share), key=lambda skip: skip.origin.number)
        values = _means(rows)
        for source in sorted({row.origin.source for row in rows} - {""}):
            own = [row for row in rows if row.origin.source == source]
            values |= of_source(source, _means(own))
            for name, count in of_source(source, {"rows": _count_rows(own)}).items():
                self._counts[name] += int(count)
        for name in dict.fromkeys(name for share in all_values for name in share):
            values[name] = fmean(value for share in all_values for value in share.get(name, ()))
        seconds = _now() - self._began
        speed = {"tokens_per_second": sum(row.row_values.get("completion_length", 0) for row in rows) / seconds}
        self._means["peak_memory_gb"] = [max(peaks) / 1e9]
        for name, value in {**values, **self._seconds, "step_seconds": seconds, **speed}.items():
            self._means[name].append(value)
        for row in rows:
            for name, count in row.counts.items():
                self._counts[name] += count
        self._counts["rows"] += _count_rows(rows)
        self._samples = [row.sample for row in rows if row.sample][: self.samples_wanted]
        return StepSummary(rows, skips, values)

    def flush(self) -> tuple[dict[str, float], list[dict[str, object]]]:
        """Metrics since the last call, and the last step's samples."""
        metrics = {**{name: sum(values) / len(values) for name, values in self._means.items()}, **self._counts}
        self._means.clear()
        self._counts.clear()
        return metrics, self._samples


def of_source(source: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """The names under which one source's share of a mixture is logged."""
    return {f"sources/{source}/{name}": value for name, value in metrics.items()}


def _means(rows: Sequence[RowResult]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for row in rows for name in row.token_sums):
        sums, tokens = zip(*(row.token_sums[name] for row in rows if name in row.token_sums), strict=True)
        means[name] = sum(sums) / sum(tokens)
    for name in dict.fromkeys(name for row in rows for name in row.row_values):
        known = [row.row_values[name] for row in rows if name in row.row_values]
        means[name] = sum(known) / len(known)
    return means


def _count_rows(rows: Sequence[RowResult]) -> int:
    return len({row.origin.number for row in rows})


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
