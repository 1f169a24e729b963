"""The settings that a run takes from the checkpoint that it resumes, and from the model that it starts from."""

import dataclasses
import shlex
from typing import TypeVar

from open_r1_video.checkpoint import checkpoints, resuming, upgrade
from open_r1_video.checkpoint.model_name import resolve_model
from open_r1_video.config_files import read_yaml
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.earlier_run import adapter_settings
from open_r1_video.errors import UserError, notify_once
from open_r1_video.models.saved import model_file
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.settings.prompts import View

Config = TypeVar("Config", bound=RunConfig)

_FRAMES = (*(each.name for each in dataclasses.fields(View)), "frames_fps")
_PROMPT = ("prompt_template", "completion_prefix", "chat_template_kwargs", "max_prompt_length")


def with_inherited_settings(args: Config) -> Config:
    """Whatever the user gave wins. Applying this twice changes nothing more."""
    args = _with_defaults_of_its_time(args)
    names = {name: getattr(args, name, None) for name in ("model_name_or_path", "teacher_model_path")}
    args = args.changed({flag: resolve_model(str(name)) for flag, name in names.items() if name})
    model = str(args.model_name_or_path or "")
    if args.use_peft:
        args = args.changed({name: value for name, value in adapter_settings(model).items() if args.is_default(name)})
    return _with_prompt_and_frames_of(model, args) if args.keeps_starting_prompt else args


def _with_prompt_and_frames_of(model: str, args: Config) -> Config:
    recorded = read_yaml(file) if (file := model_file(model, CONFIG_FILE)) else {}
    if "max_video_tokens" not in recorded:  # not one of our models
        return args
    names = (*_PROMPT, *_FRAMES) if args.is_default("video_defaults") else _PROMPT
    kept = {name: recorded[name] for name in names if name in recorded and args.is_default(name)}
    if said := [f"--{name} {shlex.quote(str(value))}" for name, value in kept.items() if value != getattr(args, name)]:
        notify_once(f"This run keeps the prompt and frames of {model}: {' '.join(said)}")
    return args.changed(kept)


def _with_defaults_of_its_time(args: Config) -> Config:
    """The command that began a run under earlier defaults must resume that same run."""
    checkpoint = resuming.named_checkpoint(args.resume_from_checkpoint) or checkpoints.newest_whole(args.output_dir)
    if not checkpoint or checkpoints.defaults_version(checkpoint) >= checkpoints.DEFAULTS_VERSION:
        return args
    try:
        resumed = args.changed(upgrade.earlier_defaults(args, checkpoint, (*_PROMPT, *_FRAMES)))
    except UserError:  # they do not fit today's flags, so this is another run
        return args
    try:
        requested = args.resume_from_checkpoint or (None if args.overwrite_output_dir else "auto")
        return resumed if resuming.find_resume(resumed, requested) else args
    except UserError:  # it is raised again later, and should name only what the user changed
        return resumed
