"""What shapes the student's prompt: its words, and its view of a video. Training and evaluation share these."""

import contextlib
import inspect
from dataclasses import dataclass, fields
from typing import Any

import yaml

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_positive
from open_r1_video.settings.fields import Settings, setting

DEFAULT_PROMPT_TEMPLATE = (
    "{question}\n\nReason step by step inside <think> </think> tags, "
    "then give only your final answer inside <answer> </answer> tags."
)
DEFAULT_TIMEOUT = 120.0
VIDEO_DEFAULTS: dict[str, dict[str, float]] = {
    "open-r1-video": {},
    # As of 0.0.14. Its budget is 90% of a context of 128,000 tokens.
    "qwen-vl-utils": {
        "fps": 2.0,
        "max_frames": 768,
        "max_video_tokens": 115_200,
        "min_frame_tokens": 128,
        "frames_fps": 2.0,
    },
}


class _AppliesVideoDefaults(type):
    """Only the call that makes the settings can tell `max_frames=32` from a default of 32."""

    def __call__(cls: Any, *values: object, **named: object) -> Any:
        chosen = VIDEO_DEFAULTS.get(str(named.get("video_defaults")), {})
        defaults = {each.name: chosen[each.name] for each in fields(cls) if each.name in chosen}
        return type.__call__(cls, *values, **{**defaults, **named})

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        """The dataclass's own, which `__call__` would hide from `help`."""
        return inspect.Signature(list(inspect.signature(cls.__init__).parameters.values())[1:])


@dataclass
class View(Settings, metaclass=_AppliesVideoDefaults):
    """How a video is sampled: which frames, and at what size."""

    max_pixels: int = setting(12845056, "Upper bound on one image or frame.")
    min_pixels: int = setting(3136, "Lower bound on one image or frame.")
    fps: float = setting(1.0, "Frames taken for each second of video.")
    max_frames: int = setting(32, "Frames taken from one video, at most.")
    max_video_tokens: int = setting(2048, "Vision tokens for one video, at most.")
    min_frame_tokens: int = setting(0, "Tokens for a frame (Qwen: a pair), at least. Wins over max_video_tokens.")
    video_defaults: str = setting(
        "open-r1-video",
        "Or qwen-vl-utils: its frame rates, count and sizes, for settings that are not given.",
    )

    def check(self) -> None:
        require_one_of(self, "video_defaults", tuple(VIDEO_DEFAULTS))
        require_at_least(self, 0, "min_frame_tokens")
        require_at_least(self, 1, "max_frames", "max_video_tokens", "max_pixels", "min_pixels")
        require_positive(self, "fps")
        if self.max_pixels < self.min_pixels:
            raise UserError(f"--max_pixels {self.max_pixels} is below --min_pixels {self.min_pixels}")

    def describe(self) -> str:
        size = f" of at most {self.max_pixels:,} pixels" if self.max_pixels != View.max_pixels else ""
        return f"{self.fps:g} a second, up to {self.max_frames}{size}, in {self.max_video_tokens:,} tokens"


@dataclass
class TextSettings(Settings):
    """The words around a question, and the limits on a prompt and its reply."""

    max_prompt_length: int = setting(8192, "Tokens in a prompt, the teacher's context included.")
    max_completion_length: int = setting(1024, "Tokens in a reply.")
    prompt_template: str = setting(DEFAULT_PROMPT_TEMPLATE, "The user's turn; {question} marks the question's place.")
    completion_prefix: str | None = setting(None, "Text that starts the assistant's turn. It is not trained on.")
    chat_template_kwargs: dict | str | None = setting(None, 'For the chat template, as in {"enable_thinking": true}.')

    def check(self) -> None:
        require_at_least(self, 1, "max_prompt_length", "max_completion_length")
        if "{question}" not in self.prompt_template:
            raise UserError("--prompt_template must contain {question}")
        self.template_variables()

    def template_variables(self) -> dict[str, object]:
        given = self.chat_template_kwargs or {}
        with contextlib.suppress(yaml.YAMLError):
            given = yaml.safe_load(given) if isinstance(given, str) else given  # JSON is YAML, and so is True
        if not isinstance(given, dict) or not all(isinstance(name, str) and name.isidentifier() for name in given):
            example = '{"enable_thinking": true}'
            raise UserError(f"--chat_template_kwargs must be like '{example}', not {self.chat_template_kwargs!r}")
        if reserved := given.keys() & {"messages", "add_generation_prompt"}:
            raise UserError(f"--chat_template_kwargs cannot set {min(reserved)}")
        # Templates compare it with `is true` or `is false`, and would pass over anything else.
        if not isinstance(thinking := given.get("enable_thinking", True), bool):
            raise UserError(f"enable_thinking in --chat_template_kwargs must be true or false, not {thinking!r}")
        return given


@dataclass
class DecoderSettings(Settings):
    """How frames are read. None of this changes what the model sees."""

    video_timeout: float = setting(DEFAULT_TIMEOUT, "Seconds that the decoder may take on one video.")
    frame_cache_dir: str | None = setting(None, "Keep decoded frames in this folder, for later epochs and runs.")
    frame_cache_gb: float = setting(50.0, "The size of that cache. Least recently used entries are evicted.")

    def check(self) -> None:
        require_positive(self, "video_timeout", "frame_cache_gb")


@dataclass
class PromptConfig(DecoderSettings, View, TextSettings):
    """All that a loader worker needs to turn a sample into the student's prompt."""
