"""Qwen3.5: Qwen3-VL's vision tower without DeepStack, and linear attention in three layers of four.

Linear attention is a gated delta rule behind a short causal convolution. Both look only backwards, so padding on the
right changes no output. It does change the state that is left at the end, which matters only for decoding.
"""

import torch
from transformers import DynamicCache
from transformers.utils.import_utils import is_causal_conv1d_available, is_flash_linear_attention_available

from open_r1_video.models.qwen import Qwen2VL

_CHUNK = 64  # tokens that the delta rule handles at once


class Qwen35(Qwen2VL):
    has_recurrent_state = True

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.config)

    def missing_kernels(self) -> list[str]:
        installed = {
            "flash-linear-attention": is_flash_linear_attention_available(),
            "causal-conv1d": is_causal_conv1d_available(),
        }
        return [name for name, present in installed.items() if not present] if torch.cuda.is_available() else []

    def cache_bytes_per_token(self, dtype: torch.dtype) -> int:
        layers = self.config.text_config.num_hidden_layers
        return super().cache_bytes_per_token(dtype) // layers * (layers - self._linear_layers)

    def cache_bytes_per_row(self, dtype: torch.dtype) -> int:
        convolution = self._conv_channels * self.config.text_config.linear_conv_kernel_dim * dtype.itemsize
        return self._linear_layers * (convolution + self._state_size * 4)  # the state is fp32 in any precision

    def _attention_bytes(self, dtype: torch.dtype) -> int:
        """For transformers' fallback, which works in fp32. The fast kernels keep less."""
        text = self.config.text_config
        gate = 3 * text.num_attention_heads * self.head_size * dtype.itemsize
        full = super()._attention_bytes(dtype) + gate
        head = 8 * text.linear_key_head_dim + 7 * text.linear_value_head_dim + 6 * _CHUNK
        delta_rule = 4 * (text.linear_num_value_heads * head + self._state_size // _CHUNK)
        around = 6 * self._conv_channels + 4 * text.linear_num_value_heads * text.linear_value_head_dim
        linear = delta_rule + (around + 3 * text.hidden_size) * dtype.itemsize + 2 * text.hidden_size * 4
        layers = text.num_hidden_layers
        return (self._linear_layers * linear + (layers - self._linear_layers) * full) // layers

    @property
    def _linear_layers(self) -> int:
        return self.config.text_config.layer_types.count("linear_attention")

    @property
    def _conv_channels(self) -> int:
        """Queries, keys and values."""
        text = self.config.text_config
        keys = text.linear_num_key_heads * text.linear_key_head_dim
        return 2 * keys + text.linear_num_value_heads * text.linear_value_head_dim

    @property
    def _state_size(self) -> int:
        text = self.config.text_config
        return text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
