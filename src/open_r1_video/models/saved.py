"""The files of a saved model, in a folder or on the Hub, and the base model that a LoRA adapter needs."""

import functools
import json
import os
import re
from pathlib import Path

from open_r1_video.errors import UserError, one_line

ADAPTER_CONFIG = "adapter_config.json"


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form `owner/model`, and no file or folder has that name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not os.path.exists(name)


def model_file(name: str, file: str) -> Path | None:
    """A file of the model's folder or repository, if it has one of that name."""
    if is_hub_id(name):
        return hub_file(name, file)
    return Path(name, file) if name and Path(name, file).is_file() else None


@functools.cache  # on a node without a network, each look-up waits through the client's retries
def hub_file(name: str, file: str) -> Path | None:
    from transformers.utils import cached_file

    try:
        found = cached_file(name, file)
    except OSError:  # a missing repository is reported when the model's config is read
        return None
    return Path(found) if found else None


def download_revision(name: str, revision: str) -> str:
    """The folder of that revision in the Hub's cache, from which the weights and the processor alike then load."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, revision=revision)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot fetch {name} at --model_revision {revision}: {one_line(error)}") from error


def has_weights(folder: Path) -> bool:
    """A whole model's, not an adapter's."""
    return any(not file.name.startswith(("adapter_", "teacher-")) for file in folder.glob("*.safetensors")) or any(
        folder.glob("pytorch_model*.bin")
    )


def adapter_config(name: str) -> dict[str, object] | None:
    """PEFT's settings, or None if `name` is not an adapter."""
    if not (file := model_file(name, ADAPTER_CONFIG)):
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} does not name its base model: {one_line(error)}") from None


def adapter_base(name: str) -> str | None:
    """The model that the LoRA adapter `name` was trained on, as it recorded it; None if `name` is not an adapter."""
    if (config := adapter_config(name)) is None:
        return None
    return str(config.get("base_model_name_or_path") or "an unnamed model")


def find_base(name: str, moved_to: str | None = None) -> str | None:
    """Where an adapter's base is now: at `moved_to`, where it was, or beside the adapter. None for any other model."""
    if (recorded := adapter_base(name)) is None:
        if moved_to:
            raise UserError(f"--base_model is for a LoRA adapter, and {name} is not one")
        return None
    beside = Path(name).resolve().parent / recorded
    base = os.path.expanduser(
        moved_to or (str(beside) if beside.is_dir() and not os.path.isdir(recorded) else recorded)
    )
    if not (moved_to or os.path.isdir(base) or is_hub_id(base)):
        raise UserError(
            f"{name} is a LoRA adapter for {recorded}, which is not here: --base_model says where it is now"
        )
    if os.path.isdir(base) and adapter_base(base):
        raise UserError(f"the base of {name}, {base}, is an adapter too; give the whole model as --base_model")
    return base


def public_name(name: str) -> str:
    """A model's name for other people: its Hub id, or else only the last part of its path."""
    if cached := re.search(r"models--([^/]+?)--([^/]+)/snapshots/", name):
        return "/".join(cached.groups())
    return name if is_hub_id(name) else Path(os.path.abspath(name)).name


def public_base(start: str | None) -> str | None:
    """The public name of the model that a run began with, or of its base if that is an adapter."""
    if start and not is_hub_id(start):
        start = adapter_base(start) or start
    return public_name(start) if start else None
