"""`weights.json`, which says of the weights beside it when they were saved and how they scored.

A run's logs cannot say that: they go on when the run is resumed, while its final model stays until the next one.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from transformers import TrainerState

from open_r1_video import outputs
from open_r1_video.checkpoint import checkpoints
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError, one_line

FILE = "weights.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class WeightsRecord:
    step: int | None = None  # of these weights; None if unknown, as while they are being written
    run_step: int | None = None  # of the run when it saved them, which is later under --load_best_model_at_end
    save_number: int = 0  # counts the saves in a run's folder, as a copy does not keep the files' times
    method: str = ""
    rows_per_step: int | None = None
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # before training, and of these weights
    excludes_trained_videos: bool = True  # from those evaluations; earlier releases did not check that

    @classmethod
    def parse(cls, file: Path) -> "WeightsRecord | None":
        """None if there is no such file, or it is another program's."""
        if not file.is_file():
            return None
        try:
            values = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is damaged ({one_line(error)}): restore or delete it") from None
        if not isinstance(values, dict) or "save_number" not in values:
            return None
        if values.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise UserError(f"{file} has format {values['format_version']}, from a newer release: upgrade to use it")
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    @classmethod
    def read(cls, folder: Path) -> "WeightsRecord | None":
        return cls.parse(folder / FILE)

    def save(self, folder: Path) -> None:
        outputs.write_json(folder / FILE, {"format_version": FORMAT_VERSION, **asdict(self)}, overwrite=True)


def evaluations_at(step: int | None, log: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A run's held-out metrics at step 0 and at `step`, without those that have a source's name in theirs."""
    # What follows Trainer's closing summary is a program's own call of `evaluate`, on any rows.
    lines = itertools.takewhile(lambda line: "train_runtime" not in line, log)
    by_step = {line.get("step"): line for line in lines if "eval_rows" in line}
    return [
        {"step": at, **{name: value for name, value in line.items() if name.startswith("eval_") and "/" not in name}}
        for at, line in by_step.items()
        if step is not None and at in (0, step)
    ]


@contextlib.contextmanager
def recording(
    folder: Path, args: RunConfig, state: TrainerState, is_training: bool, checkpoint: bool
) -> Iterator[None]:
    """Around saving a model to `folder`."""
    if not args.should_save:
        yield
        return
    run = folder.parent if checkpoint else folder
    earlier = map(WeightsRecord.read, [run, *checkpoints.all_checkpoints(run)])
    number = 1 + max((record.save_number for record in earlier if record), default=0)
    folder.mkdir(parents=True, exist_ok=True)
    WeightsRecord().save(folder)  # so that an interrupted save is never taken for the newest weights
    yield
    has_loaded_best = args.load_best_model_at_end and state.best_model_checkpoint and not is_training
    step = state.best_global_step if has_loaded_best else state.global_step
    evaluations = evaluations_at(step, state.log_history)
    record = WeightsRecord(step, state.global_step, number, args.method, args.step_rows, evaluations)
    if args.use_peft and not checkpoint:
        record.save(folder / checkpoints.ADAPTER_FOLDER)
    record.save(folder)
