"""Which frames a model sees, and at what size. The rules are those of qwen-vl-utils."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from open_r1_video.data.media.visuals import MediaReader, Visual, frames_inside
from open_r1_video.data.messages import Media
from open_r1_video.old_paths import forward_names
from open_r1_video.settings.prompts import View

if TYPE_CHECKING:  # planning needs no torch, and check-data starts without it
    from open_r1_video.models.family import Family

_MIN_FRAMES = 4
_MAX_FRAME_TOKENS = 768


class Caps(NamedTuple):
    """Bounds below the configured ones, to make a prompt fit."""

    pixels: float = math.inf
    frames: float = math.inf


@dataclass(frozen=True)
class Viewer:
    family: "Family"
    view: View
    reader: MediaReader

    def plan(self, media: Media, caps: Caps) -> Visual:
        most = min(media.options.get("max_pixels", self.view.max_pixels), caps.pixels)
        frames, duration = [] if media.frame is None else [media.frame], 0.0
        if media.kind == "video":
            frames, duration = self._choose_frames(media, caps)
            groups = math.ceil(len(frames) / self.family.frames_per_group)
            tokens = min(_MAX_FRAME_TOKENS, self.view.max_video_tokens / groups)
            most = min(most, tokens * self.family.token_side**2)
        least = min(media.options.get("min_pixels", self.view.min_pixels), most)
        fit = self.family.fit_frame if media.kind == "video" else self.family.fit_size
        size = fit(self.reader.size(media), int(least), int(most))
        times = self.reader.index(media).times[frames].tolist() if frames else []
        return Visual(media, size, tuple(frames), tuple(times), duration)

    def plan_parts(self, parts: Iterable[str | Media]) -> tuple[str | Visual, ...]:
        return tuple(part if isinstance(part, str) else self.plan(part, Caps()) for part in parts)

    def _choose_frames(self, media: Media, caps: Caps) -> tuple[list[int], float]:
        index, options, group = self.reader.index(media), media.options, self.family.frames_per_group
        start, end = options.get("video_start", 0.0), options.get("video_end", math.inf)
        inside = frames_inside(index, media)
        duration = max(min(end, index.duration) - start, 1e-3)
        wanted = max(duration * options.get("fps", self.view.fps) + 1e-6, _MIN_FRAMES)
        wanted = options.get("nframes", min(wanted, options.get("max_frames", self.view.max_frames)))
        count = min(
            wanted, len(inside), caps.frames, self.view.max_video_tokens // self.family.least_frame_tokens * group
        )
        count = max(int(count // group * group), 1)
        return index.nearest(np.linspace(inside[0], inside[-1], count)), duration


__getattr__ = forward_names("settings.prompts")
