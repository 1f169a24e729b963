"""The rows of a run that the first release began. Its checkpoints hold no record of their data."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from open_r1_video.data.dataset import SKIPPED_FILE, SampleSet, Skip, Source
from open_r1_video.data.epochs import GAP, Epochs
from open_r1_video.data.formats.fields import plain_name
from open_r1_video.data.formats.files import read_lines
from open_r1_video.data.formats.row_media import read_media
from open_r1_video.data.messages import MARK, Turn
from open_r1_video.data.samples import Origin, Sample
from open_r1_video.errors import RowError
from open_r1_video.tasks.choice import WORDED_LABEL
from open_r1_video.tasks.replies import LEAD_IN

Place = tuple[str, int]  # a file's name, and a line

_STAND_IN = "stand-in"
_USED_THEN = "the run began with this row, but now "
# Rows skipped for these reasons were found during training, so they kept their places in the order.
_FOUND_LATER = re.compile(
    rf"^{_USED_THEN}|^cannot (?:read|fetch) |\d tokens|^the chat template|has no frame between|no frames in it"
    r"|^a picture is |^its size is "
)
_WITH_CONTEXT_THEN = ("teacher_context", "question", "conversations", "messages", "temporal_grounding")
_NEW_FIELDS = ("correct_choice", "answer_id", "answers", "reward_model", "option", "vid", "video_idx", "q_uid")
_CHANGES: dict[str, Callable[[Sample], object]] = {
    "are asked for a span of time, and scored by it": lambda sample: sample.spans,
    "have fields that disagree, of which another may be taken": lambda sample: any(
        "disagree" in remark for remark in sample.remarks
    ),
    "show the teacher their answer": lambda sample: (
        not sample.question and sample.context.answer and not _has(sample, *_WITH_CONTEXT_THEN)
    ),
    "take their answer, options or video from a field that was not read": lambda sample: _has(sample, *_NEW_FIELDS),
    "accept several answers": lambda sample: len(sample.references) > 1,
    "use their own `fps`": lambda sample: _has(sample, "fps") and sample.video and "sample_fps" in sample.video.options,
    "use their `history`": lambda sample: _has(sample, "history") and sample.form == "messages",
    "have media in place of the marks in their `prompt`": lambda sample: MARK.search(str(sample.row.get("prompt"))),
    "have their options or answer read by newer rules": lambda sample: (
        any(re.match(r"\(?\w[).]", option) for option in sample.options.values())
        or (sample.options and WORDED_LABEL.search(sample.question))
        or (sample.options and LEAD_IN.search(sample.reply or ""))
    ),
}


def skipped_at_start(run: Path) -> set[Place] | None:
    """The rows that the run in this folder never had in its order. None if its list is lost."""
    if not (run / SKIPPED_FILE).is_file():
        return None
    lines = read_lines(run / SKIPPED_FILE)
    return {_place(line["file"], line["line"]) for line in lines if not _FOUND_LATER.search(line["reason"])}


def restore_rows(data: SampleSet, skipped_then: set[Place], sources: Sequence[Source]) -> None:
    """Leave out rows that are usable only now, and add stand-ins for those that no longer are.

    The held-out split and the order are then drawn from the same list as when the run began.
    """
    lost = [skip for skip in data.skipped if _place_of(skip.origin) not in skipped_then]
    # A conversation is also listed if only one of its questions was skipped, and then it still is.
    new = skipped_then - {_place_of(skip.origin) for skip in data.skipped}
    left_out = [sample.origin for sample in data.samples if _place_of(sample.origin) in new]
    data.samples = [sample for sample in data.samples if _place_of(sample.origin) not in new]
    data.samples += _stand_ins(lost, sources)
    data.skipped_by_first_release = skipped_then
    data.samples.sort(key=lambda sample: sample.origin.number)
    data.skipped = [
        skip if _place_of(skip.origin) in skipped_then else Skip(skip.origin, _USED_THEN + skip.reason)
        for skip in data.skipped
    ]
    if left_out:
        data.warnings.append(
            f"{len(left_out)} rows that the run began without are readable now, and stay out: {_some(left_out)}."
        )
    if lost:
        data.warnings.append(f"{len(lost)} rows that the run began with are skipped from here on: {_some(lost)}.")


def remove_stand_ins(data: SampleSet) -> None:
    """Their places in each epoch stay empty."""
    if any(sample.form == _STAND_IN for sample in data.samples):
        indices = iter(range(len(data)))
        data.epochs = Epochs([GAP if sample.form == _STAND_IN else next(indices) for sample in data.samples])
        data.samples = [sample for sample in data.samples if sample.form != _STAND_IN]


def read_differently(samples: Iterable[Sample]) -> list[str]:
    """A sentence for each way in which rows may read differently than they did."""
    changed = defaultdict(list)
    for sample in (sample for sample in samples if isinstance(sample, Sample)):
        for change in (change for change, applies in _CHANGES.items() if applies(sample)):
            changed[change].append(sample.origin)
    return [f"{len(origins)} rows now {change}: {_some(origins)}" for change, origins in changed.items()]


def _stand_ins(skips: Sequence[Skip], sources: Sequence[Source]) -> list[Sample]:
    """Each has its row's media, by which held-out rows are grouped."""
    wanted, found = {(skip.origin.file, skip.origin.line): skip.origin for skip in skips}, []
    for row, reader in ((row, reader) for rows, reader in sources for row in rows if (row.file, row.line) in wanted):
        try:
            media = read_media(reader.named(row.value), reader.locate)
        except RowError:
            media = []
        found.append(Sample(wanted[row.file, row.line], (Turn("user", tuple(media)),), answer="?", form=_STAND_IN))
    return found


def _has(sample: Sample, *fields: str) -> bool:
    return any(plain_name(name) in fields for name, value in sample.row.items() if value is not None)


def _place(file: str | None, line: int) -> Place:
    return os.path.basename(file or ""), line


def _place_of(origin: Origin) -> Place:
    return _place(origin.file, origin.line)


def _some(rows: Sequence[Origin | Skip]) -> str:
    return "; ".join(map(str, rows[:3])) + (f"; and {len(rows) - 3} more" if len(rows) > 3 else "")
