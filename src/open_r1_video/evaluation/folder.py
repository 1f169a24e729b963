"""An evaluation's folder: reading one back, and writing one without losing the result that was there."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from open_r1_video import outputs
from open_r1_video.data.dataset import SKIPPED_FILE
from open_r1_video.data.groups import group_names
from open_r1_video.data.messages import Media, Turn
from open_r1_video.data.samples import Origin, Sample
from open_r1_video.errors import UserError
from open_r1_video.evaluation.conditions import STUDENT
from open_r1_video.evaluation.holes import partial_reasons
from open_r1_video.evaluation.predictions import read_predictions
from open_r1_video.evaluation.recorded import SUMMARY_FILE, read_summary
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.scores.records import Json, Records, predictions_file

PREDICTIONS_FILE, SUBMISSION_FILE = predictions_file(STUDENT), "submission.json"


@dataclass(frozen=True)
class Evaluation:
    place: str  # its folder, or a file of predictions
    summary: Json  # empty if it has none
    records: Records

    @classmethod
    def read(cls, place: str, needed: str = "score") -> "Evaluation":
        """Every line must have the field `needed`."""
        records = read_predictions(Path(place, PREDICTIONS_FILE) if os.path.isdir(place) else Path(place), needed)
        if not records:
            raise UserError(f"{place} has no predictions")
        summary = {}
        with contextlib.suppress(*([] if records[0].is_ours else [UserError])):  # another tool's summary.json
            summary = read_summary(place)
        return cls(place, summary, with_video_groups(records))

    @property
    def folder(self) -> Path:
        return Path(self.place) if os.path.isdir(self.place) else Path(self.place).parent

    @property
    def partial(self) -> list[str]:
        return partial_reasons(self.summary, self.records)

    def condition(self, name: str, needed: str) -> Records:
        return Evaluation.read(str(self.folder / predictions_file(name)), needed).records


def conditions_of(summary: Json) -> list[str]:
    """Those that --teacher_gap or `evaluate RUN` saved, or else the student alone."""
    names = [name for part in (summary, summary.get("trained", {})) for name in part.get("teacher_gap", ())]
    names += summary.get("table", {}).get("conditions", ())
    return list(dict.fromkeys([STUDENT, *(name for name in names if re.fullmatch(r"\w+", name))]))


def with_video_groups(records: Records) -> Records:
    """Earlier releases and other tools save only the video's path."""
    if all(record.video_group for record in records):
        return records
    samples = []
    for at, record in enumerate(records):
        sources = [record.video] if record.video else [each.get("source") for each in record.shown or ()]
        media = [Media("video", each if isinstance(each, str) else tuple(map(str, each))) for each in sources if each]
        samples.append(Sample(Origin(at, record.id, None, at), (Turn("user", tuple(media)),), question=record.key))
    return [replace(record, video_group=name) for record, name in zip(records, group_names(samples), strict=True)]


def skipped_file(folder: Path) -> Path:
    """A training run's folder already has a skipped.jsonl of its own."""
    return folder / (f"eval_{SKIPPED_FILE}" if (folder / CONFIG_FILE).exists() else SKIPPED_FILE)


def make_folder(name: str) -> Path:
    try:
        Path(name).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to --output_dir {name}: {error.strerror}") from None
    return Path(name)


def as_lines(lines: Iterable[Mapping[str, object]]) -> str:
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def write_result(folder: Path, files: Mapping[str, str], summary: Json) -> None:
    """`files` has each one's text. The summary is written last, so a folder that has one is whole."""
    texts = {**files, SUMMARY_FILE: json.dumps(summary, indent=2) + "\n"}
    for name, text in texts.items():
        if (folder / name).exists() and (folder / name).read_bytes() != text.encode(errors="backslashreplace"):
            keep_result(folder, texts)
            break
    for name, text in texts.items():
        outputs.write_text(folder / name, text)


def keep_result(folder: Path, also: Iterable[str] = ()) -> None:
    summary = {}
    with contextlib.suppress(UserError):
        summary = read_summary(str(folder))
    names = [*map(predictions_file, conditions_of(summary)), skipped_file(folder).name, *also, SUMMARY_FILE]
    names += [SUBMISSION_FILE] if "submission" in summary else []
    kept = outputs.keep_together(folder, names)
    with contextlib.suppress(FileNotFoundError):
        (kept / skipped_file(folder).name).rename(skipped_file(kept))
