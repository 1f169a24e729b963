"""Whether a resumed run was given the model and the adapter that it began with, wherever they now lie."""

import hashlib
import json
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import safe_open
from torch import nn

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError

_VALUES_READ = 64  # of each weight; training changes nearly all of them
_ADAPTER_OPTIONS = ("use_rslora", "rank_pattern", "alpha_pattern")


def digests(model: nn.Module) -> dict[str, str]:
    """Of its shapes and of its weights, without any adapter. The weights count as rounded to bf16."""
    shapes, weights = hashlib.sha256(), hashlib.sha256()
    for name, parameter in model.named_parameters():
        if "lora_" not in name:
            shapes.update(str(tuple(zero.full_shape(parameter))).encode())
            weights.update(str(zero.whole(parameter).flatten()[:_VALUES_READ].to(torch.bfloat16).tolist()).encode())
    return {"shapes": shapes.hexdigest()[:16], "weights": weights.hexdigest()[:16]}


def has_changed(checkpoint: Path, was: dict[str, str], now: dict[str, str], args: RunConfig) -> bool:
    """Whether the run goes on with other starting weights. Those that it would not use are refused."""
    workload, given = args.workload, str(args.model_name_or_path)
    frozen_teacher = workload.teacher == "frozen" and not workload.teacher_model_path
    # All else comes from the checkpoint, which under DeepSpeed holds even an adapter's base.
    is_used = zero.stage(args) is None if args.use_peft else frozen_teacher or workload.has_reference
    if was == now:
        return False
    if was["shapes"] == now["shapes"] and (is_used or Path(given).resolve().parent == checkpoint.resolve().parent):
        return is_used
    raise UserError(
        f"--model_name_or_path {given} is not the model that {checkpoint} was trained from, and resuming would ignore "
        "it. Give that model, or start a new run in another --output_dir"
    )


def require_same_adapter(checkpoint: Path, model: nn.Module) -> None:
    """For what only a `peft_config` can set. The flags are compared before the model loads."""
    if not isinstance(model, PeftModel):
        return
    saved, config = json.loads((checkpoint / "adapter_config.json").read_bytes()), model.active_peft_config
    differing = [name for name in _ADAPTER_OPTIONS if (saved.get(name) or None) != (getattr(config, name) or None)]
    own = get_peft_model_state_dict(model, dict(model.named_parameters()), save_embedding_layers=False)
    with safe_open(checkpoint / "adapter_model.safetensors", "pt") as file:
        if set(file.keys()) != set(own):
            differing.append("target_modules")
    if differing:
        raise UserError(f"the adapter in {checkpoint} has another {differing[0]}: resume with the same LoRA settings")
