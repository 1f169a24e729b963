"""What a model's name stands for (weights, base, settings, step and scores), and the loader of those weights."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from open_r1_video.checkpoint import checkpoints, starting_model, upgrade, weights_record
from open_r1_video.checkpoint.model_name import checkpoints_with_weights, resolve_model
from open_r1_video.checkpoint.weights_record import WeightsRecord
from open_r1_video.config_files import read_yaml
from open_r1_video.errors import UserError, notify
from open_r1_video.models import loading, saved
from open_r1_video.models.family import Family
from open_r1_video.models.merging import merge_adapter
from open_r1_video.runs.files import CONFIG_FILE, METRICS_FILE


@dataclass(frozen=True)
class Trained:
    """A model, a run, a checkpoint, an adapter or an export, in a folder or on the Hub."""

    name: str  # the folder or Hub id that holds the weights
    recorded: dict[str, Any]  # the run's config.yaml; empty if no run of ours saved this model
    base_model: str | None = None  # where the run's starting model has moved

    @classmethod
    def find(cls, given: str | os.PathLike[str], base_model: str | None = None) -> "Trained":
        """For a name that a user gives. A run stands for its newest weights."""
        return cls.at(resolve_model(os.path.expanduser(given)), base_model)

    @classmethod
    def at(cls, name: str, base_model: str | None = None) -> "Trained":
        """The weights in this very folder or repository. They are not loaded yet."""
        folder = Path(name)
        if not name:
            raise UserError("the model's name is empty")
        if (folder / "driving.json").is_file():
            raise UserError(f"{name} is a driving model, whose folder is used as it is: see `open-r1-video drive`")
        if checkpoints.is_unfinished_save(folder):
            raise UserError(f"{name} is a checkpoint that was not written to its end")
        is_adapter = (folder / saved.ADAPTER_CONFIG).is_file()
        if is_adapter and saved.has_weights(folder):
            raise UserError(
                f"{name} holds both a whole model and an adapter, which may be merged into it already. "
                "Move adapter_config.json and adapter_model.safetensors to a folder of their own, and name either"
            )
        if not is_adapter and not saved.has_weights(folder) and (folder / METRICS_FILE).is_file():
            raise UserError(f"the run {name} has saved neither a model nor a checkpoint")
        file = saved.model_file(name, CONFIG_FILE)
        return cls(name, read_yaml(file) if file else {}, base_model and os.path.expanduser(base_model))

    @property
    def adapter_base(self) -> str | None:
        """Where its base is now, if it is an adapter."""
        return saved.find_base(self.name, self.base_model) if saved.adapter_base(self.name) else None

    @property
    def starting_model(self) -> str | None:
        """The model that its run began with, as far as that is known."""
        began_with = self.recorded.get("model_name_or_path")
        if began_with and os.path.isdir(began_with) and saved.adapter_base(began_with):
            return began_with  # --base_model is then that adapter's base
        return self.base_model or began_with or self.adapter_base

    @property
    def run(self) -> Path | None:
        """The folder of the run that it is part of."""
        folder = Path(self.name).resolve()
        is_part = (folder / checkpoints.MANIFEST).is_file() or folder.name == checkpoints.ADAPTER_FOLDER
        run = folder.parent if is_part else folder
        return run if (run / METRICS_FILE).is_file() else None

    @functools.cached_property
    def record(self) -> WeightsRecord:
        """The step and the scores of these weights."""
        file = saved.model_file(self.name, weights_record.FILE)
        if file and (record := WeightsRecord.parse(file)):
            return record
        usable = checkpoints_with_weights(self.run) if self.run else []
        return upgrade.weights_record(Path(self.name), self.run, usable, self.recorded, self.manifest)

    @property
    def manifest(self) -> checkpoints.Manifest | None:
        """Its own if it is a checkpoint, and otherwise that of its run's newest."""
        newest = checkpoints.newest_whole(self.run) if self.run else None
        return checkpoints.read_manifest(Path(self.name)) or (checkpoints.read_manifest(newest) if newest else None)

    def dtype(self, requested: str) -> torch.dtype | None:
        """For `--torch_dtype`. None where that is auto and no run says."""
        if requested != "auto":
            return getattr(torch, requested)
        if "bf16" not in self.recorded:
            return None
        return (
            torch.float16 if self.recorded.get("fp16") else torch.bfloat16 if self.recorded["bf16"] else torch.float32
        )

    def family(self) -> Family:
        return loading.load_family(self.name, base=self.base_model if self.adapter_base else None)

    def load(
        self, dtype: torch.dtype, attention: str, device: torch.device | str = "cpu"
    ) -> PreTrainedModel | PeftModel:
        """An adapter is not merged yet."""
        base = self.adapter_base
        model = loading.load_model(base or self.name, dtype, attention, device=device)
        if not base:
            return model
        adapted, manifest = loading.load_adapter(model, self.name), self.manifest
        trained_on = manifest.get("starting_model") if manifest else None
        if trained_on and trained_on != starting_model.digests(model):
            problem = f"{base} has other weights than the model that {self.name} was trained on"
            # Rounding to float16 can change the digests of the same weights.
            if not (self.base_model or dtype == torch.float16 or self.recorded.get("fp16")):
                raise UserError(f"{problem}. Give that model as --base_model, or this one to use it all the same")
            notify(f"Warning: {problem}.")
        return adapted


def for_inference(model: PreTrainedModel | PeftModel, device: torch.device | str) -> PreTrainedModel:
    """A model from `Trained.load`, on `device` and with its adapter merged."""
    return (merge_adapter(model) if isinstance(model, PeftModel) else model).to(device).eval()
