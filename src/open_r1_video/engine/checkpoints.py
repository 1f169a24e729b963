"""What lies in an output folder: which checkpoints are whole, which to resume, and what may be deleted."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import TypedDict

import yaml

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError
from open_r1_video.runs.files import CONFIG_FILE, nearest_existing

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"  # written last: a checkpoint without it is incomplete
_DRAFT = "checkpoint.json.tmp"
ADAPTER_FOLDER = "adapter"
BEST_LINK = "best_checkpoint"
_MODEL_FILES = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", ADAPTER_FOLDER)
# How a message names those of `_fixed_settings` that are not flags.
_WORDING = {"method": "{}", "distills": "self-distillation {}", "repeats": "--num_iterations {}"}
# These may change without changing what is learnt.
_HARMLESS = re.compile(
    r"(save|log|stop|dataloader|ddp|report|resume|per_device|gradient|disable|run|output|use_cpu|deepspeed).*"
    r"|rollout_batch_size|recompute_layers|frame_cache.*"
)


class Manifest(TypedDict):
    format_version: int
    ranks: int
    zero_stage: int | None
    rows_per_step: int
    samples: int
    settings: dict[str, object]
    files: dict[str, int]  # each one's size


def folder_for(output_dir: str, step: int) -> Path:
    return Path(output_dir, f"checkpoint-{step}")


def all_checkpoints(output_dir: str) -> list[Path]:
    """Oldest first, whole or not."""
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.partition("-")[2]))


def read_manifest(folder: Path) -> Manifest | None:
    """None unless the checkpoint is whole: every file that was written is there, at its size."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format {manifest['format_version']}, from a newer release: upgrade to use it"
            )
        sizes = manifest["files"].items()
        return manifest if all((folder / name).stat().st_size == size for name, size in sizes) else None
    except (OSError, json.JSONDecodeError, KeyError):
        return None


def write_manifest(folder: Path, args: RunConfig, samples: int) -> None:
    draft = folder / _DRAFT
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != draft)
    manifest = {
        "format_version": FORMAT_VERSION,
        **_layout(args),
        "samples": samples,
        "settings": _fixed_settings(args),
        "files": {path.relative_to(folder).as_posix(): path.stat().st_size for path in files},
    }
    draft.write_text(json.dumps(manifest, indent=2), encoding="utf-8")
    for path in (*files, draft):  # on the disk, before an older checkpoint is deleted
        with path.open("rb") as file:
            os.fsync(file.fileno())
    os.replace(draft, folder / MANIFEST)


def rotate(output_dir: str, limit: int | None, best: str | None) -> None:
    """Delete what a killed save left, and all but the newest `limit` and the best."""
    whole = [path for path in all_checkpoints(output_dir) if read_manifest(path)]
    kept = whole[-limit:] if limit and limit > 0 else whole
    for path in all_checkpoints(output_dir):
        if path not in kept and not (best and path.name == Path(best).name):
            remove(path)


def link_best(output_dir: str, best: str | None) -> None:
    link = Path(output_dir, BEST_LINK)
    if link.is_symlink():
        link.unlink()
    if best:
        with contextlib.suppress(OSError):  # some mounted stores have no links; the run also prints the name
            link.symlink_to(os.path.relpath(best, output_dir))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        (path / MANIFEST).unlink(missing_ok=True)  # first, in case this is interrupted
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def earlier_run(output_dir: str) -> list[Path]:
    """The checkpoints and the model that a new run would overwrite."""
    return all_checkpoints(output_dir) + [path for name in _MODEL_FILES for path in Path(output_dir).glob(name)]


def find_resume(args: RunConfig, requested: str | bool | None) -> Path | None:
    """The checkpoint to go on from, or None for a new run. Refuses whatever would overwrite another run."""
    _require_writable(Path(args.output_dir))
    occupied = earlier_run(args.output_dir)
    automatic = requested is True or str(requested).lower() in ("auto", "true")
    folder = None
    if automatic:
        folder = next((path for path in reversed(all_checkpoints(args.output_dir)) if read_manifest(path)), None)
        # A first save that was cut short is no earlier run. Another trainer's checkpoints are.
        occupied = [path for path in occupied if not (path / _DRAFT).exists()]
    elif requested and str(requested).lower() not in ("false", "none"):
        folder = Path(str(requested)).expanduser()
        if folder.resolve().parent == Path(args.output_dir).resolve():
            occupied = [path for path in later_checkpoints(args.output_dir, folder) if read_manifest(path)]
    if folder:
        _require_resumable(folder, args)
    if occupied and not args.overwrite_output_dir and not (automatic and folder):
        raise UserError(
            f"--output_dir {args.output_dir} already holds {occupied[0].name} from an earlier run. Choose another "
            "folder, go on with --resume_from_checkpoint auto, or delete that run with --overwrite_output_dir true"
        )
    return folder


def changes_since(folder: Path, args: RunConfig, samples: int) -> list[str]:
    """What makes the resumed run differ from an unbroken one."""
    was, now = yaml.safe_load((folder / CONFIG_FILE).read_bytes()), args.recorded()
    changed = [name for name in was if name in now and was[name] != now[name] and not _HARMLESS.fullmatch(name)]
    changes = [f"--{name} was {was[name]} and is now {now[name]}" for name in changed]
    if (manifest := read_manifest(folder)) and (rows := manifest["samples"]) != samples:
        changes.append(f"there were {rows} usable rows and are now {samples}, which changes their order")
    return changes


def later_checkpoints(output_dir: str, resumed: Path | None) -> list[Path]:
    """Those that do not lead up to the checkpoint being resumed: all, unless it is one of them."""
    folders = all_checkpoints(output_dir)
    places = [at for at, path in enumerate(folders) if resumed and path.resolve() == resumed.resolve()]
    return folders[places[0] + 1 :] if places else folders


def begin(folder: Path) -> None:
    """Mark a checkpoint as ours and unfinished."""
    remove(folder)
    folder.mkdir(parents=True)
    (folder / _DRAFT).touch()


def _fixed_settings(args: RunConfig) -> dict[str, object]:
    """A resumed run must agree with its checkpoint on these."""
    flags = {name: getattr(args, name, None) for name in ("use_peft", "freeze_vision", "teacher")}
    return flags | {"method": args.method, "distills": bool(args.workload.teacher), "repeats": args.workload.repeats}


def _layout(args: RunConfig) -> dict[str, object]:
    return {"ranks": args.world_size, "zero_stage": zero.stage(args), "rows_per_step": args.step_rows}


def _require_writable(folder: Path) -> None:
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UserError(f"cannot write to --output_dir {folder}: {existing} is not a folder that you can write to")


def _require_resumable(folder: Path, args: RunConfig) -> None:
    manifest = read_manifest(folder)
    if manifest is None:
        problem = "is not a complete checkpoint of this trainer" if folder.is_dir() else "is not a folder"
        raise UserError(f"--resume_from_checkpoint {folder} {problem}")
    now = _layout(args) | _fixed_settings(args)
    differing = {name: was for name, was in manifest["settings"].items() if was != now[name]}
    changed = [_WORDING.get(name, f"--{name} {{}}").format(was) for name, was in differing.items()]
    if manifest["zero_stage"] != now["zero_stage"]:
        changed.append("no DeepSpeed" if manifest["zero_stage"] is None else f"ZeRO-{manifest['zero_stage']}")
    elif manifest["zero_stage"] and manifest["ranks"] != now["ranks"]:
        changed.append(f"{manifest['ranks']} ranks, over which its optimizer is sharded")
    if manifest["rows_per_step"] != now["rows_per_step"]:
        changed.append(f"{manifest['rows_per_step']} rows a step (ranks x batch size x accumulation steps)")
    if not any(name == "optimizer.pt" or name.startswith("global_step") for name in manifest["files"]):
        changed.append("--save_only_model true, so it has no optimizer")
    if changed:
        raise UserError(
            f"{folder} was saved with {' and '.join(changed)}. Resume with the same, or start a new run from its "
            f"weights with --model_name_or_path {folder} and another --output_dir"
        )
