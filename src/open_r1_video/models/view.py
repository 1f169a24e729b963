"""What a model sees of a video or an image: the frames and their size. docs/data.md compares with qwen-vl-utils."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from open_r1_video.data.media.sampling import choose_frames
from open_r1_video.data.media.video import Size
from open_r1_video.data.media.visuals import MediaReader, Visual
from open_r1_video.data.messages import Media
from open_r1_video.settings.prompts import View

if TYPE_CHECKING:  # planning needs no torch, and check-data starts without it
    from open_r1_video.models.family import Family

MAX_FRAME_TOKENS = 768
FRAME_SLACK = 1.05  # a frame may be this much above its least size, so that rounding has room
_RESIZED_TOKENS = 4, 16384  # the range of a size that an item names
_MAX_ASPECT = 200  # Qwen's processors refuse a thinner picture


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
        family, options = self.family, media.options
        frames, duration = [] if media.frame is None else [media.frame], 0.0
        least = options.get("min_pixels", self.view.min_pixels)
        most = options.get("max_pixels", self.view.max_pixels)
        if media.kind == "video":
            frames, duration = self.frames(media, caps.frames)
            least, frame_most = self._frame_pixels(media, len(frames))
            most = min(most, frame_most)
        size = self.reader.size(media)
        if "resized_height" in options:
            size, least, most = self._named_size(media)
        most = min(most, caps.pixels)
        fit = family.fit_frame if media.kind == "video" else family.fit_size
        size = fit(_not_too_thin(size), int(min(least, most)), int(most))
        times = self.reader.index(media).times[frames].tolist() if frames else []
        return Visual(media, size, tuple(frames), tuple(times), duration)

    def plan_parts(self, parts: Iterable[str | Media]) -> tuple[str | Visual, ...]:
        return tuple(part if isinstance(part, str) else self.plan(part, Caps()) for part in parts)

    def frames(self, video: Media, limit: float = math.inf) -> tuple[list[int], float]:
        """The frames to show, and the clip's duration."""
        group = self.family.frames_per_group
        affordable = self.video_tokens(video) // self.family.least_frame_tokens * group
        return choose_frames(self.reader.index(video), video, self.view, group, min(limit, affordable))

    def video_tokens(self, video: Media) -> float:
        if pixels := video.options.get("total_pixels"):
            return pixels / self.family.token_side**2
        return video.options.get("max_video_tokens", self.view.max_video_tokens)

    def _frame_pixels(self, media: Media, frames: int) -> tuple[float, float]:
        """The least and the most for each frame, which gets an equal share of the video's tokens."""
        view, token = self.view, self.family.token_side**2
        groups = math.ceil(frames / self.family.frames_per_group)
        least = media.options.get("min_pixels", max(view.min_pixels, view.min_frame_tokens * token))
        most = min(MAX_FRAME_TOKENS, self.video_tokens(media) / groups) * token
        if view.min_frame_tokens or "total_pixels" in media.options:  # qwen-vl-utils' rule: the least size wins
            most = max(most, int(least * FRAME_SLACK))
        return least, most

    def _named_size(self, media: Media) -> tuple[Size, float, float]:
        """An item's own size, and bounds that let the family do no more than round it to whole tokens."""
        size = round(media.options["resized_height"]), round(media.options["resized_width"])
        side, (fewest, most) = self.family.token_side, _RESIZED_TOKENS
        tokens = math.prod(max(round(length / side), 1) for length in size)
        return size, fewest * side**2, min(max(tokens, fewest), most) * side**2


def _not_too_thin(size: Size) -> Size:
    """The short side would be stretched to a whole token anyway."""
    shortest = math.ceil(max(size) / _MAX_ASPECT)
    return max(size[0], shortest), max(size[1], shortest)
