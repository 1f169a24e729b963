"""The settings that an earlier run recorded: taking them over, and telling how two evaluations differ."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path

from open_r1_video.config_files import read_yaml
from open_r1_video.errors import UserError, one_line
from open_r1_video.models.saved import model_file
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.scores.records import Json
from open_r1_video.settings.context import TeacherContextConfig, TeacherView
from open_r1_video.settings.decoding import Decoding
from open_r1_video.settings.prompts import TextSettings, View
from open_r1_video.settings.rewards import was_plain_grpo
from open_r1_video.settings.secrets import without_secrets

SUMMARY_FILE = "summary.json"


def _names(*groups: type) -> tuple[str, ...]:
    return tuple(each.name for group in groups for each in fields(group))


PROMPT_SETTINGS = _names(View, TextSettings)
CONTEXT_SETTINGS = (*_names(TeacherContextConfig), "teacher_context_field")
# Training has flags of the same names, such as --temperature, which are about its rollouts.
ANSWER_SETTINGS = (*_names(Decoding), "mode", "force_answer", "num_repeats", "benchmark_prompt")
BACKEND_SETTINGS = ("bf16", "fp16", "attn_implementation", "api_base", "api_omit", "api_extra_body")


def training_settings(folder: str, *, from_hub: bool = False) -> dict[str, object]:
    """What an evaluation takes from the training run that saved to `folder`; nothing if none of ours did.

    With `from_hub`, it may be a Hub id. A served model's name is not one, and should not be sent there.
    """
    file = model_file(folder, CONFIG_FILE) if from_hub or Path(folder).is_dir() else None
    return _only(read_yaml(file) if file else {}, (*PROMPT_SETTINGS, *CONTEXT_SETTINGS, "video_timeout"))


def own_sections(folder: str) -> dict[str, object]:
    """A run's `context_sections`. They name code to run, which a repository on the Hub may not choose."""
    file = Path(folder, CONFIG_FILE)
    return _only(read_yaml(file), ["context_sections"]) if folder and file.is_file() else {}


def own_teacher(folder: str) -> Json:
    """The settings that give `evaluate RUN` its teacher. `teacher` is None for a run that had none."""
    settings = read_yaml(Path(folder, CONFIG_FILE))
    if "include_answer" not in settings or was_plain_grpo(settings):
        return {"teacher": None}
    has_view = TeacherView(**_only(settings, _names(TeacherView))).view_flags()  # type: ignore[arg-type]
    return {"teacher": "frozen", **_only(settings, ["teacher_model_path", "" if has_view else "context_sections"])}


def read_summary(place: str) -> Json:
    """Of the evaluation that wrote this folder or its predictions.jsonl; empty if there is none."""
    path = Path(place)
    file = (path.parent if path.name == "predictions.jsonl" else path) / SUMMARY_FILE
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {file}: {one_line(error)}") from None


def evaluation_settings(summary: Json) -> dict[str, object]:
    """Every setting behind that evaluation's replies; nothing if they are unknown."""
    settings = summary.get("settings")
    if not isinstance(settings, dict) or settings.get("predictions"):
        return {}
    # The first release was always greedy, and recorded no such settings.
    return {**vars(Decoding()), "num_repeats": 1, **settings}


def settings_from(folder: str) -> dict[str, object]:
    """For --settings_from: a training run's prompt settings, or else those and more of an evaluation."""
    names = (*PROMPT_SETTINGS, *CONTEXT_SETTINGS, *ANSWER_SETTINGS)
    if settings := training_settings(folder, from_hub=True) or _only(evaluation_settings(read_summary(folder)), names):
        return settings
    raise UserError(
        f"--settings_from {folder} has neither a training run's {CONFIG_FILE} "
        f"nor the {SUMMARY_FILE} of a model's evaluation"
    )


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, list[object]]:
    """The two values of each setting that can change a score, other than the model."""
    names = [*PROMPT_SETTINGS, *ANSWER_SETTINGS, *BACKEND_SETTINGS, "max_eval_samples", "frames_fps", "answer_format"]
    names += ["score_func", "judge_api_base", "judge_model", "judge_rows"]
    if not any(each.get("temperature") or each.get("max_eval_samples") for each in (before, after)):
        names.remove("seed")
    before, after = without_secrets(before), without_secrets(after)
    return {
        name: [before[name], after[name]]
        for name in names
        if name in before and name in after and before[name] != after[name]
    }


def _only(settings: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    return {name: settings[name] for name in names if name in settings}
