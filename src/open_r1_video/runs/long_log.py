"""A log of JSON lines that is too large to hold: rollouts.jsonl grows by megabytes a step."""

import bisect
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

Record = dict[str, Any]

_BUFFER = 2**20


def line_offsets(path: Path) -> list[int]:
    """Where each whole line starts, from one pass that parses none. A running job may be writing the last."""
    if not path.is_file():
        return []
    offsets, position = [], 0
    with path.open("rb", _BUFFER) as file:
        for line in file:
            if line[-8:].rstrip().endswith((b"}", b"},")):
                offsets.append(position)
            position += len(line)
    return offsets


def records_at(path: Path, offsets: Iterable[int]) -> Iterator[Record]:
    """One at a time. A damaged line is left out."""
    for offset in offsets:
        with path.open("rb") as file:
            file.seek(offset)
            record = _parse(file.readline())
        if record is not None:
            yield record


def is_after(record: Record, step: int) -> bool:
    """A line whose step is no number, as after an edit by hand, belongs to no step."""
    return _has_step(record) and record["step"] > step


def has_record(path: Path) -> bool:
    with path.open("rb") as file:
        return next(_records_from(file, 0), None) is not None


def drop_steps_after(path: Path, step: int) -> None:
    """Cut off later steps, and any line that a kill left unfinished. Steps only rise, so a few lines are read."""
    path.touch()
    with path.open("r+b") as file:

        def only_later_steps_from(offset: int) -> bool:
            record = next(filter(_has_step, _records_from(file, offset)), None)
            return record is None or record["step"] > step

        after_last_start = bisect.bisect_left(range(file.seek(0, io.SEEK_END)), True, key=only_later_steps_from)
        file.seek(max(after_last_start - 1, 0))
        last_line = file.readline() if after_last_start else b""
        file.truncate(file.tell())
        if last_line and not last_line.endswith(b"\n"):
            file.write(b"\n")


def _has_step(record: Record) -> bool:
    return isinstance(record.get("step"), int | float)


def _records_from(file: BinaryIO, offset: int) -> Iterator[Record]:
    """Those that start at `offset` or later."""
    file.seek(max(offset - 1, 0))
    if offset:
        file.readline()
    return (record for record in map(_parse, file) if record is not None)


def _parse(line: bytes) -> Record | None:
    text = line.decode("utf-8-sig", "replace").rstrip().removesuffix(",")  # as `read_lines` allows
    try:
        value = json.loads(text, parse_constant=lambda name: None)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
