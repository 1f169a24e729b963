"""A key-value cache that is allocated once for a batch of rollouts, and whose rows can change places."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer


def head_size(text_config: Any) -> int:
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads


def values_per_token(text_config: Any) -> int:
    return 2 * text_config.num_hidden_layers * text_config.num_key_value_heads * head_size(text_config)


class _Layer(DynamicLayer):
    def __init__(self, store: torch.Tensor, column: torch.Tensor) -> None:
        super().__init__()
        self.store, self.column, self.width = store, column, 0
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.store[:, : len(key_states), :, : self.width]
        return keys.index_copy_(2, self.column, key_states), values.index_copy_(2, self.column, value_states)


class RolloutCache(Cache):
    """All prompts end at the same column, so each new token is written to one column for all rows.

    That column is a tensor, so that a captured graph can move it on.
    """

    def __init__(self, rows: int, longest_prompt: int, capacity: int, device: torch.device) -> None:
        super().__init__(layers=[])
        self.rows, self.start, self.capacity = rows, longest_prompt, capacity
        self.column = torch.tensor([longest_prompt], device=device)
        self._own: list[_Layer] = []

    def add_prompt(self, row: int, length: int, prefill: Any, prefill_row: int) -> None:
        """Copy one right-padded row of the cache that a prefill made."""
        if not self._own:
            for like in (layer.values for layer in prefill.layers):
                # Zeros, not empty: a masked NaN would still poison the attention's sum.
                store = like.new_zeros(2, self.rows, like.shape[1], self.capacity, like.shape[3])
                self._own.append(_Layer(store, self.column))
            self.layers.extend(self._own)
        for target, source in zip(self.of_row(row, length, 0), prefill.layers, strict=True):
            target[0], target[1] = source.keys[prefill_row, :, :length], source.values[prefill_row, :, :length]

    def of_row(self, row: int, prompt_length: int, new_tokens: int) -> list[torch.Tensor]:
        """A view of each layer, `[2, heads, tokens, head size]`."""
        return [layer.store[:, row, :, self.start - prompt_length : self.start + new_tokens] for layer in self._own]

    def show(self, width: int) -> None:
        """Attention reads this many columns."""
        for layer in self._own:
            layer.width = width

    def reorder(self, targets: torch.Tensor, sources: torch.Tensor, width: int) -> None:
        for layer in self._own:
            layer.store[:, targets, :, :width] = layer.store[:, sources, :, :width]
