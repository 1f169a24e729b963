"""Every reason to stop a run early: a bad update, too many skipped rows, a health warning, or preemption.

All ranks see the same numbers, so all stop at the same step. The run is saved before the reason is raised.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from accelerate.utils import reduce
from torch import nn
from transformers import TrainerControl, TrainerState

from open_r1_video.checkpoint import checkpoints, lock
from open_r1_video.data.dataset import SKIPPED_FILE, SampleSet
from open_r1_video.engine import preemption, zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.run_log import RunLog
from open_r1_video.errors import UserError
from open_r1_video.runs.health import Alarm, Health, Progress
from open_r1_video.runs.step_log import RowResult, StepSummary


class Watchdog:
    def __init__(self, args: RunConfig, data: SampleSet, log: RunLog) -> None:
        self.args, self.data, self.log = args, data, log
        self.reset()

    def reset(self) -> None:
        self.health = Health(self.args.step_rows * self.args.num_generations, self.args.workload.teacher)
        self.reason_to_stop: BaseException | None = None

    @property
    def preempted(self) -> bool:
        return isinstance(self.reason_to_stop, preemption.Preempted)

    def after_step(self, state: TrainerState, control: TrainerControl, step: StepSummary, updated: bool) -> None:
        """`updated` is false if the gradient was not finite."""
        if self.args.should_save:
            lock.require_still_ours(self.args.output_dir)
        asked = reduce(torch.tensor(int(preemption.requested()), device=self.args.device), "sum")
        if problem := _not_finite(step.rows, updated, state.global_step) or self._too_many_skipped(step):
            self._stop(state, control, UserError, problem)
        else:
            self._warn(state, control, self.health.after_step(step.means))
        if asked and not self.reason_to_stop and state.global_step < state.max_steps:
            self._stop(state, control, preemption.Preempted, "Asked to stop.")

    def after_evaluation(
        self, state: TrainerState, control: TrainerControl, metrics: Mapping[str, float], has_trained: bool
    ) -> None:
        self.health.evaluation_due = False
        alarms, progress = [], Progress(state.global_step, state.max_steps)
        graded = int(metrics.get("rows", 0) - metrics.get("unlabelled_rows", 0))
        sentences = int(metrics.get("rouge_l_rows", 0))
        name, rows = ("accuracy", graded - sentences) if sentences < graded else ("rouge_l", sentences)
        if name in metrics:
            alarms += self.health.after_evaluation(metrics[name], metrics.get(f"teacher_{name}"), rows, progress, name)
        if metrics.get("agreement_rows", 0) > graded:  # otherwise the true answers say more
            alarms += self.health.after_agreement(metrics, progress)
        self._warn(state, control, alarms, has_trained)

    def save_state(self, folder: Path) -> None:
        if self.args.should_save:
            self.health.save(folder)
        self.log.save_state(folder)

    def load_state(self, folder: Path) -> None:
        self.health.load(folder)
        self.log.load_state(folder, self.data)

    def _warn(
        self, state: TrainerState, control: TrainerControl, alarms: list[Alarm], has_trained: bool = True
    ) -> None:
        step = state.global_step
        self.log.warn(step, alarms)
        if alarms and self.args.stop_on_warning and step < state.max_steps:
            why = f"Stopped at step {step} by --stop_on_warning ({', '.join(alarm.kind for alarm in alarms)})."
            if not has_trained:  # nothing new to save
                raise UserError(why)
            self._stop(state, control, UserError, why)

    def _stop(
        self, state: TrainerState, control: TrainerControl, error: Callable[[str], BaseException], why: str
    ) -> None:
        folder = checkpoints.folder_for(self.args.output_dir, state.global_step)
        self.reason_to_stop = error(
            f"{why} The run is saved in {folder}; --resume_from_checkpoint auto goes on from it."
        )
        # A preempted job has no time to evaluate, so the resumed one does it.
        epoch_ends = self.args.eval_strategy == "epoch" and (state.epoch or 0) % 1 == 0
        self.health.evaluation_due = self.preempted and (control.should_evaluate or epoch_ends)
        control.should_save = control.should_training_stop = True
        control.should_evaluate = False

    def _too_many_skipped(self, step: StepSummary) -> str:
        if not step.skips:  # a run that was resumed after its files were mended keeps its count, and goes on
            return ""
        data, count = self.data, len(self.log.skipped)
        none_left = count >= len(data) + len(data.skipped)
        if count <= data.skip_limit(self.args.max_skipped_ratio) and not none_left:
            return ""
        limit = "which leaves none" if none_left else "more than --max_skipped_ratio allows"
        listed = os.path.join(self.args.output_dir, SKIPPED_FILE)
        return (
            f"{count} of {data.rows} rows were skipped, {limit}; {listed} says why. "
            "If you mend their files, add --allow_changed_data true."
        )


def drop_gradient_unless_finite(model: nn.Module, wrapped: nn.Module, args: RunConfig) -> bool:
    """Just before the optimizer's step. Returns whether the update counts."""
    if args.fp16:  # overflows are routine, and the loss scaler skips those steps
        return True
    if zero.stage(args) is not None:  # DeepSpeed has already taken its step, or dropped it
        return not zero.step_was_refused(wrapped)
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if torch.nn.utils.get_total_norm(gradients).isfinite():
        return True
    model.zero_grad(set_to_none=True)
    return False


def _not_finite(rows: Sequence[RowResult], updated: bool, step: int) -> str:
    bad = [row for row in rows if not all(math.isfinite(total) for total, _ in row.token_sums.values())]
    if updated and not bad:
        return ""
    what = f"The loss of {bad[0].origin}" if bad else "The gradient"
    return f"{what} is not finite at step {step}, so that update was dropped."
