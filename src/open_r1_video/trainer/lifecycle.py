"""A run from its start to its end: resuming, logging, evaluating, saving, and stopping early."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from open_r1_video.data.dataset import SKIPPED_FILE, SampleSet, Skip
from open_r1_video.errors import UserError, notify
from open_r1_video.runs.files import METRICS_FILE, WARNINGS_FILE, RunFiles, write_config
from open_r1_video.trainer import checkpoints, failures, hub, preemption, saving, zero
from open_r1_video.trainer.config import RunConfig
from open_r1_video.trainer.health import Alarm, Health
from open_r1_video.trainer.private import CheckpointingTrainer
from open_r1_video.trainer.progress import use_progress_bar
from open_r1_video.trainer.replica import Replica
from open_r1_video.trainer.run_data import eval_data
from open_r1_video.trainer.step_log import RowResult, StepLog
from open_r1_video.trainer.swanlab_log import SwanLabLog


class ManagedTrainer(CheckpointingTrainer):
    args: RunConfig
    model: Any
    replica: Replica
    train_dataset: Any
    eval_dataset: Any
    hub_model_id: Any

    def __init__(self, model: Any, args: RunConfig, callbacks: list[Any] | None, **options: Any) -> None:
        hub.protect(args, args.repeats > 1 or args.rollout_steps > 1)  # again, as `set_push_to_hub` may have run
        # Trainer's own SwanLab callback may wait at a login prompt.
        wanted, args.report_to = args.report_to, [name for name in args.report_to or () if name != "swanlab"]
        super().__init__(model, args, callbacks=[_Hooks(self), *(callbacks or ())], **options)
        args.report_to = wanted
        use_progress_bar(self)
        self.step_log = StepLog(args.log_rollouts)
        self.files: RunFiles | None = None
        self.swanlab: SwanLabLog | None = None
        self._checkpoint: Path | None = None  # the one being written
        self._skipped: dict[int, Skip] = {}
        self._saved_step: int | None = None
        self._stop: BaseException | None = None  # raised once the run is saved
        self._gradient_is_finite = True
        self._starting = False  # no step has been taken since `train` was called

    def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
        raise NotImplementedError

    def held_out_data(self, dataset: Any) -> SampleSet:
        return eval_data(self.args, dataset)

    def after_update(self) -> None:
        """The optimizer has changed the weights."""

    def save_state(self, folder: Path) -> None:
        """Add to a checkpoint. Every rank calls this."""

    def load_state(self, folder: Path) -> None:
        """The inverse of `save_state`."""

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> TrainOutput:
        args = self.args
        requested = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        resumed = checkpoints.find_resume(args, requested)
        self.health = Health(args.step_rows * args.num_generations, args.teacher_kind)
        self.accelerator.wait_for_everyone()
        if args.should_save:
            stale = checkpoints.later_checkpoints(args.output_dir, resumed)
            for path in stale if resumed else checkpoints.earlier_run(args.output_dir):
                checkpoints.remove(path)
        if resumed:
            notify(f"Resuming from {resumed}.")
            if changes := checkpoints.changes_since(resumed, args, len(self.train_dataset)):
                notify(f"Warning: the run does not go on as it began: {'; '.join(changes)}.")
            self.load_state(resumed)
            self.health.load(resumed)
        self._stop, failure = None, None
        try:
            with (
                preemption.listening(),
                failures.explaining_out_of_memory(args),
                failures.explaining_failed_write(Path(args.output_dir), only_if_full=True),
            ):
                output = super().train(str(resumed) if resumed else None, *arguments, **options)
            if self._stop:
                raise self._stop
            return output
        except BaseException as error:
            failure = error
            raise
        finally:
            if self.swanlab:
                self.swanlab.finish(failure)

    def training_step(self, *arguments: Any, **options: Any) -> torch.Tensor:
        with self.step_log.timing("student"):
            return super().training_step(*arguments, **options)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        samples: list[dict[str, Any]] = []
        if "loss" in logs:
            metrics, samples = self.step_log.flush()
            logs.update(metrics, skipped_rows=len(self._skipped))
        super().log(logs, start_time)
        step = self.state.global_step
        if self.files and "loss" in logs:
            self.files.add(METRICS_FILE, step, [logs])
            self.files.add_rollouts(step, samples)
        elif self.files and self.is_in_train and "eval_rows" in logs:
            self.files.add_evaluation(step, logs)
        if self.swanlab and "train_runtime" not in logs:
            self.swanlab.log(
                step, {name: value for name, value in logs.items() if name != "epoch" or "loss" in logs}, samples
            )

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """With greedy replies, as the evaluating command measures it."""
        data = self.eval_dataset if eval_dataset is None else self.held_out_data(eval_dataset)
        if data is None:
            raise UserError("there is no evaluation dataset")
        scheduled, resumed = self.is_in_train and eval_dataset is None, self._starting and self.state.global_step
        if scheduled and resumed and not self.health.evaluation_due:
            return {}
        found = self.evaluation_metrics(data)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.items()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        if scheduled:
            self.health.evaluation_due = False
            self._keep_if_best(found[self.args.best_metric[0]])
        if scheduled and "accuracy" in found:
            self.sound(
                self.health.after_evaluation(found["accuracy"], found.get("teacher_accuracy"), int(found["rows"]))
            )
        return metrics

    def _keep_if_best(self, score: float) -> None:
        """Trainer remembers the best step, but keeps its checkpoint only if one happens to be saved there."""
        state, sign = self.state, 1 if self.args.greater_is_better else -1
        better = state.best_metric is None or sign * score > sign * state.best_metric
        if not better or not state.global_step or self.args.save_strategy == "no":
            return
        if not self._starting:
            self.control.should_save = True
        elif self._checkpoint_folder().is_dir():  # the one just resumed
            state.best_metric, state.best_global_step = score, state.global_step
            state.best_model_checkpoint = str(self._checkpoint_folder())

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = folder == self._checkpoint
        with failures.explaining_failed_write(folder):
            saving.save_model(folder, self.model, self.replica, self.processing_class, self.args, is_checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self.hub_model_id, self.push_in_progress = hub.open_repo(self.args, token, private), None

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        return hub.push_model(self, *arguments, **options)

    def save_checkpoint(self, write: Callable[[], None]) -> None:
        args, folder = self.args, self._checkpoint_folder()
        if self._saved_step == self.state.global_step:  # writing it again would first delete it
            if self.state.best_global_step == self._saved_step:
                self.state.best_model_checkpoint = str(folder)
            return
        self._checkpoint = folder
        with failures.explaining_failed_write(folder):
            if args.should_save:
                checkpoints.begin(folder)
            self.accelerator.wait_for_everyone()
            write()
            self.save_state(folder)
            self.accelerator.wait_for_everyone()
            if args.should_save:
                self.health.save(folder)
                write_config(folder, args.recorded())
                checkpoints.write_manifest(folder, args, len(self.train_dataset))
                checkpoints.rotate(args.output_dir, args.save_total_limit, self.state.best_model_checkpoint)
                checkpoints.link_best(args.output_dir, self.state.best_model_checkpoint)
                if args.push_to_hub and not isinstance(self._stop, preemption.Preempted):  # which has no time for it
                    hub.push_checkpoint(self, folder)
        self.accelerator.wait_for_everyone()
        self._checkpoint, self._saved_step = None, self.state.global_step

    def _checkpoint_folder(self) -> Path:
        return Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")

    def begin_run(self) -> None:
        args = self.args
        self.replica.forget_frozen()
        self._saved_step, self._starting = self.state.global_step, True
        self._skipped = {skip.origin.number: skip for skip in self.train_dataset.skipped}
        if self.is_world_process_zero():
            self.files = RunFiles(args.output_dir, self.state.global_step)
            self.files.add_skipped(self._skipped.values())
            write_config(self.files.folder, args.recorded())
            checkpoints.link_best(args.output_dir, self.state.best_model_checkpoint)
            if "swanlab" in (args.report_to or ()):
                resumed, secret = self.state.global_step > 0, hub.on_command_line(args.hub_token)
                self.swanlab = SwanLabLog(args.output_dir, args.run_name, args.recorded(), resumed, secret)

    def guard_update(self) -> None:
        """Drop an update whose gradient is not finite. DeepSpeed has by now done the same, and fp16's scaler will."""
        if self.args.fp16:
            return
        if self.is_deepspeed_enabled:
            self._gradient_is_finite = not zero.step_was_refused(self.model_wrapped)
            return
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        self._gradient_is_finite = bool(torch.nn.utils.get_total_norm(gradients).isfinite())
        if not self._gradient_is_finite:
            self.model.zero_grad(set_to_none=True)

    def end_step(self) -> None:
        if self._gradient_is_finite:
            self.after_update()
        rows, skips, means = self.step_log.end(self.args.device)
        for skip in skips:
            if self._skipped.setdefault(skip.origin.number, skip) is skip:
                notify(f"Skipped {skip}")
        if self.files:
            self.files.add_skipped(skips)
        self.control.should_log |= self.control.should_evaluate  # which then has a whole line in metrics.jsonl
        asked = self.accelerator.reduce(torch.tensor(int(preemption.requested()), device=self.args.device), "sum")
        if problem := self._not_finite(rows) or self._too_many_skipped():
            self.stop(UserError, problem)
        else:
            self.sound(self.health.after_step(means))
        if asked and not self._stop and self.state.global_step < self.state.max_steps:
            self.stop(preemption.Preempted, "Asked to stop.")

    def sound(self, alarms: list[Alarm]) -> None:
        step = self.state.global_step
        for alarm in alarms:
            notify(f"Warning at step {step}: {alarm.message}")
        if self.files:
            self.files.add(WARNINGS_FILE, step, (alarm._asdict() for alarm in alarms))
        if self.swanlab:
            self.swanlab.warn(step, [alarm.message for alarm in alarms])
        if alarms and self.args.stop_on_warning and step < self.state.max_steps:
            why = f"Stopped at step {step} by --stop_on_warning ({', '.join(alarm.kind for alarm in alarms)})."
            if self._starting:  # nothing new to save
                raise UserError(why)
            self.stop(UserError, why)

    def stop(self, kind: Callable[[str], BaseException], why: str) -> None:
        """Save a checkpoint at this step, then have `train` raise. Every rank must call this."""
        folder = self._checkpoint_folder()
        self._stop = kind(f"{why} The run is saved in {folder}; --resume_from_checkpoint auto goes on from it.")
        epoch_ends = self.args.eval_strategy == "epoch" and self.state.epoch % 1 == 0
        self.health.evaluation_due = kind is preemption.Preempted and (self.control.should_evaluate or epoch_ends)
        self.control.should_save = self.control.should_training_stop = True
        self.control.should_evaluate = False

    def end_epoch(self) -> None:
        if self._stop or self._starting:  # the epoch was cut short, or had already ended
            self.control.should_evaluate = False

    def _not_finite(self, rows: Sequence[RowResult]) -> str:
        bad = [row for row in rows if not all(math.isfinite(total) for total, _ in row.token_sums.values())]
        if self._gradient_is_finite and not bad:
            return ""
        what = f"The loss of {bad[0].origin}" if bad else "The gradient"
        return f"{what} is not finite at step {self.state.global_step}, so that update was dropped."

    def _too_many_skipped(self) -> str:
        data = self.train_dataset
        none_left = len(self._skipped) >= len(data) + len(data.skipped)
        if len(self._skipped) <= data.skip_limit(self.args.max_skipped_ratio) and not none_left:
            return ""
        limit = "which leaves none" if none_left else "more than --max_skipped_ratio allows"
        listed = os.path.join(self.args.output_dir, SKIPPED_FILE)
        return f"{len(self._skipped)} of {data.rows} rows were skipped, {limit}; {listed} says why."


class _Hooks(TrainerCallback):
    def __init__(self, trainer: ManagedTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.begin_run()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.guard_update()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.end_step()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.trainer.end_epoch()
