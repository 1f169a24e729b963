"""Where a run keeps its held-out rows, and the replies of each evaluation."""

import os
import re
from pathlib import Path

FOLDER = "held_out"
TABLE_FILE = "table.json"  # in a step's folder: what `evaluate RUN` measured for that step's weights


def rows_file(run: str | os.PathLike[str]) -> Path:
    return Path(run, FOLDER, "rows.jsonl")


def rows_of(model: str) -> Path | None:
    """The file of the run that `model` is, or is a checkpoint or the adapter of. None if there is none."""
    folder = Path(model).expanduser().resolve()
    is_part = re.fullmatch(r"checkpoint-\d+|adapter", folder.name) and not rows_file(folder).is_file()
    file = rows_file(folder.parent if is_part else folder)
    return file if model and file.is_file() else None


def step_folder(run: str | os.PathLike[str], step: int) -> Path:
    """It has the form of an evaluation's folder, so `report` and `--compare` take it."""
    return Path(run, FOLDER, f"step-{step}")


def step_folders(run: str | os.PathLike[str]) -> dict[int, Path]:
    """In the order of their steps."""
    found = (re.fullmatch(r"step-(\d+)", folder.name) for folder in Path(run, FOLDER).glob("step-*/"))
    return {step: step_folder(run, step) for step in sorted(int(name[1]) for name in found if name)}
