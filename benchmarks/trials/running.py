"""One run of a study, in a process of its own: `python -m trials.running FOLDER`."""

import json
import pkgutil
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from open_r1_video import cli, outputs
from open_r1_video.checkpoint import checkpoints
from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.formats.files import read_lines
from open_r1_video.engine.trainer import VideoTrainer
from open_r1_video.engine.weights import STUDENT
from open_r1_video.errors import UserError
from open_r1_video.models.example_builder import Example, ExampleBuilder
from open_r1_video.models.hidden import encode_frozen
from open_r1_video.scores.measures import controlled_means
from trials.curves import levels_off
from trials.equal_time import TimeLimit
from trials.jobs import Job, Outcome, Probe
from trials.methods import TRAINERS


class Schedule(TrainerCallback):
    """Evaluates ever more rarely. Given `start`, it stops at three times the step where accuracy levelled off."""

    def __init__(self, start: float | None) -> None:
        self.start = start

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        count, rest = divmod(state.global_step, int(args.eval_steps))
        due = not rest and count % 2 ** max(count.bit_length() - 2, 0) == 0  # 1, 2, 3, 4, 6, 8, 12, 16, ...
        curve = [(line["step"], line["eval_accuracy"]) for line in state.log_history if "eval_accuracy" in line]
        level = None if self.start is None else levels_off([(0, self.start), *curve])
        control.should_training_stop |= bool(level and state.global_step >= 3 * level)
        control.should_evaluate = control.should_save = due or control.should_training_stop


def make_trainer(job: Job, folder: Path) -> VideoTrainer:
    kind = TRAINERS[job.trainer]

    class Trainer(kind):
        def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
            """The teacher's evaluation costs more than the student's, so it has only the first and the last."""
            is_last = job.purpose == "final" and self.control.should_training_stop and not job.seconds
            return (kind if is_last or job.purpose == "start" else VideoTrainer).evaluation_metrics(self, data)

    # A run against the clock cannot go on from a checkpoint, so one that was cut off starts again.
    timed = {"lr_scheduler_type": "constant", "save_strategy": "no"} if job.seconds else {}
    args = kind.config_class(**{**job.settings, **timed, "output_dir": str(folder), "resume_from_checkpoint": "auto"})
    may_stop_early = args.lr_scheduler_type == "constant"  # a rate that decays must reach its end
    ending = TimeLimit(job.seconds) if job.seconds else Schedule(job.start if may_stop_early else None)
    schedule = [ending] if job.purpose in ("search", "final") else []
    return Trainer(args.model_name_or_path, args=args, callbacks=schedule)


def teachers_replies(trainer: VideoTrainer) -> dict[str, str]:
    """Greedy ones, to the evaluation rows. Before any step, the teacher has the student's weights."""
    data = trainer.eval_dataset
    records = trainer.evaluator.replies(STUDENT, trainer.builder, data, data.samples)
    return {record.key: record.response.strip() for record in records}


def fill_feature_cache(trainer: VideoTrainer) -> None:
    model = trainer.weights.use(STUDENT).model
    for example in map(trainer.builder, [*trainer.train_dataset.samples, *trainer.eval_dataset.samples]):
        if isinstance(example, Example):
            encode_frozen(model, trainer.family, example.pixels, example.pixels)


def scores_on(probe: Probe, trainer: VideoTrainer) -> dict[str, float]:
    builder = ExampleBuilder(trainer.family, replace(trainer.builder.config, max_completion_length=probe.reply_tokens))
    trainer.weights.invalidate()
    data = trainer.held_out_data(read_lines(Path(probe.file)))
    return controlled_means(
        trainer.evaluator.controlled(builder, data, [row.without_context() for row in data.samples])
    )


def run(folder: Path) -> None:
    job = Job(**json.loads((folder / "job.json").read_text(encoding="utf-8")))
    if job.hook:
        pkgutil.resolve_name(job.hook[0])(*job.hook[1:])
    trainer, outcome = make_trainer(job, folder), Outcome()
    if job.purpose == "label":
        outcome.replies = teachers_replies(trainer)
    elif job.purpose == "encode":
        fill_feature_cache(trainer)
    elif job.purpose == "primer":
        trainer.train()
        trainer.save_model()
    else:
        if job.purpose == "start":
            trainer.evaluate()
        else:
            trainer.train()
        outcome.log = trainer.state.log_history
        if outcome.last("eval_accuracy") is None:
            raise UserError(f"{trainer.args.eval_jsonl_path} needs graded rows about videos that are not trained on")
        for title, probe in job.probes.items():
            scores = scores_on(Probe(*probe), trainer)
            outcome.probes[title], outcome.swapped_probes[title] = scores["accuracy"], scores["swapped_accuracy"]
    outputs.write_json(folder / "done.json", asdict(outcome), overwrite=True)
    for checkpoint in checkpoints.all_checkpoints(str(folder)):
        checkpoints.remove(checkpoint)


if __name__ == "__main__":
    cli.run(lambda: run(Path(sys.argv[1])))
