"""Where a run's measurements go: its files and SwanLab. Every rank has one, and only rank 0 writes."""

import json
from collections.abc import Sequence
from pathlib import Path

from open_r1_video.checkpoint import upgrade
from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.engine import hub_token
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import notify
from open_r1_video.runs.files import METRICS_FILE, WARNINGS_FILE, RunFiles, write_config
from open_r1_video.runs.health import Alarm
from open_r1_video.runs.step_log import StepLog
from open_r1_video.runs.swanlab_log import SwanLabLog

_SKIPPED_STATE = "skipped_rows.json"


class RunLog:
    def __init__(self, args: RunConfig) -> None:
        self.args = args
        self.steps = StepLog(args.log_rollouts)
        self.skipped: set[int] = set()  # the rows' numbers
        self._skipped_before_resume: set[int] = set()
        self._for_next_line: dict[str, float] = {}  # what an extension has passed to `Trainer.log`
        self.files: RunFiles | None = None
        self.swanlab: SwanLabLog | None = None

    def save_state(self, folder: Path) -> None:
        if self.args.should_save:
            (folder / _SKIPPED_STATE).write_text(json.dumps(sorted(self.skipped)), encoding="utf-8")

    def load_state(self, folder: Path, data: SampleSet) -> None:
        """Go on counting the rows that were skipped up to this checkpoint."""
        if (folder / _SKIPPED_STATE).is_file():
            numbers = set(json.loads((folder / _SKIPPED_STATE).read_bytes()))
            self._skipped_before_resume = numbers & {sample.origin.number for sample in data.samples}
        else:
            self._skipped_before_resume = upgrade.skipped_numbers(folder, data)

    def open(self, step: int, unusable: Sequence[Skip]) -> None:
        """`step` is 0, or the one being resumed. `unusable` are the rows that were skipped at start-up."""
        args = self.args
        self.skipped = {skip.origin.number for skip in unusable} | (self._skipped_before_resume if step else set())
        if args.process_index != 0:
            return
        self.files = RunFiles(args.output_dir, step)
        self.files.add_skipped(unusable)
        write_config(self.files.folder, args.recorded())
        if "swanlab" in (args.report_to or ()):
            secret = hub_token.on_command_line(args.hub_token)
            self.swanlab = SwanLabLog(
                args.output_dir, args.run_name, args.recorded(), step, secret, args.swanlab_upload_text
            )

    def add_skips(self, skips: Sequence[Skip]) -> None:
        for skip in skips:
            if skip.origin.number not in self.skipped:
                self.skipped.add(skip.origin.number)
                notify(f"Skipped {skip}")
        if self.files:
            self.files.add_skipped(skips)

    def add_step(self, step: int, metrics: dict[str, float], samples: Sequence[dict[str, object]]) -> None:
        if self.files:
            self.files.add(METRICS_FILE, step, [self._for_next_line | metrics])
            self._for_next_line = {}
            self.files.add_rollouts(step, samples)
        if self.swanlab:
            self.swanlab.log(step, metrics, samples)

    def add_other(self, step: int, metrics: dict[str, float], is_training: bool) -> None:
        """An evaluation, or whatever else is passed to `Trainer.log`."""
        if self.files and is_training and "train_runtime" not in metrics:
            if {"eval_rows", "eval_trained_rows"} & metrics.keys():
                self.files.add_evaluation(step, metrics)
            else:
                self._for_next_line |= {
                    name: value for name, value in metrics.items() if isinstance(value, int | float)
                }
        if self.swanlab and "train_runtime" not in metrics:
            self.swanlab.log(step, {name: value for name, value in metrics.items() if name != "epoch"}, [])

    def warn(self, step: int, alarms: Sequence[Alarm]) -> None:
        for alarm in alarms:
            notify(f"Warning at step {step}: {alarm.message}")
        if self.files:
            self.files.add(WARNINGS_FILE, step, (alarm._asdict() for alarm in alarms))
        if self.swanlab:
            self.swanlab.warn(step, [alarm.message for alarm in alarms])

    def close(self, error: BaseException | None) -> None:
        if self.swanlab:
            self.swanlab.finish(error)
