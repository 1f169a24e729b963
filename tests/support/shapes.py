"""The published shapes of the recipes' models, which need no weights.

They come from copies of the models' configs and from transformers' defaults, not from the Hub. `PARAMETERS` has the
published counts, against which a test checks them.
"""

from transformers import Qwen3_5Config, Qwen3_5MoeConfig, Qwen3VLConfig, Qwen3VLMoeConfig

SMALL_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
LARGE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
SHAPES = {
    "2B": (
        {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
        {**SMALL_TOWER, "deepstack_visual_indexes": [5, 11, 17]},
    ),
    "8B": (
        {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
        {**LARGE_TOWER, "deepstack_visual_indexes": [8, 16, 24]},
    ),
    "30B-A3B": (
        {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_attention_heads": 32}
        | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"tie_word_embeddings": False},
        {**LARGE_TOWER, "deepstack_visual_indexes": [8, 16, 24]},
    ),
}
# The text configs of the 9B and the 35B-A3B are transformers' defaults.
QWEN3_5_SHAPES = {
    "2B": (
        {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_attention_heads": 8}
        | {"num_key_value_heads": 2, "linear_num_value_heads": 16},
        SMALL_TOWER,
    ),
    "9B": ({"hidden_size": 4096}, LARGE_TOWER),
    "35B-A3B": ({"hidden_size": 2048}, LARGE_TOWER),
}
PARAMETERS = {
    "Qwen3-VL-2B": 2_127_532_032,
    "Qwen3-VL-8B": 8_767_123_696,
    "Qwen3-VL-30B-A3B": 31_070_754_032,
    "Qwen3.5-2B": 2_213_241_664,
    "Qwen3.5-9B": 9_409_813_744,
    "Qwen3.5-35B-A3B": 35_107_181_936,
}


def qwen3_vl(size):
    text, vision = SHAPES[size]
    return (Qwen3VLMoeConfig if "-A" in size else Qwen3VLConfig)(
        text_config={"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, **text},
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=size == "2B",
    )


def qwen3_5(size):
    text, vision = QWEN3_5_SHAPES[size]
    return (Qwen3_5MoeConfig if "-A" in size else Qwen3_5Config)(
        text_config=dict(text),
        vision_config={**vision, "out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=size == "2B",
    )


def published(name):
    """The config for a Hub id, such as `Qwen/Qwen3-VL-2B-Thinking`."""
    name = name.removeprefix("Qwen/").removesuffix("-Thinking").removesuffix("-Instruct")
    return qwen3_5(name.removeprefix("Qwen3.5-")) if "3.5" in name else qwen3_vl(name.removeprefix("Qwen3-VL-"))
