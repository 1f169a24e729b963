"""A run's name means its newest weights: its final model, or a checkpoint that it saved after being resumed."""

import json
import os
from pathlib import Path

from open_r1_video.checkpoint import checkpoints, upgrade
from open_r1_video.checkpoint.weights_record import WeightsRecord
from open_r1_video.errors import notify_once
from open_r1_video.models import saved


def resolve_model(name: str) -> str:
    """The folder with the newest weights if `name` is one of our runs, and any other name unchanged."""
    run = Path(os.path.expanduser(name))
    if not name or not (usable := checkpoints_with_weights(run)):
        return name
    if not saved.has_weights(run):
        reason = "has no final model"
    elif _final_model_is_newest(run, usable):
        return name
    else:
        reason = "went on after its final model was saved"
    notify_once(f"{name} {reason}, so its newest checkpoint is used: {usable[-1].name}.")
    return str(usable[-1])


def checkpoints_with_weights(run: Path) -> list[Path]:
    """Oldest first. Unlike a resume, this accepts one whose optimizer was deleted to save space."""
    return [folder for folder in checkpoints.all_checkpoints(run) if _has_its_weights(folder)]


def _has_its_weights(folder: Path) -> bool:
    if checkpoints.read_manifest(folder):
        return True
    try:
        sizes = json.loads((folder / checkpoints.MANIFEST).read_bytes())["files"]
        needed = [name for name in sizes if name.endswith((".json", ".safetensors")) and "teacher-" not in name]
        return all((folder / name).stat().st_size == sizes[name] for name in needed)
    except (OSError, ValueError, KeyError):
        return False


def _final_model_is_newest(run: Path, usable: list[Path]) -> bool:
    final, newest = WeightsRecord.read(run), WeightsRecord.read(usable[-1])
    if final is None:
        return upgrade.final_model_is_newest(run, usable)
    if final.run_step is None or checkpoints.step_of(usable[-1]) > final.run_step:
        return False
    # An earlier step can be the newer one, in a run that was taken back to an earlier checkpoint.
    return newest is None or newest.save_number < final.save_number
