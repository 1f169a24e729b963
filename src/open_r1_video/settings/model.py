"""The model to train, and which of its weights."""

from open_r1_video.errors import UserError

_ATTENTION = ("flash_attention_2", "flash_attention_3", "sdpa", "eager")


def require_known_attention(requested: str) -> None:
    if requested not in _ATTENTION:
        raise UserError(f"--attn_implementation must be one of {', '.join(_ATTENTION)}, not {requested!r}")
