"""What a family says of its own memory, against what a pass really holds."""

from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from support.tiny import ALL_FAMILIES

from open_r1_video.models import loading
from open_r1_video.models.hidden import Tokens, run_decoder
from open_r1_video.models.prompts import Prompt

# The published proportions, at an eighth of the width.
NARROW = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 8}
DENSE = {"intermediate_size": 768, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
SPARSE = {"moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 8}
SHARED = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 64}


@pytest.mark.parametrize("family", ALL_FAMILIES)
@torch.no_grad()
def test_a_family_knows_the_size_of_its_cache_and_its_experts(tiny, family):
    kind, model = loading.load_family(tiny(family)), loading.load_model(tiny(family), torch.bfloat16, "sdpa")
    cache = kind.new_cache()
    run_decoder(model, kind, [Tokens.of(Prompt([5] * 7), model, kind)], {}, cache=cache, use_cache=True)
    held = [
        (layer.keys, layer.values) if hasattr(layer, "keys") else (layer.conv_states[0], layer.recurrent_states[0])
        for layer in cache.layers
    ]
    expected = 7 * kind.cache_bytes_per_token(torch.bfloat16) + kind.cache_bytes_per_row(torch.bfloat16)
    assert sum(tensor.nbytes for pair in held for tensor in pair) == expected
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    assert kind.expert_parameters == (experts, experts * 2 // 16)


@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model_type", "layer", "shape"),
    [
        ("qwen3_5", "linear_attention", DENSE),
        ("qwen3_5", "full_attention", DENSE),
        ("qwen3_5_moe", "linear_attention", SPARSE | SHARED),
        ("qwen3_vl_moe", "full_attention", SPARSE),
    ],
)
def test_a_layers_activations_are_not_underestimated(model_type, layer, shape, dtype):
    def kept_bytes(model, tokens):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.untyped_storage()), lambda _: None):
            model(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
        return sum({storage.data_ptr(): storage.nbytes() for storage in kept}.values())

    per_token = []
    for layers in (1, 2):
        text = {**NARROW, **shape, "num_hidden_layers": layers, "layer_types": [layer] * layers}
        config = tf.AutoConfig.for_model(model_type, text_config=text)
        model = tf.AutoModel.from_config(config.text_config, dtype=dtype)
        per_token.append((kept_bytes(model, 128) - kept_bytes(model, 64)) / 64)
    family = loading.FAMILIES[model_type][1](config, SimpleNamespace(tokenizer=None))
    measured = per_token[1] - per_token[0]
    assert measured <= family.layer_bytes_per_token(dtype) <= 1.6 * measured
