"""Which episodes a driving run holds out. They go whole, as neighbouring frames are nearly the same."""

from collections.abc import Collection, Sequence

from open_r1_video.checkpoint import checkpoints, upgrade
from open_r1_video.config_files import read_yaml
from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.groups import choose_groups, digest_of
from open_r1_video.data.held_out import AUTO_FEWEST, AUTO_RATIO
from open_r1_video.driving.config import DrivingConfig
from open_r1_video.driving.data import scenes_in
from open_r1_video.driving.scenes import SceneSource
from open_r1_video.driving.simlingo import Frame
from open_r1_video.engine.arguments import data_seed
from open_r1_video.errors import UserError
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.runs.trained_on import TrainedOn


def hold_out(data: SampleSet, args: DrivingConfig, seed: int, has_other_rows: bool) -> SampleSet | None:
    """Move the held-out episodes out of `data`. With `has_other_rows` to evaluate on, they are only set aside."""
    ratio, checkpoint = args.given_eval_ratio, args.resumed
    if checkpoint and checkpoints.defaults_version(checkpoint) == 1:
        episodes = (scene.episode for scene in scenes_in(data))
        return _move_out(data, upgrade.version_1_held_out_episodes(episodes, ratio, seed)) if ratio else None
    if ratio == 0:
        return None
    if checkpoint:  # another seed must not bring held-out episodes into training
        seed = data_seed(read_yaml(checkpoint / CONFIG_FILE))

    routes = {each.route for each in scenes_in(data) if isinstance(each, Frame)}
    validation = _move_out(data, {str(route.folder) for route in routes if route.is_for_validation})
    is_wanted = not has_other_rows and args.given["eval_strategy"] != "no"
    if validation:
        if not data.samples:
            raise UserError("every route is one of SimLingo's validation_* routes; --eval_ratio 0 trains on them")
        use = "are the evaluation rows" if is_wanted and not ratio else "are not used"
        data.warnings.append(f"{len(validation)} frames of validation_* routes are not trained on, and {use}.")
    if not ratio and (validation or not is_wanted or args.eval_ratio != "auto"):
        return validation if is_wanted else None
    return _move_out(data, _choose(scenes_in(data), ratio, seed, TrainedOn.read(str(args.model_name_or_path))))


def _choose(scenes: Sequence[SceneSource], ratio: float | None, seed: int, trained_on: TrainedOn) -> set[str]:
    """An episode is drawn by the content of its ends, so a copy goes with it, and a new one moves no other."""
    first = {scene.episode: scene for scene in reversed(scenes)}
    last = {scene.episode: scene for scene in scenes}
    names = {
        name: digest_of(first[name].footage_keys()[0].digest, last[name].footage_keys()[0].digest) for name in last
    }
    known = {
        names[episode] for episode, flag in zip(first, trained_on.includes([*first.values()]), strict=True) if flag
    }
    every = set(names.values())
    if not ratio and len(every) < AUTO_FEWEST:
        return set()
    chosen = choose_groups(every - known, ratio or AUTO_RATIO, seed, maximum=len(every) - 1)
    if ratio and not chosen:
        why = "the starting model has trained on all" if known == every else "there is only one; give rows an `episode`"
        raise UserError(f"--eval_ratio holds out whole episodes, and {why}")
    return {episode for episode, name in names.items() if name in chosen}


def _move_out(data: SampleSet, episodes: Collection[str]) -> SampleSet | None:
    if not (chosen := set(episodes)):
        return None
    pairs = list(zip(data.samples, (scene.episode in chosen for scene in scenes_in(data)), strict=True))
    held = [scene for scene, is_held in pairs if is_held]
    data.samples, data.rows = [scene for scene, is_held in pairs if not is_held], data.rows - len(held)
    return SampleSet(len(held), held)
