"""Mixtures of experts: Qwen3-VL-MoE and Qwen3.5-MoE.

transformers holds a layer's experts in one module, as stacked tensors. So every rank gathers and reduces the same
parameters wherever its tokens are routed, and ZeRO-3 needs no special case.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import moe

from open_r1_video.models.family import ExpertParameters, Family
from open_r1_video.models.qwen import Qwen3VL
from open_r1_video.models.qwen3_5 import Qwen35


class MixtureOfExperts(Family):
    """What experts add to a dense family."""

    @property
    def experts_per_token(self) -> int:
        return self.config.text_config.num_experts_per_tok

    def expert_blocks(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return {name: module for name, module in model.named_modules() if hasattr(module, "experts")}

    def routers(self, model: PreTrainedModel) -> list[nn.Module]:
        return [block.get_submodule("gate") for block in self.expert_blocks(model).values()]

    @contextlib.contextmanager
    def decoding(self, model: PreTrainedModel) -> Iterator[None]:
        config = self.decoder(model).config
        before, config._experts_implementation = config._experts_implementation, experts_without_waiting.__name__
        try:
            with super().decoding(model):
                yield
        finally:
            config._experts_implementation = before

    @property
    def expert_parameters(self) -> ExpertParameters:
        text = self.config.text_config
        one_in_each_layer = self._expert_layers * 3 * text.hidden_size * text.moe_intermediate_size
        return ExpertParameters(text.num_experts * one_in_each_layer, self.experts_per_token * one_in_each_layer)

    def _mlp_bytes(self, dtype: torch.dtype) -> int:
        """Each chosen expert gets its own copy of the token, and gives its own output."""
        text, layers = self.config.text_config, self.config.text_config.num_hidden_layers
        routed = self.experts_per_token * (4 * text.moe_intermediate_size + 3 * text.hidden_size)
        shared = 4 * getattr(text, "shared_expert_intermediate_size", 0) + 4 * text.hidden_size
        # Under autocast, experts run in their master weights' fp32. That is not counted: such models need DeepSpeed.
        sparse = (routed + shared) * dtype.itemsize + (2 * text.hidden_size + 2 * text.num_experts) * 4
        dense = super()._mlp_bytes(dtype) if self._expert_layers < layers else 0
        return (self._expert_layers * sparse + (layers - self._expert_layers) * dense) // layers

    @property
    def _expert_layers(self) -> int:
        return self.config.text_config.num_hidden_layers


class Qwen3VLMoe(MixtureOfExperts, Qwen3VL):
    @property
    def _expert_layers(self) -> int:
        text = self.config.text_config
        step = text.decoder_sparse_step
        return len(set(range(step - 1, text.num_hidden_layers, step)) - set(text.mlp_only_layers))


class Qwen35Moe(MixtureOfExperts, Qwen35):
    pass


def experts_without_waiting(experts: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """A layer's experts for `[rows, hidden]` states and their `[rows, k]` choices, with no value read by the host."""
    # Elsewhere torch has no grouped kernel, and loops over the experts on the host.
    if hidden.is_cuda and hidden.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10):
        return moe.grouped_mm_experts_forward(experts, hidden, chosen, weights)
    # Copying the chosen experts' weights moves them three times. With many rows it is cheaper to run every expert.
    if 3 * chosen.numel() < experts.num_experts:
        return moe.batched_mm_experts_forward(experts, hidden, chosen, weights)
    gate, up = (hidden.expand(experts.num_experts, -1, -1) @ experts.gate_up_proj.mT).chunk(2, dim=-1)
    outputs = (experts.act_fn(gate) * up) @ experts.down_proj.mT  # [experts, rows, hidden]
    used = outputs.transpose(0, 1).take_along_dim(chosen[..., None], dim=1)
    return (used * weights[..., None]).sum(1).to(hidden.dtype)


moe.ExpertsInterface.register(experts_without_waiting.__name__, experts_without_waiting)
