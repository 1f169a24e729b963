"""Making a prompt shorter, one step at a time. Only plans change here: no frame is decoded."""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from open_r1_video.data.media.visuals import Visual
from open_r1_video.models.view import Caps, Viewer

T = TypeVar("T")
Parts = tuple[str | Visual, ...]

_AREA_STEP = 0.85  # each step keeps this share of a picture's pixels


@dataclass(frozen=True)
class ShorterForms(Generic[T]):
    """Ever shorter forms of something, which are made only when they are tried."""

    count: int
    make: Callable[[int], T]

    def longest_that(self, fits: Callable[[T], bool]) -> T:
        """By binary search. If none fits, the shortest."""
        return self.make(bisect.bisect_left(range(self.count - 1), True, key=lambda at: fits(self.make(at))))


def pixel_caps(largest: float, smallest: float) -> list[Caps]:
    caps = []
    while largest > smallest:
        largest = max(largest * _AREA_STEP, smallest)
        caps.append(Caps(largest))
    return caps


def media_caps(parts: Iterable[str | Visual], viewer: Viewer) -> list[Caps]:
    """Lower the resolution to the least allowed, and then the number of frames."""
    visuals, least = [part for part in parts if isinstance(part, Visual)], viewer.view.min_pixels
    caps = pixel_caps(max((math.prod(visual.size) for visual in visuals), default=0), least)
    longest = max((len(visual.frames) for visual in visuals), default=0)
    return caps + [Caps(least, frames) for frames in range(longest - 1, 0, -1)]


def capped(parts: Sequence[str | Visual], caps: Caps, viewer: Viewer) -> Parts:
    return tuple(part if isinstance(part, str) else _capped_visual(part, caps, viewer) for part in parts)


def _capped_visual(visual: Visual, caps: Caps, viewer: Viewer) -> Visual:
    """Never larger than it was, although a cap may be above an earlier one."""
    pixels, frames = math.prod(visual.size), max(len(visual.frames), 1)
    if pixels <= caps.pixels and frames <= caps.frames:
        return visual
    return viewer.plan(visual.media, Caps(min(caps.pixels, pixels), min(caps.frames, frames)))
