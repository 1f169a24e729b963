"""One training run of the study, in a process of its own: `python -m trials.running FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from open_r1_video import cli
from open_r1_video.data.dataset import SampleSet
from open_r1_video.engine import checkpoints
from open_r1_video.engine.trainer import VideoTrainer
from trials import small_model
from trials.curves import levels_off
from trials.jobs import Job, write_whole
from trials.methods import TRAINERS


class Schedule(TrainerCallback):
    """Evaluates ever more rarely, and stops at three times the step where accuracy levelled off."""

    def __init__(self, start: float | None) -> None:
        self.start = start

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        count, rest = divmod(state.global_step, int(args.eval_steps))
        due = not rest and count % 2 ** max(count.bit_length() - 2, 0) == 0  # 1, 2, 3, 4, 6, 8, 12, 16, ...
        curve = [(line["step"], line["eval_accuracy"]) for line in state.log_history if "eval_accuracy" in line]
        level = None if self.start is None else levels_off([(0, self.start), *curve])
        control.should_training_stop |= bool(level and state.global_step >= 3 * level)
        control.should_evaluate = control.should_save = due or control.should_training_stop


def run(folder: Path) -> None:
    job = Job(**json.loads((folder / "job.json").read_text(encoding="utf-8")))
    if job.features:
        small_model.economise(Path(job.features))
    kind = TRAINERS[job.trainer]

    class Trainer(kind):
        def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
            """The teacher's evaluation costs more than the student's, so it has only the first and the last."""
            is_last = job.purpose == "final" and self.control.should_training_stop
            return (kind if is_last or job.purpose == "start" else VideoTrainer).evaluation_metrics(self, data)

    args = kind.config_class(**{**job.settings, "output_dir": str(folder), "resume_from_checkpoint": "auto"})
    schedule = [Schedule(job.start)] if job.purpose in ("search", "final") else []
    trainer = Trainer(args.model_name_or_path, args=args, callbacks=schedule)
    if job.purpose == "start":
        trainer.evaluate()
    else:
        trainer.train()
    if job.purpose == "primer":
        trainer.save_model()
    write_whole(folder / "done.json", trainer.state.log_history)
    for checkpoint in checkpoints.all_checkpoints(str(folder)):
        checkpoints.remove(checkpoint)


if __name__ == "__main__":
    cli.run(lambda: run(Path(sys.argv[1])))
