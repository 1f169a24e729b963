"""Where a run's measurements go: its files and SwanLab. Every rank has one, and only rank 0 writes."""

from collections.abc import Iterable, Sequence

from open_r1_video.data.dataset import Skip
from open_r1_video.engine import hub_token
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import notify
from open_r1_video.runs.files import METRICS_FILE, WARNINGS_FILE, RunFiles, write_config
from open_r1_video.runs.health import Alarm
from open_r1_video.runs.step_log import StepLog
from open_r1_video.runs.swanlab_log import SwanLabLog


class RunLog:
    def __init__(self, args: RunConfig) -> None:
        self.args = args
        self.steps = StepLog(args.log_rollouts)
        self.skipped: dict[int, Skip] = {}  # by row number
        self.files: RunFiles | None = None
        self.swanlab: SwanLabLog | None = None

    def open(self, step: int, unusable: Iterable[Skip]) -> None:
        """`step` is 0, or the one being resumed. `unusable` are the rows that were skipped at start-up."""
        args = self.args
        self.skipped = {skip.origin.number: skip for skip in unusable}
        if args.process_index != 0:
            return
        self.files = RunFiles(args.output_dir, step)
        self.files.add_skipped(self.skipped.values())
        write_config(self.files.folder, args.recorded())
        if "swanlab" in (args.report_to or ()):
            secret = hub_token.on_command_line(args.hub_token)
            self.swanlab = SwanLabLog(args.output_dir, args.run_name, args.recorded(), step > 0, secret)

    def add_skips(self, skips: Sequence[Skip]) -> None:
        for skip in skips:
            if self.skipped.setdefault(skip.origin.number, skip) is skip:
                notify(f"Skipped {skip}")
        if self.files:
            self.files.add_skipped(skips)

    def add_step(self, step: int, metrics: dict[str, float], samples: Sequence[dict[str, object]]) -> None:
        if self.files:
            self.files.add(METRICS_FILE, step, [metrics])
            self.files.add_rollouts(step, samples)
        if self.swanlab:
            self.swanlab.log(step, metrics, samples)

    def add_other(self, step: int, metrics: dict[str, float], is_training: bool) -> None:
        """An evaluation, or whatever else is passed to `Trainer.log`."""
        if self.files and is_training and "eval_rows" in metrics:
            self.files.add_evaluation(step, metrics)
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
