"""Telling an earlier export from any other folder, and replacing its files and no others."""

import hashlib
import json
import os
from pathlib import Path

from open_r1_video import outputs
from open_r1_video.checkpoint import checkpoints, hub, run_card
from open_r1_video.config_files import read_yaml
from open_r1_video.errors import UserError, notify
from open_r1_video.runs.files import CONFIG_FILE, METRICS_FILE

STAGING_PREFIX = ".open-r1-video-export-"
_WEIGHTS = (".safetensors", ".bin")
_SIGNATURE = b"It was exported by open-r1-video, whose `ask` and `evaluate` read its prompt and video settings"


def earlier_files(folder: Path, overwrite: bool) -> set[Path]:
    """The files that an earlier export wrote and nobody has changed. A folder that may not be written is refused."""
    if not folder.exists() or (folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())):
        return set()
    is_run = (folder / METRICS_FILE).exists() or checkpoints.all_checkpoints(folder)
    if is_run or (digests := _digests(folder)) is None:
        raise UserError(f"--output_dir {folder} is neither empty nor an earlier export: choose another folder")
    if not overwrite:
        raise UserError(f"--output_dir {folder} holds an earlier export; --overwrite_output_dir true replaces it")
    listed = {path for path in _model_files(folder) if _name(path, folder) in digests}
    own = {path for path in listed if digests[_name(path, folder)] in (None, _digest(path))}
    if others := sorted(path for path in _model_files(folder) - own if path.suffix in _WEIGHTS):
        raise UserError(f"{others[0]} holds weights that export did not write: choose another folder")
    return own


def replace(folder: Path, staging: Path, earlier: set[Path]) -> list[str]:
    """Move a whole export from `staging` into `folder`, in place of the `earlier` files. Returns its files' names."""
    digests = {_name(path, staging): _digest(path) for path in sorted(staging.rglob("*")) if path.is_file()}
    outputs.write_json(staging / hub.EXPORT_FILE, {"exported_by": "open-r1-video", "sha256": digests})
    outputs.apply_umask(staging)
    # The old weights go first and the new ones come last, so that an interruption leaves nothing that loads.
    for path in sorted(earlier, key=lambda path: path.suffix not in _WEIGHTS):
        path.unlink(missing_ok=True)
    for path in sorted(_model_files(folder)):
        notify(f"{path} may hold your changes, and is kept as {outputs.set_aside(path).name}.")
    files = [hub.EXPORT_FILE, *sorted(digests, key=lambda name: name.endswith(_WEIGHTS))]
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        os.replace(staging / name, folder / name)
    return files


def _digests(folder: Path) -> dict[str, str | None] | None:
    """Of the files that the export in `folder` wrote, or None if it is not one."""
    try:
        if (folder / hub.EXPORT_FILE).exists():
            listing = json.loads((folder / hub.EXPORT_FILE).read_bytes())
            return dict(listing["sha256"]) if listing["exported_by"] == "open-r1-video" else None
        # Earlier exports have no digests. They are known by their card, and by settings that are not a whole run's.
        settings = read_yaml(folder / CONFIG_FILE)
        is_export = {"bf16", "fp16"} <= settings.keys() and "learning_rate" not in settings
        if is_export and _SIGNATURE in (folder / run_card.FILE).read_bytes():
            names = (_name(path, folder) for path in hub.model_files(folder))
            return dict.fromkeys(name for name in names if not name.startswith(("adapter/", "driving")))
    except (OSError, ValueError, KeyError, TypeError, UserError):
        pass
    return None


def _model_files(folder: Path) -> set[Path]:
    """Those that an export overwrites, or that would be loaded with it."""
    return {*hub.model_files(folder), *folder.glob(run_card.FILE), *folder.glob("pytorch_model*.bin")}


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
