"""LoRA adapters: attaching them, and reading them as changes to plain weights."""

import copy
from typing import Any, NamedTuple, cast

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel

from open_r1_video.errors import UserError, one_line
from open_r1_video.models.family import Family

# Each of these makes a layer more than W + scale * B @ A.
_UNSUPPORTED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
)


class Update(NamedTuple):
    a: nn.Parameter
    b: nn.Parameter
    scale: float


def linear_layers(model: PreTrainedModel, family: Family, wanted: list[str] | None, with_tower: bool) -> list[str]:
    """Full names, as a short one such as `q_proj` would also match inside a frozen tower.

    By default, blocks of experts are left out. Only their shared expert and its gate are linear layers at all.
    """
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (name.startswith(family.decoder_module + ".") or (with_tower and family.in_tower(name)))
    ]
    if not wanted:
        blocks = tuple(f"{name}." for name in family.expert_blocks(model))
        return [name for name in names if not name.startswith(blocks)]
    if wanted == ["all-linear"]:
        return names
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise UserError(f"--lora_target_modules {target} matches no layer that can train; there are {known}")
    return [name for name in names if f".{name}".endswith(tuple(f".{target}" for target in wanted))]


def attach(model: PreTrainedModel, config: LoraConfig, family: Family, with_tower: bool) -> PeftModel:
    require_plain_lora(config)
    config = copy.deepcopy(config)
    if config.target_modules is None:
        config.target_modules = set(linear_layers(model, family, None, with_tower))  # type: ignore[assignment]
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"cannot attach the LoRA adapter: {one_line(error)}") from error
    assert isinstance(adapted, PeftModel)
    return adapted


def require_plain_lora(config: object) -> None:
    if not isinstance(config, LoraConfig):
        raise UserError(f"peft_config must be a LoraConfig, not a {type(config).__name__}")
    for option in _UNSUPPORTED:
        if getattr(config, option, None):
            raise UserError(f"LoRA with {option} is not supported: rollouts and the teacher merge plain LoRA only")


def without_wrapper(model: PreTrainedModel | PeftModel) -> PreTrainedModel:
    """The transformers model inside a PEFT one. Its adapters stay in place."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


def unwrap_layer(module: nn.Module) -> tuple[nn.Module, list[Update]]:
    """A module's plain form, and the low-rank updates to that form's weight."""
    if not isinstance(module, LoraLayer):
        return module, []
    if not isinstance(module.get_base_layer(), nn.Linear) or module.lora_variant:
        raise UserError("LoRA is supported in its plain form and on linear layers only")
    adapters: Any = module
    names = [name for name in module.active_adapters if name in module.lora_A]
    updates = [
        Update(adapters.lora_A[name].weight, adapters.lora_B[name].weight, module.scaling[name]) for name in names
    ]
    return module.get_base_layer(), updates
