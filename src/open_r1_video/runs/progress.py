"""The progress bar: time left, and the few numbers worth watching. The rest is in metrics.jsonl."""

import re

from tqdm import tqdm
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainerState

_WATCHED = ("loss", "completion_length", "rollout_accuracy")
_HELD_OUT = re.compile(r"(?!.*(since_start|swapped)_).*(accuracy|rouge_l|agreement|_gain|imitation_loss)")


class ProgressBar(TrainerCallback):
    def __init__(self) -> None:
        self.bar: tqdm | None = None

    def on_train_begin(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if state.is_world_process_zero:
            # `initial` keeps a resumed run's earlier steps out of the estimate of time left.
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True)

    def on_step_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if self.bar is not None:
            self.bar.update()

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: dict[str, float] | None = None, **_: object
    ) -> None:
        if self.bar is None or not logs:
            return
        if "loss" in logs:
            self.bar.set_postfix({name: f"{logs[name]:.4g}" for name in _WATCHED if name in logs})
        elif scores := [f"{name} {value:.4g}" for name, value in logs.items() if _HELD_OUT.fullmatch(name)]:
            self.bar.write(f"Step {state.global_step}: {', '.join(scores)}")

    def on_evaluate(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if self.bar is not None and not self.bar.n:
            self.bar.reset()  # or the first evaluation would pass for the first step

    def on_train_end(self, args: object, state: TrainerState, control: object, **_: object) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


def use_progress_bar(trainer: Trainer) -> None:
    if trainer.pop_callback(ProgressCallback) is not None:
        trainer.add_callback(ProgressBar())
