"""A command's settings, from its flags, its `--config`, and the checkpoint that it resumes, in that order of rank."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from open_r1_video import cli
from open_r1_video.checkpoint import checkpoints, resuming
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError, notify
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.settings.fields import Fallback
from open_r1_video.settings.rewards import was_plain_grpo

Values = dict[str, Any]  # by field of a `RunConfig`

# A setting, and another that overrides it. So giving the first also drops the second from any source of lower rank.
_OVERRIDDEN_BY = {
    "warmup_ratio": "warmup_steps",
    "rows_per_step": "gradient_accumulation_steps",
    "bf16": "torch_dtype",
    "fp16": "torch_dtype",
    "dataset_split": "dataset_train_split",
}
_NAMES_ROWS = ("jsonl_path", "dataset_name", "mixture", "data_dir", "video_dir")
_NAMES_HELD_OUT = ("eval_jsonl_path", "eval_mixture", "eval_data_dir", "eval_ratio")


def given_settings(kind: type[RunConfig], argv: Sequence[str] | None, description: str | None) -> Values:
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", nargs="?", const="")
    found, rest = finder.parse_known_args(argv)
    if found.config == "":
        raise UserError("argument --config: expected one argument")
    flags = cli.parse_settings(kind, rest, description)
    file = _read(kind, found.config) if found.config else {}
    values = _over(flags, file)

    requested = values.get("resume_from_checkpoint")
    checkpoint = resuming.named_checkpoint(requested)
    goes_on_in_place = "output_dir" not in flags and (checkpoint or resuming.is_automatic(requested))
    if goes_on_in_place and _is_recorded(file) and (run := _run_of(Path(found.config).parent)):
        values["output_dir"] = str(run)  # it may have moved since
    if not (values.get("model_name_or_path") and any(map(values.get, _NAMES_ROWS))):
        if resuming.is_automatic(requested):
            checkpoint = checkpoints.newest_whole(values.get("output_dir", kind.output_dir))
        values = _over(values, _settings_of(kind, checkpoint)) if checkpoint else values
    return values


def _settings_of(kind: type[RunConfig], checkpoint: Path) -> Values:
    manifest = checkpoints.read_manifest(checkpoint)
    if manifest and (method := manifest["settings"]["method"]) != kind.method:
        raise UserError(f"{checkpoint} belongs to a run of {method}, which this command, {kind.method}, cannot resume")
    notify(f"Settings that are not given come from {checkpoint / CONFIG_FILE}.")
    own: Values = {"output_dir": str(checkpoint.resolve().parent)}
    if manifest and manifest["ranks"] != int(os.environ.get("WORLD_SIZE", 1)):
        own["rows_per_step"] = manifest["rows_per_step"]
    return _over(own, _read(kind, str(checkpoint / CONFIG_FILE)))


def _read(kind: type[RunConfig], config: str) -> Values:
    values = cli.parse_settings(kind, [f"--config={config}"], None)
    if not _is_recorded(values):
        return values
    # Earlier releases accepted unused settings, and recorded them.
    values = {name: value for name, value in values.items() if name not in kind.unused_settings}
    derived = _derived(kind, values)
    return {name: value for name, value in values.items() if name not in derived or derived[name] != value}


def _is_recorded(values: Values) -> bool:
    """Whether a run wrote this file. It then has every setting, also those that nobody writes by hand."""
    return {"dry_run_rows", "log_on_each_node", "logging_nan_inf_filter"} <= values.keys()


def _derived(kind: type[RunConfig], values: Values) -> Values:
    """What a run would have derived from its other settings. Such a value is derived again, from today's flags."""
    ratio = values.get("eval_ratio")
    evaluates = any(values.get(name) for name in ("eval_jsonl_path", "eval_mixture", "eval_data_dir"))
    evaluates = evaluates or ratio in (None, "auto") or bool(float(str(ratio)))
    derived = {"warmup_steps": values.get("warmup_ratio"), "eval_strategy": "steps" if evaluates else "no"}
    derived["eval_on_start"] = evaluates and values.get("eval_strategy") != "no"
    derived["learning_rate"] = kind.lora_learning_rate if values.get("use_peft") else kind.learning_rate
    derived["eval_steps"] = values.get("save_steps") if values.get("load_best_model_at_end") else 0.1
    if values.get("rows_per_step"):  # a run drops this where the user's accumulation overrode it
        derived["gradient_accumulation_steps"] = values.get("gradient_accumulation_steps")
    if values.get("teacher_model_path"):
        derived["teacher"] = "frozen"
    elif was_plain_grpo(values):  # it had no teacher
        derived["teacher"] = values.get("teacher")
    return derived


def _over(higher: Values, lower: Values) -> Values:
    fallbacks = {name: value for name, value in higher.items() if isinstance(value, Fallback)}
    higher = {name: value for name, value in higher.items() if name not in fallbacks}
    dropped = {_OVERRIDDEN_BY[name] for name in higher.keys() & _OVERRIDDEN_BY.keys() if higher[name] is not None}
    if higher.get("bf16"):
        dropped.add("fp16")
    if higher.get("video_dir"):  # footage takes the place of a recipe's rows, and the reverse
        dropped |= {"jsonl_path", "dataset_name", "mixture"}
    elif any(map(higher.get, _NAMES_ROWS)):
        dropped |= {"video_dir", "prompts_path", "clip_seconds"}
    if higher.get("eval_jsonl_path") or higher.get("eval_mixture") or higher.get("eval_data_dir"):
        dropped.add("eval_ratio")
    if any(map(higher.get, _NAMES_HELD_OUT)) and _is_recorded(lower) and not any(map(lower.get, _NAMES_HELD_OUT)):
        dropped |= {"eval_strategy", "eval_on_start"}  # that run had no rows to evaluate on
    if higher.get("teacher", "frozen") != "frozen":
        dropped.add("teacher_model_path")
    return fallbacks | {name: value for name, value in lower.items() if name not in dropped} | higher


def _run_of(folder: Path) -> Path | None:
    """The run that `folder` is, or that it is a checkpoint of."""
    if checkpoints.read_manifest(folder):
        return folder.resolve().parent
    return folder if checkpoints.all_checkpoints(folder) else None
