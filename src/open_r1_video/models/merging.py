"""Applying a LoRA update to 16-bit weights without losing it.

Neighbouring bf16 values are 0.4% to 0.8% apart. Rounding `W + update` to the nearest one gives back `W` wherever the
update is under half of that, which at a low learning rate is nearly everywhere.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from open_r1_video.models import lora

_LEAST_KEPT = 0.99  # above this share, rounding to nearest is better, as it adds less noise


class Factors(NamedTuple):
    """The update `up @ down`, with LoRA's scale in `up`."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]

    @classmethod
    def of(cls, updates: Sequence[tuple[Tensor, Tensor, float]]) -> "Factors":
        """The sum of a layer's active adapters, each given as A, B and its scale, in fp32."""
        down = torch.cat([a.detach().float() for a, _, _ in updates])
        return cls(down, torch.cat([b.detach().float() * scale for _, b, scale in updates], dim=1))


class Merged(NamedTuple):
    weight: Tensor
    size: float  # the update's squared norm
    lost_to_nearest: float  # the part of `size` that rounding to nearest would lose, measured along the update
    lost: float  # the part that `weight` loses


class LowRankLinear(nn.Linear):
    """A linear layer plus a low-rank term, for inference. It shares the layer's parameters, and never changes them."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device="meta")
        self.weight, self.bias = plain.weight, plain.bias
        self.factors = Factors(torch.empty(0), torch.empty(0))

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        outputs = F.linear(F.linear(rows, self.factors.down), self.factors.up, self.bias)
        # The small term goes in first, so the sum is rounded once. Added to a rounded product, it would be lost again.
        return outputs.addmm_(rows, self.weight.T).view(*inputs.shape[:-1], self.out_features)


@torch.no_grad()
def merge(weight: Tensor, factors: Factors, name: str) -> Merged:
    """`weight + update`, in `weight`'s dtype. The layer's `name` seeds any stochastic rounding, so it repeats."""
    update = factors.up @ factors.down
    exact, size = update + weight, update.square().sum().item()

    def lost_by(rounded: Tensor) -> float:
        return ((exact - rounded) * update).sum().item()

    rounded = exact.to(weight.dtype)
    lost_to_nearest = lost_by(rounded)
    if lost_to_nearest > (1 - _LEAST_KEPT) * size:
        rounded = round_stochastically(exact, weight.dtype, zlib.crc32(name.encode()))
    return Merged(rounded, size, lost_to_nearest, lost_by(rounded))


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Each value goes to one of its two neighbours in `dtype`, with the chances that make the mean exact."""
    near = values.to(dtype)
    error = values - near
    far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error).to(dtype))
    draws = torch.rand(values.shape, device=values.device, generator=torch.Generator(values.device).manual_seed(seed))
    return torch.where(draws < error / (far.float() - near), far, near)


@torch.no_grad()
def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """PEFT's `merge_and_unload`, but plain LoRA on linear layers is merged as a run's saved model is."""
    for name, module in lora.without_wrapper(model).named_modules():
        if isinstance(plain := getattr(module, "base_layer", None), nn.Linear) and _is_plain_lora(module):
            if updates := lora.unwrap_layer(module)[1]:
                plain.weight.data = merge(plain.weight, Factors.of(updates), name).weight
            for update in updates:
                update.b.zero_()  # so that PEFT adds nothing more
    return model.merge_and_unload()


def _is_plain_lora(module: nn.Module) -> bool:
    return isinstance(module, LoraLayer) and not module.lora_variant
