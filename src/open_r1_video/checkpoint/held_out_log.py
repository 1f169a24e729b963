"""What a run keeps of its evaluations: the rows, every reply, and the scores from before training."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from open_r1_video import outputs
from open_r1_video.data.export import plain_row
from open_r1_video.data.fingerprints import Fingerprints
from open_r1_video.data.formats.fields import is_known_field
from open_r1_video.data.formats.files import write_lines
from open_r1_video.data.messages import Media
from open_r1_video.data.samples import Sample
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.runs import held_out_files
from open_r1_video.scores.records import Record, Records, predictions_file
from open_r1_video.scores.verdict import since_start

START_FILE = "start_scores.json"  # in a checkpoint. It has digests and numbers only, so it may be uploaded
_SCORES = ("score", "task", "swapped_score", "agreement", "swapped_agreement")


class HeldOutLog:
    def __init__(self, args: RunConfig, present_step: Callable[[], int | None]) -> None:
        """`present_step` gives None outside of training."""
        self.args, self.present_step = args, present_step
        self.digest = Fingerprints(args.prompt_template, args.teacher_context_field).row
        self.start: dict[str, dict[str, object]] = {}  # by the row's digest

    def save_rows(
        self, samples: Sequence[Sample], context_of: Callable[[Sample], Sequence[str | Media]], is_new: bool
    ) -> None:
        """A resumed run leaves the file alone unless its rows are new, as a person may have added answers to it."""
        file = held_out_files.rows_file(self.args.output_dir)
        if self.args.should_save and (is_new or not file.exists()):
            file.parent.mkdir(parents=True, exist_ok=True)
            with outputs.writing(file) as draft:
                rows = (plain_row(each, None, context_of(each)) | self._own_fields(each) for each in samples)
                write_lines(draft, rows)

    def drop_later_steps(self) -> None:
        """When training begins. Their replies came from weights that this run will replace."""
        for step, folder in held_out_files.step_folders(self.args.output_dir).items():
            if self.args.should_save and (not (resumed := self.present_step()) or step > resumed):
                shutil.rmtree(folder)

    def add(self, samples: Sequence[Sample], student: Records, teacher: Records = ()) -> dict[str, float]:
        """An evaluation on the run's own rows. Returns how the student has changed since the start."""
        step, digests = self.present_step(), {str(sample.origin.id): self.digest(sample) for sample in samples}
        if step is not None and self.args.should_save:
            self._write(step, {"student": student, "teacher": teacher})
        if step == 0:
            self.start = {digests[each.key]: {name: getattr(each, name) for name in _SCORES} for each in student}
            return {}
        known = ((self.start.get(digests[each.key]), each) for each in student)
        return since_start([(replace(now, **then), now) for then, now in known if then])  # type: ignore[arg-type]

    def save_state(self, folder: Path) -> None:
        if self.start and self.args.should_save:
            (folder / START_FILE).write_text(json.dumps(self.start), encoding="utf-8")

    def load_state(self, folder: Path) -> None:
        self.start = json.loads((folder / START_FILE).read_bytes()) if (folder / START_FILE).is_file() else {}

    def _own_fields(self, sample: Sample) -> dict[str, object]:
        """Those that only the user's own code can read, if the run has any."""
        if not (self.args.score_func or getattr(self.args, "context_sections", None)):
            return {}
        unknown = {name: value for name, value in sample.row.items() if not is_known_field(name)}
        return dict(json.loads(json.dumps(unknown, default=lambda value: None, skipkeys=True)))

    def _write(self, step: int, replies: Mapping[str, Records]) -> None:
        folder = held_out_files.step_folder(self.args.output_dir, step)
        folder.mkdir(parents=True, exist_ok=True)
        for name, records in replies.items():
            if records:
                with outputs.writing(folder / predictions_file(name), overwrite=True) as draft:
                    write_lines(draft, map(Record.to_line, records))
