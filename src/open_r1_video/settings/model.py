"""The model to train, and which of its weights."""

from dataclasses import dataclass

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_share
from open_r1_video.settings.fields import Settings, setting

_ATTENTION = ("flash_attention_2", "flash_attention_3", "sdpa", "eager")


@dataclass
class ModelSettings(Settings):
    model_name_or_path: str | None = setting(None, "The model's folder or Hub id.")
    attn_implementation: str = setting("flash_attention_2", "Where flash_attention_2 cannot run, sdpa is used.")
    torch_dtype: str = setting("auto", "float32, bfloat16 or float16 sets --bf16 and --fp16, as older scripts expect.")
    freeze_vision: bool = setting(True, "Freeze the vision encoder and its projection layers.")
    router_aux_loss_coef: float = setting(0.0, "The weight of the loss that evens out the experts' load.")
    base_model: str | None = setting(None, "For a run that starts from an adapter: where its base is, if it has moved.")
    fused_kernels: bool = setting(True, "On a GPU, use the fused kernels that agree with their plain forms.")

    def check(self) -> None:
        require_known_attention(self.attn_implementation)
        require_at_least(self, 0, "router_aux_loss_coef")
        require_one_of(self, "torch_dtype", ("auto", "float32", "bfloat16", "float16"))


@dataclass
class LoraSettings(Settings):
    use_peft: bool = setting(False, "Train a LoRA adapter.")
    lora_r: int = setting(16, "The adapter's rank.")
    lora_alpha: int = setting(32, "The adapter's scale is alpha / rank.")
    lora_dropout: float = setting(0.0, "Above 0, training is slightly off-policy.")
    lora_target_modules: list[str] | None = setting(None, "By default, every linear layer that trains, except experts.")

    def check(self) -> None:
        require_at_least(self, 1, "lora_r", "lora_alpha")
        require_share(self, "lora_dropout")

    def derive(self) -> dict[str, object]:
        if not (given := self.lora_target_modules):
            return {}
        return {"lora_target_modules": (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()}


def require_known_attention(requested: str) -> None:
    if requested not in _ATTENTION:
        raise UserError(f"--attn_implementation must be one of {', '.join(_ATTENTION)}, not {requested!r}")
