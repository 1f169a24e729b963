"""A plain copy of the model, for all that needs no gradient: vision features, rollouts, the teacher, saving.

It has no ZeRO hooks, no adapters and no checkpointing, and stays in eval mode. So ranks roll out independently,
and the model being trained never changes mode.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from open_r1_video.engine import zero
from open_r1_video.models import lora

ReadParameter = Callable[[nn.Parameter], torch.Tensor]


class _Link(NamedTuple):
    target: nn.Parameter
    source: nn.Parameter
    updates: list[lora.Update]

    @property
    def trains(self) -> bool:
        return self.source.requires_grad or any(update.b.requires_grad for update in self.updates)


class Replica:
    def __init__(self, model: PreTrainedModel | PeftModel, dtype: torch.dtype, device: torch.device) -> None:
        model = lora.without_wrapper(model)
        self.dtype, self.device = dtype, device
        hollow: dict[int, Any] = {
            id(p): nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False) for p in model.parameters()
        }
        links = {id(p): _Link(hollow[id(p)], p, []) for p in model.parameters()}
        self.model = copy.deepcopy(model, hollow)
        for name, module in model.named_modules():
            plain, updates = lora.unwrap_layer(module)
            if plain is not module:
                self.model.set_submodule(name, lora.unwrap_layer(self.model.get_submodule(name))[0])
                links[id(plain.weight)].updates.extend(updates)
        vars(self.model).pop("peft_config", None)
        self.model.to(device).eval()
        kept = {id(parameter) for parameter in self.model.parameters()}
        self._links = [link for link in links.values() if id(link.target) in kept]
        self._buffers: dict[int, torch.Tensor] = {}
        self._frozen_loaded = False
        self._lent: list[weakref.ref[torch.Tensor]] = []

    @torch.no_grad()
    def load(self, trained: ReadParameter = zero.whole) -> None:
        """Take the student's weights, or with `trained` another version of those that train. All ranks must call it.

        A weight that is already whole and of the right type is shared, not copied. Copies keep their addresses.
        """
        for link in self._links:
            if self._frozen_loaded and not link.trains:
                continue
            value = self._read(link.source, trained)
            for update in link.updates:
                a, b = (self._read(parameter, trained).float() for parameter in (update.a, update.b))
                value = torch.addmm(value.float(), b, a, alpha=update.scale)
            borrowed = value.dtype == self.dtype and not link.updates and not zero.is_sharded(link.source)
            if not borrowed:
                if id(link.target) not in self._buffers:
                    self._buffers[id(link.target)] = torch.empty_like(value, dtype=self.dtype)
                self._rescue_lent(self._buffers[id(link.target)])
                value = self._buffers[id(link.target)].copy_(value)
            link.target.data = value
        self._frozen_loaded = True

    def output_layer(self) -> torch.Tensor:
        """`[vocab, hidden]`. It keeps its present value when other weights are loaded, and is copied only then."""
        lent = self.model.get_output_embeddings().weight.data
        self._lent = [*(each for each in self._lent if each() is not None), weakref.ref(lent)]
        return lent

    def forget_frozen(self) -> None:
        """Read even the frozen weights at the next load: an engine or a checkpoint may have replaced them."""
        self._frozen_loaded = False

    def _rescue_lent(self, buffer: torch.Tensor) -> None:
        """Before `buffer` is overwritten, move the output layers that still use it to a copy."""
        users = [lent for each in self._lent if (lent := each()) is not None and lent.data_ptr() == buffer.data_ptr()]
        if users:
            kept = buffer.clone()
            for lent in users:
                lent.data = kept

    def _read(self, parameter: nn.Parameter, trained: ReadParameter) -> torch.Tensor:
        return (trained if parameter.requires_grad else zero.whole)(parameter).to(self.device)
