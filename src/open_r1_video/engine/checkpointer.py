"""Writing and resuming a run's checkpoints, on all ranks. `checkpoints.py` knows their folders."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from accelerate.utils import wait_for_everyone
from transformers import TrainerControl, TrainerState

from open_r1_video.engine import checkpoints, failures
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import notify
from open_r1_video.runs.files import write_config


class Stateful(Protocol):
    """Something that a checkpoint includes. Every rank calls both methods."""

    def save_state(self, folder: Path) -> None: ...

    def load_state(self, folder: Path) -> None: ...


class Checkpointer:
    def __init__(self, args: RunConfig, rows: int) -> None:
        self.args, self.rows = args, rows
        self.parts: list[Stateful] = []
        self._saved_step: int | None = None

    def include(self, *parts: Stateful) -> None:
        self.parts += parts

    def resume(self, requested: str | bool | None) -> Path | None:
        """Choose the checkpoint, if any, delete what would come after it, and restore our parts from it."""
        args = self.args
        folder = checkpoints.find_resume(args, requested)
        wait_for_everyone()
        if args.should_save:
            later = checkpoints.later_checkpoints(args.output_dir, folder)
            for path in later if folder else checkpoints.earlier_run(args.output_dir):
                checkpoints.remove(path)
        if folder:
            notify(f"Resuming from {folder}.")
            if changes := checkpoints.changes_since(folder, args, self.rows):
                notify(f"Warning: the run does not go on as it began: {'; '.join(changes)}.")
            for part in self.parts:
                part.load_state(folder)
        return folder

    def begin(self, state: TrainerState) -> None:
        """Once Trainer has restored its own state."""
        self._saved_step = state.global_step
        if self.args.process_index == 0:
            checkpoints.link_best(self.args.output_dir, state.best_model_checkpoint)

    def save(self, state: TrainerState, write_trainers_files: Callable[[], None]) -> Path | None:
        """Returns the new checkpoint, or None if this step already has one."""
        args, folder = self.args, self.folder(state)
        if self._saved_step == state.global_step:  # writing it again would first delete it
            if state.best_global_step == self._saved_step:
                state.best_model_checkpoint = str(folder)
            return None
        with failures.explaining_failed_write(folder):
            if args.should_save:
                checkpoints.begin(folder)
            wait_for_everyone()
            # Trainer would delete old checkpoints while other ranks are still writing, and upload the whole folder.
            with args.overriding(save_total_limit=None, push_to_hub=False):
                write_trainers_files()
            for part in self.parts:
                part.save_state(folder)
            wait_for_everyone()
            if args.should_save:
                write_config(folder, args.recorded())
                checkpoints.write_manifest(folder, args, self.rows)
                checkpoints.rotate(args.output_dir, args.save_total_limit, state.best_model_checkpoint)
                checkpoints.link_best(args.output_dir, state.best_model_checkpoint)
        wait_for_everyone()
        self._saved_step = state.global_step
        return folder

    def keep_if_best(self, state: TrainerState, control: TrainerControl, score: float, has_trained: bool) -> None:
        """Trainer remembers the best step, but keeps its checkpoint only if one happens to be saved there."""
        sign = 1 if self.args.greater_is_better else -1
        better = state.best_metric is None or sign * score > sign * state.best_metric
        if not better or not state.global_step or self.args.save_strategy == "no":
            return
        if has_trained:
            control.should_save = True
        elif self.folder(state).is_dir():  # the one just resumed
            state.best_metric, state.best_global_step = score, state.global_step
            state.best_model_checkpoint = str(self.folder(state))

    def folder(self, state: TrainerState) -> Path:
        return checkpoints.folder_for(self.args.output_dir, state.global_step)
