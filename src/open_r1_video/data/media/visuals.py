"""Plans for what to show a model, and their pixels. Planning needs no pixels, so each video is decoded once."""

import functools
import itertools
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from open_r1_video.data.media import decoder, urls
from open_r1_video.data.media.frame_cache import FrameCache, Wanted
from open_r1_video.data.media.locator import is_url
from open_r1_video.data.media.pictures import frames_in, index_frames, open_picture
from open_r1_video.data.media.sampling import frames_inside as frames_inside
from open_r1_video.data.media.video import Request, Size, VideoIndex, box_in_pixels, resize
from open_r1_video.data.messages import Kind, Media


@dataclass(frozen=True, eq=False)
class Visual:
    """An image or a video as one prompt shows it. Equal visuals share their pixels and features."""

    media: Media
    size: Size
    frames: tuple[int, ...] = ()  # empty for a still image
    times: tuple[float, ...] = ()
    duration: float = 0.0

    @property
    def kind(self) -> Kind:
        return self.media.kind

    def __eq__(self, other: object) -> bool:
        """By what is shown, whichever row or options asked for it."""
        return isinstance(other, Visual) and self._shown == other._shown

    def __hash__(self) -> int:
        return hash(self._shown)

    @property
    def _shown(self) -> tuple[object, ...]:
        return self.kind, self.media.source_key, self.media.box, self.size, self.frames, self.times, self.duration


class MediaReader:
    """Opens the media of the samples about one clip: each file once, and each visual is decoded once."""

    def __init__(self, timeout: float = decoder.DEFAULT_TIMEOUT, cache: FrameCache | None = None) -> None:
        self.timeout, self.cache = timeout, cache
        self._indexes: dict[tuple[str | tuple[str, ...], float], VideoIndex] = {}
        self._images: dict[Hashable, Image.Image] = {}
        self._pixels: dict[Visual, np.ndarray] = {}

    def index(self, media: Media) -> VideoIndex:
        source = media.source
        assert isinstance(source, str | tuple)  # only still images are held in a row
        key = source, media.options.get("sample_fps") or 1.0
        if key not in self._indexes:
            if isinstance(source, tuple) or os.path.isdir(source):
                files = list(map(self._local, source)) if isinstance(source, tuple) else frames_in(source)
                self._indexes[key] = index_frames(files, key[1])
            else:
                self._indexes[key] = decoder.index_video(self._local(source), self.timeout)
        return self._indexes[key]

    def size(self, media: Media) -> Size:
        """Of the picture, or of its part inside the media's box."""
        is_frame = media.kind == "video" or media.frame is not None
        size = self.index(media).size if is_frame else self._image(media).size[::-1]
        if not media.box:
            return size
        left, top, right, bottom = box_in_pixels(media.box, size)
        return bottom - top, right - left

    def pixels(self, visuals: Iterable[Visual]) -> dict[Visual, np.ndarray]:
        """uint8 `[frames, height, width, 3]` for each visual."""
        distinct = dict.fromkeys(visuals)
        by_video: dict[VideoIndex, list[Visual]] = {}
        for visual in distinct:
            if visual.frames:
                by_video.setdefault(self.index(visual.media), []).append(visual)
            elif visual not in self._pixels:
                self._pixels[visual] = np.stack([resize(self._image(visual.media), visual.size, visual.media.box)])
        for index, shown in by_video.items():
            # The disk cache is asked for all of a row's frames, so that its keys do not depend on the rows before.
            decode = functools.partial(self._frames_of, index, shown)
            frames = iter(self.cache.frames(index, _requests(shown), decode) if self.cache else decode())
            for visual in shown:
                own = [next(frames) for _ in visual.frames]
                if visual not in self._pixels:
                    self._pixels[visual] = np.stack(own)
        return {visual: self._pixels[visual] for visual in distinct}

    def frames(self, index: VideoIndex, wanted: Sequence[Request]) -> list[np.ndarray]:
        if index.files:
            return [resize(open_picture(index.files[each[0]]), *each[1:]) for each in wanted]
        return decoder.read_frames(index, wanted, self.timeout)

    def _frames_of(self, index: VideoIndex, shown: Sequence[Visual]) -> list[np.ndarray]:
        """Only the visuals that no earlier row showed are decoded."""
        wanted = _requests(visual for visual in shown if visual not in self._pixels)
        new, frames = iter(self.frames(index, wanted) if wanted else ()), list[np.ndarray]()
        for visual in shown:
            frames.extend(self._pixels[visual] if visual in self._pixels else itertools.islice(new, len(visual.frames)))
        return frames

    def _image(self, media: Media) -> Image.Image:
        source = media.source
        assert not isinstance(source, tuple)  # only videos are lists
        key = media.source_key
        if key not in self._images:
            self._images[key] = open_picture(self._local(source) if isinstance(source, str) else source)
        return self._images[key]

    def _local(self, source: str) -> str:
        """A row keeps its URL only where the user has allowed fetching."""
        return urls.fetch(source, self.timeout) if is_url(source) else source


def _requests(visuals: Iterable[Visual]) -> Wanted:
    return [
        (frame, visual.size, visual.media.box) if visual.media.box else (frame, visual.size)
        for visual in visuals
        for frame in visual.frames
    ]
