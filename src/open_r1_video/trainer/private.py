"""The one private method of `transformers.Trainer` that we extend. A test notices a change."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer


class CheckpointingTrainer(Trainer):
    """Lets a subclass wrap the writing of a checkpoint, and leaves deleting old ones and uploading to it."""

    def save_checkpoint(self, write: Callable[[], None]) -> None:
        write()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        def write() -> None:
            # Trainer would delete old checkpoints while other ranks are still writing the new one.
            limit, self.args.save_total_limit = self.args.save_total_limit, None
            # It would also upload the whole output folder; see hub.py.
            push, self.args.push_to_hub = self.args.push_to_hub, False
            try:
                Trainer._save_checkpoint(self, model, trial)
            finally:
                self.args.save_total_limit, self.args.push_to_hub = limit, push

        self.save_checkpoint(write)
