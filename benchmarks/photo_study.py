"""Learning from real photographs with no answers: SDPO against SFT on the same teacher's replies, at equal time.

The folder has `labels.csv`, with the columns image, label and split (train, validation or test). Labels only score.
Other flags go to the trainers. Runs are kept in --work, so a study that was cut off goes on.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from study_tasks import photos
from trials import command, equal_time
from trials.jobs import Probe
from trials.methods import Method
from trials.plan import Runner, Study

from open_r1_video import cli, outputs

SETTINGS = {
    "prompt_template": "{question}",
    "force_answer": False,
    "max_pixels": 256**2,
    "teacher_max_pixels": 384**2,
    "include_answer": False,
    "score_func": f"{photos.__name__}:score",
    "attn_implementation": "sdpa",
    "use_peft": True,
    "lora_r": 8,
    "lora_alpha": 16,
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 48,
    "dataloader_num_workers": 0,
    "report_to": "none",
}
_PLAIN = {"teacher": "frozen", "divergence": "jsd", "teacher_temperature": 1.0, "lmbda": 1.0}
_SHARP = {**_PLAIN, "teacher_temperature": 0.3}
_SHARP_KL = {**_SHARP, "divergence": "forward_kl"}
BASELINE = "replies"
METHODS = {
    "plain": Method("Plain SDPO", "sdpo", _PLAIN),
    "sharp": Method("Sharp SDPO", "sdpo", _SHARP),
    "sharp_kl": Method("Sharp SDPO, forward KL", "sdpo", _SHARP_KL),
    # So sharp a teacher makes the forward KL the cross-entropy of its greedy reply.
    BASELINE: Method("SFT on the teacher's replies", "sdpo", {**_SHARP_KL, "teacher_temperature": 0.001, "lmbda": 0.0}),
    "mixed": Method("The last two, half each", "sdpo", {**_SHARP_KL, "lmbda": 0.5}),
}


class Task(NamedTuple):
    title: str
    write: Callable[[Path, photos.Pictures, str], dict[str, Path]]
    question: str
    settings: dict[str, Any]


TASKS = {
    "closed": Task(
        "A closed question",
        photos.write_pictures,
        "What is the main object in this picture? Answer with one word.",
        {"max_completion_length": 4},
    ),
    "describe": Task(
        "A description", photos.write_pictures, "Describe the picture in one sentence.", {"max_completion_length": 16}
    ),
    "clips": Task(
        "Listing a clip's pictures",
        photos.write_clips,
        "List the objects in the video, in order.",
        {"max_completion_length": 16, "completion_prefix": "The objects in the video are a"},
    ),
}
_LONGER_TOKENS = 24


def main(argv: Sequence[str] | None = None) -> None:
    defaults = {"seconds": 120.0, "replies": 8, "learning_rate": 1e-3, "max_rates": 4}
    parser = command.make_parser(__doc__, METHODS, work=Path("output/photo_study"), **defaults)
    parser.add_argument("photos", type=Path, help="The folder of photographs.")
    parser.add_argument(
        "--tasks", nargs="+", default=list(TASKS), choices=list(TASKS), help="The first picks the rates."
    )
    args, given = command.parse(parser, argv, fixed=_PLAIN)
    pictures, plan = photos.read_pictures(args.photos), command.plan_of(args)
    shared = {"model_name_or_path": args.model_name_or_path, "feature_cache_dir": str(args.work / "features")}

    results: dict[str, Any] = {}
    rates: dict[str, float] = {}
    for name in args.tasks:
        task, work = TASKS[name], args.work / name
        files = task.write(work / "data", pictures, task.question)
        probes = {"Longer clips": Probe(str(files["longer"]), _LONGER_TOKENS)} if "longer" in files else {}
        hook = [f"{photos.__name__}:encode_frames_once"] if task.write is photos.write_clips else []
        study = Study(METHODS, {**SETTINGS, **task.settings, **shared, **given}, files, probes, hook, rates=rates)
        for seeds in range(1, plan.seeds + 1):  # so that a study that is cut short has every method
            runner = Runner(study, replace(plan, seeds=seeds), work, args.jobs)
            results[task.title] = equal_time.with_margins(runner.results(args.methods), BASELINE, work)
            outputs.write_json(args.work / "results.json", results, overwrite=True)
            outputs.write_text(args.work / "results.md", equal_time.markdown(results), overwrite=True)
        rates = {method: found["learning_rate"] for method, found in results[task.title]["methods"].items()}
    print(equal_time.markdown(results))


if __name__ == "__main__":
    cli.run(main)
