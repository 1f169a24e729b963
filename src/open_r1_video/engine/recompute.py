"""Gradient checkpointing for only as many of the language model's layers as memory requires."""

from typing import Any

import torch
from accelerate.utils import gather
from transformers import PreTrainedModel

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import notify
from open_r1_video.models.devices import free_bytes
from open_r1_video.models.family import Family
from open_r1_video.planning import memory


class Recompute:
    def __init__(self, model: PreTrainedModel, family: Family, args: RunConfig) -> None:
        self.family, self.args = family, args
        self.layers: Any = family.decoder(model).layers
        trained = sum(zero.full_shape(p).numel() for p in model.parameters() if p.requires_grad)
        self.gradient_bytes = 4 * trained / (args.world_size if (zero.stage(args) or 0) >= 2 else 1)
        self.count = -1

    def plan(self, tokens: int) -> None:
        """Before a step whose largest micro-batch has this many tokens. All ranks must call it."""
        if self.args.recompute_layers == "all" or not self.args.gradient_checkpointing:
            return
        if self.args.recompute_layers != "auto":
            count = int(self.args.recompute_layers)
        else:
            # The same on all ranks, or ZeRO-3's gathers would differ; and never lower, as a change stalls its prefetch.
            needed = torch.tensor([self._needed(tokens)], device=self.args.device)
            count = max(int(gather(needed).max()), self.count)
            if count != self.count:
                notify(f"Recomputing {count} of {len(self.layers)} layers, by the memory that is free.")
        self.count = count
        for number, layer in enumerate(self.layers):
            layer.gradient_checkpointing = number < count  # the last layers are the first to free what they keep

    def _needed(self, tokens: int) -> int:
        least = self.gradient_bytes + memory.student_bytes(self.family, self.args, tokens, len(self.layers))
        spare = memory.SHARE_OF_FREE * (free_bytes(self.args.device) - least)
        kept = int(spare // (max(tokens, 1) * memory.layer_bytes(self.family, self.args)))
        return len(self.layers) - min(max(kept, 0), len(self.layers))
