"""Which of a run's rows are held out: as `--eval_ratio` says, or as they were before the run was resumed."""

from collections.abc import Callable
from pathlib import Path

from open_r1_video.checkpoint import checkpoints, upgrade
from open_r1_video.checkpoint.data_record import read_record
from open_r1_video.config_files import read_yaml
from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.fingerprints import Fingerprints
from open_r1_video.data.groups import group_names
from open_r1_video.data.held_out import choose_held_out, move_out, with_same_clips
from open_r1_video.data.samples import Sample
from open_r1_video.engine.arguments import RunConfig, data_seed
from open_r1_video.errors import UserError
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.runs.trained_on import TrainedOn
from open_r1_video.settings.mixture import read_mixture


def hold_out(
    args: RunConfig, data: SampleSet, checkpoint: Path | None, teacher_differs: Callable[[Sample], bool] | None
) -> SampleSet | None:
    """Move the held-out rows out of `data`, for a run without evaluation rows of its own. None if there are none."""
    ratio, has_answers = args.given_eval_ratio, any(sample.answer for sample in data.samples)
    is_auto = args.eval_ratio == "auto" or bool(footage_folder(args) or (teacher_differs and not has_answers))
    if ratio == 0 or (ratio is None and (not is_auto or args.given["eval_strategy"] == "no")):
        return None
    if not (teacher_differs or args.score_func or has_answers):
        if ratio:
            raise UserError("--eval_ratio needs rows with answers, a --score_func, or a teacher to agree with")
        return None

    def is_measurable(sample: Sample) -> bool:  # a ratio that the user gave is refused later, with the reason
        return bool(ratio or args.score_func or (teacher_differs and teacher_differs(sample)))

    trained = TrainedOn.read(args.model_name_or_path).includes(data.samples) if args.model_name_or_path else []
    settings = read_yaml(checkpoint / CONFIG_FILE) if checkpoint else {}
    is_as_before = checkpoint and settings.get("eval_ratio") == args.eval_ratio
    seed = data_seed(settings if is_as_before else vars(args))
    if checkpoint and is_as_before and ratio and checkpoints.defaults_version(checkpoint) == 1:
        taken = upgrade.version_1_held_out(data, ratio, seed)
    else:
        taken = choose_held_out(data, ratio, seed, is_measurable, trained)
    if checkpoint and is_as_before:
        taken = _as_before(args, data, checkpoint, taken)
    if taken or (ratio and not any(trained)):
        return move_out(data, taken)
    if not any(trained):
        data.warnings.append("Nothing is held out, as too few videos can be scored. The loss alone shows no progress.")
    elif ratio:
        raise UserError(
            f"{args.model_name_or_path} has trained on every video that --eval_ratio could hold out. Give "
            "--eval_jsonl_path with other videos, or --eval_ratio 0"
        )
    else:
        data.warnings.append(f"Nothing is held out, as {args.model_name_or_path} has trained on these videos.")
    return None


def footage_folder(args: RunConfig) -> str | None:
    """The first folder of unlabelled videos that the run trains on."""
    sources = read_mixture(args.mixture, "--mixture").values() if args.mixture else ()
    return next(filter(None, [args.video_dir, *(source.get("video_dir") for source in sources)]), None)


def _as_before(args: RunConfig, data: SampleSet, checkpoint: Path, chosen: list[Sample]) -> list[Sample]:
    """A resumed run holds out the clips that it did before, whatever has been added to its data."""
    if (record := read_record(checkpoint)) is None:
        return chosen
    reserved, clips = set(record["reserved"]), Fingerprints(args.prompt_template, args.teacher_context_field).clips
    if {clip for sample in chosen for clip in clips(sample)} == reserved:
        return chosen
    if not reserved:  # it has trained on everything
        return []
    grouping = upgrade.groups_by_path if checkpoints.defaults_version(checkpoint) == 1 else group_names
    names = grouping(data.samples)
    return with_same_clips(data, lambda sample: not reserved.isdisjoint(clips(sample)), names) or chosen
