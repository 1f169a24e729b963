"""SDPO's three teachers, GRPO, the two together and SFT, on held-out clips and several seeds.

With no flags it makes a task and runs on a CPU. With --train, --validation and --test it takes your rows and model,
and the search for a learning rate starts at 4e-6 in place of 1e-3. Other flags go to the trainers. Runs are kept in
--work, so a study that was cut off goes on. See docs/results.md.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from study_tasks import ball_order as task
from study_tasks import small_model
from trials import command
from trials.jobs import Job, run_all
from trials.methods import Method, settings_for
from trials.plan import Study

from open_r1_video import cli
from open_r1_video.errors import UserError
from open_r1_video.models.loading import load_family

SPLITS = {"train": "learn from", "validation": "choose learning rates on", "test": "report on"}
SHARED = {"lr_scheduler_type": "constant", "warmup_steps": 0, "reward_funcs": ["accuracy"], "report_to": "none"}
_ANSWER_ONLY = dict.fromkeys(("include_reasoning", "include_temporal_text", "include_temporal_video"), False)
METHODS = {
    "frozen": Method("SDPO, frozen teacher", "sdpo", {"teacher": "frozen"}),
    "ema": Method("SDPO, EMA teacher", "sdpo", {"teacher": "ema"}),
    "live": Method("SDPO, live teacher", "sdpo", {"teacher": "live"}),
    "grpo": Method("GRPO", "grpo", {}),
    "both": Method("GRPO + SDPO, frozen teacher", "grpo", {"distillation_weight": 1.0, "teacher": "frozen"}),
    "sft": Method("SFT", "sft", {}),
    "answer": Method("SDPO, frozen, answer only", "sdpo", {"teacher": "frozen", **_ANSWER_ONLY}, rate_of="frozen"),
}

# For the generated task alone.
GENERATED = {
    "prompt_template": "{question}",
    "completion_prefix": task.PREFIX,
    "max_completion_length": 12,
    "force_answer": False,
    "max_frames": task.BALLS,
    "max_pixels": task.SIDE**2,
    "include_temporal_text": False,  # the reasoning lists the same moments in a third of the tokens
    "attn_implementation": "sdpa",
    "use_peft": True,
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 64,
    "per_device_eval_batch_size": 64,
    "dataloader_num_workers": 0,
}
# SFT learns the end of the turn too, which a rollout need not reach.
_GENERATED_SFT = METHODS["sft"]._replace(settings={"max_completion_length": 13}, rows="sft")
_PRIMER = {"learning_rate": 5e-4, "max_steps": 48, "save_strategy": "no"}
_PRIMER_ROWS = 4


def generated_study(model: str, work: Path, settings: Mapping[str, Any]) -> Study:
    """Write the task, and train the model that every run starts from."""
    if load_family(model).config.model_type != "smolvlm":
        raise UserError("the generated task is made for SmolVLM2: give this model --train, --validation and --test")
    data, fitted, features = work / "data", work / "fitted", work / "features.safetensors"
    task.write(data)
    if not features.exists():
        small_model.refit_connector(model, data, fitted)
        small_model.save_features(str(fitted), data, ["primer", *SPLITS], features)
    hook = ["study_tasks.small_model:economise", str(features)]
    primer = {**settings, **_PRIMER, "model_name_or_path": str(fitted), "jsonl_path": str(data / "primer.jsonl")}
    run_all({"primer": Job("primer", "sft", settings_for(_GENERATED_SFT, primer, _PRIMER_ROWS, 1), hook)}, work, 1)
    files = {name: data / f"{name}.jsonl" for name in (*SPLITS, "sft")}
    methods = METHODS | {"sft": _GENERATED_SFT}
    return Study(methods, {**settings, "model_name_or_path": str(work / "primer")}, files, hook=hook)


def main(argv: Sequence[str] | None = None) -> None:
    defaults = {"max_steps": 144, "search_steps": 48, "eval_steps": 8}
    parser = command.make_parser(__doc__, METHODS, work=Path("output/study"), **defaults)
    for split, use in SPLITS.items():
        parser.add_argument(f"--{split}", type=Path, help=f"Rows to {use}.")
    args, given = command.parse(parser, argv)
    files = {split: file.resolve() for split in SPLITS if (file := getattr(args, split))}
    if files and len(files) < len(SPLITS):
        raise UserError("give all of --train, --validation and --test, or none for the generated task")
    if missing := [split for split, file in files.items() if not file.is_file()]:
        raise UserError(f"--{missing[0]} {getattr(args, missing[0])} is not a file")
    args.learning_rate = args.learning_rate or (4e-6 if files else 1e-3)
    if files:
        load_family(args.model_name_or_path)  # refuse a wrong name before a run records it
        study = Study(METHODS, {**SHARED, **given, "model_name_or_path": args.model_name_or_path}, files)
    else:
        study = generated_study(args.model_name_or_path, args.work, {**SHARED, **GENERATED, **given})
    command.run(study, args)


if __name__ == "__main__":
    cli.run(main)
