"""The SDPO flags of self_eval, the method's first research code, so that its launch scripts run here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields

from open_r1_video.errors import UserError, notify
from open_r1_video.settings.fields import Fallback, setting

# Settings of ours that came from there.
_ADOPTED = ("temporal_fps", "temporal_max_frames", "max_total_extra_frames")
_FROM_TRL = {"model_revision", "dataset_test_split"}
_OTHER_MEANINGS = (
    "Some of these flags are self_eval's. For its objective, give --config sdpo_self_eval. Without that, "
    "--divergence_method full and top_k are the JSD (there KL(teacher, student): --divergence forward_kl), "
    "top_k takes the student's likeliest tokens (--divergence_top_k_of teacher), "
    "the loss is a mean over tokens (--loss_reduction sequence), the vision encoder is frozen (--freeze_vision false), "
    "and a video has 2,048 tokens in all (--max_pixels 131072 --max_video_tokens 8192)."
)


class AtRevision(str):
    """A Hub id with its --model_revision, which the command downloads once the settings are known to be good."""

    revision: str


@dataclass
class SelfEvalFlags:
    """These are not settings: the parser translates them, and a run records only what they stand for."""

    teacher_temporal_max_pixels: int | None = setting(None, "self_eval's name for --teacher_frame_max_pixels.")
    use_fixed_teacher: bool | None = setting(None, "self_eval's: true is --teacher frozen, and false a live teacher.")
    beta: float | None = setting(None, "self_eval's scripts pass it. It has no effect, there or here.")
    model_revision: str | None = setting(None, "A branch, tag or commit of a --model_name_or_path on the Hub.")
    dataset_test_split: str | None = setting(None, "The split of --dataset_name that --eval_strategy evaluates on.")

    @classmethod
    def translate(cls, given: Mapping[str, object], typed: bool) -> dict[str, object]:
        """One source's settings under our names only. `typed` is for the command line, as against a file."""
        names = [each.name for each in fields(cls)]
        theirs = {name: given[name] for name in names if given.get(name) is not None}
        ours = {name: value for name, value in given.items() if name not in names}
        is_k3 = ours.get("divergence_method") == "k3"
        is_their_script = bool(theirs.keys() - _FROM_TRL)
        if is_their_script or (typed and (is_k3 or ours.keys() & _ADOPTED)):
            notify(_OTHER_MEANINGS)

        def take(flag: str, name: str, value: object) -> None:
            if ours.setdefault(name, value) != value:
                raise UserError(f"--{flag} {theirs[flag]} and --{name} {ours[name]} disagree; give one of them")

        if "teacher_temporal_max_pixels" in theirs:
            take("teacher_temporal_max_pixels", "teacher_frame_max_pixels", theirs["teacher_temporal_max_pixels"])
        if theirs.get("use_fixed_teacher"):
            take("use_fixed_teacher", "teacher", "frozen")
        elif "use_fixed_teacher" in theirs:
            take("use_fixed_teacher", "teacher", "ema" if ours.get("teacher") == "ema" else "live")
            if ours.get("teacher_model_path"):
                notify("--teacher_model_path is not used, as --use_fixed_teacher is false.")
            ours["teacher_model_path"] = None
        elif is_their_script and ours.get("teacher_model_path"):
            notify("--teacher_model_path is the teacher here. self_eval ignores it without --use_fixed_teacher true.")
        if (is_their_script or is_k3) and "teacher" not in ours:
            ours["teacher"] = Fallback("live")
        if "beta" in theirs:
            notify("--beta has no effect on SDPO, here or in self_eval.")
        if is_k3:
            ours.setdefault("divergence", "forward_kl")
        if theirs.get("model_revision", "main") != "main":
            model, revision = ours.get("model_name_or_path"), str(theirs["model_revision"])
            if not isinstance(model, str) or os.path.isdir(model):
                raise UserError(f"--model_revision {revision} needs a Hub id as --model_name_or_path, given beside it")
            ours["model_name_or_path"] = pinned = AtRevision(model)
            pinned.revision = revision
        if split := theirs.get("dataset_test_split"):
            if ours.get("dataset_name") and not ours.get("jsonl_path") and ours.get("eval_strategy", "no") != "no":
                source = {name: ours.get(name) for name in ("dataset_name", "dataset_config")}
                take("dataset_test_split", "eval_mixture", {"test": {**source, "dataset_split": split}})
            else:
                notify("--dataset_test_split is not used: it needs --dataset_name and --eval_strategy beside it.")
        return ours
