"""The weights that a run's teacher had, from what the run saved."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from open_r1_video.checkpoint import checkpoints
from open_r1_video.checkpoint.trained import Trained, for_inference
from open_r1_video.errors import UserError
from open_r1_video.models.saved import adapter_base, has_weights, is_hub_id
from open_r1_video.settings.rewards import was_plain_grpo

_SHARDS = "teacher-*-of-*.safetensors"


class TeacherWeights(NamedTuple):
    model: Trained
    description: str
    shards: tuple[Path, ...] = ()  # an EMA or periodic copy of what trained, to replace those weights of `model`

    def load(self, dtype: torch.dtype, attention: str, device: torch.device) -> PreTrainedModel:
        model = self.model.load(dtype, attention, device)
        _load_shards(model, self.shards)
        return for_inference(model, device)


def find_teacher(student: Trained, given: str | None, kind: str | None = None) -> TeacherWeights:
    """`given` is `--teacher_model_path`. `kind` is `--teacher`, and by default the run's own."""
    settings = student.recorded
    own_kind = "live" if was_plain_grpo(settings) else settings.get("teacher", "live")
    recorded = None if kind else settings.get("teacher_model_path")
    # Before any training, every kind of teacher has the model's own weights.
    kind = kind if kind and "model_name_or_path" in settings else own_kind
    if given:
        return TeacherWeights(Trained.find(given), f"the weights of {given}")
    if recorded:
        return TeacherWeights(_earlier_model(recorded, "--teacher_model_path"), f"the weights of {recorded}")
    if kind == "live":
        return TeacherWeights(student, "the student's weights")
    own = Path(student.name)
    if student.run and not (own / checkpoints.MANIFEST).is_file():  # a final model has no teacher's weights
        same_step = checkpoints.folder_for(str(student.run), student.record.step or 0)
        own = same_step if checkpoints.read_manifest(same_step) else checkpoints.newest_whole(student.run) or own
    if kind == own_kind and (shards := tuple(sorted(own.glob(_SHARDS)))):
        description = f"the {kind} weights that {own.resolve().name} holds"
        return TeacherWeights(Trained.at(str(own), student.base_model), description, shards)
    if kind == "frozen":
        start = starting_model(student)
        return TeacherWeights(start, f"the weights that the run began with, {start.name}")
    raise UserError(
        f"the run's teacher was {own_kind}, and no checkpoint of {student.name} holds the {kind} weights; "
        "--teacher_model_path names others, which may be this model's"
    )


def starting_model(trained: Trained) -> Trained:
    if not (name := trained.starting_model):
        raise UserError(f"{trained.name} does not say which model its run began with; --base_model names it")
    start = _earlier_model(name, "--base_model")
    return replace(start, base_model=trained.base_model) if adapter_base(start.name) else start


@torch.no_grad()
def _load_shards(model: torch.nn.Module, shards: tuple[Path, ...]) -> None:
    """Each rank saved an equal slice of every flattened weight, the last one padded."""
    parameters = dict(model.named_parameters())
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in shards]
        for name in files[0].keys() if files else ():
            flat, parameter = torch.cat([file.get_tensor(name) for file in files]), parameters[name]
            parameter.copy_(flat[: parameter.numel()].view_as(parameter))


def _earlier_model(name: str, flag: str) -> Trained:
    if not os.path.isdir(name) and not is_hub_id(name):
        raise UserError(f"the model {name} is not there; {flag} says where it is now")
    # A run that was read then may have newer checkpoints by now.
    return Trained.at(name) if has_weights(Path(name)) else Trained.find(name)
