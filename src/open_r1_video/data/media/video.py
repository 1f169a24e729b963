"""Frames by presentation time, upright, from decord or PyAV. Call it through `decoder`, which limits its time."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from open_r1_video.errors import RowError

Size = tuple[int, int]  # height, width

# Elsewhere decord miscounts frames, fails to open the file or returns a neighbour's picture.
_DECORD_CODECS = {"h264"}
_DECORD_PIXELS = {"yuv420p", "yuvj420p", "yuv444p"}
_DECORD_BATCH = 8
MAX_FRAME_PIXELS = 64_000_000  # twice 8K


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """What the packets say of a video. Headers lie about frame counts; packets do not."""

    path: str
    size: Size  # upright
    times: np.ndarray  # seconds from the first frame, in display order
    duration: float
    ticks: np.ndarray  # the same moments in the stream's own unit
    key_ticks: np.ndarray | None  # None where timestamps cannot identify a frame, so frames are counted
    quarter_turns: int
    suits_decord: bool
    files: tuple[str, ...] = ()  # where the video is a folder or list of frames

    def nearest(self, seconds: np.ndarray) -> list[int]:
        return np.searchsorted((self.times[1:] + self.times[:-1]) / 2, seconds).tolist()


def require_bounded(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise RowError(f"its size is {width}x{height}, and the limit is {MAX_FRAME_PIXELS:,} pixels")


def resize(image: Image.Image, size: Size | None) -> np.ndarray:
    return np.asarray(image if size is None else image.resize(size[::-1], Image.Resampling.BICUBIC))


def index_video(path: str) -> VideoIndex:
    """Read the packets, and decode only the first frame."""
    if os.path.isfile(path) and not os.path.getsize(path):
        raise RowError("the file is empty")
    with _open(path) as container:
        stream = _video_stream(container)
        if stream.codec_context is None:
            raise RowError("its codec is unknown")
        require_bounded(stream.codec_context.width, stream.codec_context.height)
        stamps, keys, first, reached, damaged, trimmed = [], [], None, 0.0, False, False
        open_gop = False  # frames that follow a key frame in the file are shown before it, and decord seeks past them
        counted = container.format.name == "avi"  # AVI stores no presentation times
        for packet in container.demux():
            ours = packet.stream is stream
            if ours and first is None:
                first = next(iter(packet.decode()), None)
            if not packet.size:
                continue
            tick = packet.dts if counted or packet.pts is None else packet.pts
            damaged = packet.is_corrupt
            if tick is not None:
                reached = max(reached, float((tick + (packet.duration or 0)) * packet.time_base))
            if ours:
                counted |= packet.pts is None
                trimmed |= packet.is_discard
                if packet.is_keyframe:
                    keys.append(tick)
                open_gop |= bool(keys and None not in (tick, keys[-1]) and tick < keys[-1])
                if not packet.is_discard:
                    stamps.append(tick)
        if first is None or not stamps:
            raise RowError("no frame decodes")
        unit, rate = float(stream.time_base), float(stream.guessed_rate or 0)
        if None in stamps:  # a bare stream has only its frame rate
            if not rate:
                raise RowError("it has neither timestamps nor a frame rate")
            stamps, unit = list(range(len(stamps))), 1 / rate
        ticks = np.unique(stamps)
        times = (ticks - ticks[0]) * unit
        gaps = np.diff(times) if len(times) > 1 else np.array([1 / (rate or 1)])
        declared = (container.duration or 0) / 1e6
        if damaged or (reached and reached < declared - max(0.25, 2 * gaps.max())):
            raise RowError(f"the file is cut off after {times[-1]:.1f} s")
        turns = round(first.rotation / 90) % 4
        plain = (
            not (counted or trimmed or turns or open_gop) and len(ticks) == len(stamps) and np.ptp(gaps) <= 1.5 * unit
        )
        return VideoIndex(
            path=path,
            size=(first.width, first.height) if turns % 2 else (first.height, first.width),
            times=times,
            duration=float(times[-1] + np.median(gaps)),
            ticks=ticks,
            key_ticks=None if counted else np.unique(keys),
            quarter_turns=turns,
            suits_decord=bool(
                plain
                and "mp4" in container.format.name
                and stream.codec_context.name in _DECORD_CODECS
                and first.format.name in _DECORD_PIXELS
            ),
        )


def read_frames(index: VideoIndex, wanted: Sequence[tuple[int, Size | None]], use_decord: bool) -> list[np.ndarray]:
    """RGB arrays for `(frame, size)` pairs, in one pass over the file. Each is resized at once, to bound memory."""
    sizes: dict[int, set[Size | None]] = {}
    for frame, size in wanted:
        sizes.setdefault(frame, set()).add(size)
    order = sorted(sizes)
    pictures = _decord_frames(index, order) if use_decord else _pyav_frames(index, order)
    ready = {}
    for frame, picture in zip(order, pictures, strict=True):
        image = Image.fromarray(picture)
        ready.update({(frame, size): resize(image, size) for size in sizes[frame]})
    return [ready[request] for request in wanted]


def _open(path: str) -> Any:
    import av

    # The whitelist keeps a playlist that poses as a video from reaching the network.
    return av.open(f"file:{path}", options={"protocol_whitelist": "file"}, metadata_errors="replace")


def _video_stream(container: Any) -> Any:
    for stream in container.streams.video:
        if not stream.disposition & stream.disposition.attached_pic:  # cover art is no video
            return stream
    raise RowError("it has no video stream")


def _decord_frames(index: VideoIndex, order: list[int]) -> Iterator[np.ndarray]:
    import decord

    # By default decord hides a damaged frame behind an earlier one.
    reader = decord.VideoReader(index.path, num_threads=1, fault_tol=1e-9)
    if len(reader) != len(index.times):
        raise RowError("decord counts other frames than the packets hold")
    for start in range(0, len(order), _DECORD_BATCH):
        yield from reader.get_batch(order[start : start + _DECORD_BATCH]).asnumpy()


def _pyav_frames(index: VideoIndex, order: list[int]) -> Iterator[np.ndarray]:
    done = 0
    # Some containers seek inexactly. The second pass reads on from the start.
    for seek in (True, False) if index.key_ticks is not None else (False,):
        with _open(index.path) as container:
            for frame in _find(container, index, order[done:], seek):
                yield np.rot90(frame.to_ndarray(format="rgb24"), index.quarter_turns)
                done += 1
        if done == len(order):
            return
    raise RowError(f"the frame at {index.times[order[done]]:.1f} s does not decode")


def _find(container: Any, index: VideoIndex, order: list[int], seek: bool) -> Iterator[Any]:
    """Yield the wanted frames, up to the first that is not where the index says."""
    stream = _video_stream(container)
    frames = container.decode(stream)
    position = index.ticks[0]
    count = -1
    for number in order:
        tick = index.ticks[number]
        if seek and index.key_ticks is not None:
            keys = index.key_ticks[index.key_ticks <= tick]
            if len(keys) and keys[-1] > position:  # within one key frame's reach, decoding on is cheaper
                container.seek(int(keys[-1]), stream=stream)
                frames = container.decode(stream)
        for frame in frames:
            count += 1
            position = index.ticks[count] if index.key_ticks is None else frame.pts
            if position >= tick:
                break
        else:
            return
        if position != tick or frame.is_corrupt:
            return
        yield frame
