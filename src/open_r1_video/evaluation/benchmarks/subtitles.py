"""A video's subtitles. Only the cues that cover a sampled frame are shown, so they follow the choice of frames."""

import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from open_r1_video.errors import RowError, one_line
from open_r1_video.tasks.timestamps import parse_timestamp

Frame = TypeVar("Frame")

_STYLE = re.compile(r"</?(?:font|[biu])\b[^<>]*>", re.I)


class Cue(NamedTuple):
    start: float
    end: float
    text: str


class Subtitles(NamedTuple):
    file: Path
    offset: float = 0.0  # when the video starts, on the file's clock
    is_interleaved: bool = False

    def cues(self) -> list[Cue]:
        """On the video's clock. An end that the file leaves open is infinite."""
        if not self.file.exists():
            return []
        try:
            cues = _read_json(self.file) if self.file.suffix.lower() == ".json" else _read_srt(self.file)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RowError(f"cannot read the subtitles {self.file}: {type(error).__name__} {one_line(error)}") from None
        return [Cue(start - self.offset, end - self.offset, text) for start, end, text in cues if text.strip()]


def before_question(cues: Sequence[Cue], times: Sequence[float]) -> str:
    """Video-MME's way."""
    shown = "\n".join(cue.text for cue in cues if any(cue.start <= time < cue.end for time in times))
    return f"This video's subtitles are listed below: \n{shown if cues else 'No subtitles available'}\n"


def between_frames(
    cues: Sequence[Cue], times: Sequence[float], duration: float, frame_at: Callable[[int], Frame]
) -> list[str | Frame]:
    """LongVideoBench's way: a cue follows the last frame before its middle, and counts as at least a second long."""
    timed: list[tuple[float, str | Frame]] = [(time, frame_at(at)) for at, time in enumerate(times)]
    for start, end, text in cues:
        end = duration if math.isinf(end) else end
        middle, reach = (start + end) / 2, max(end - start, 1) / 2
        if any(abs(time - middle) < reach for time in times):
            timed.append((middle, f"{text}\n"))
    return [part for _, part in sorted(timed, key=lambda pair: pair[0])]


def _read_srt(file: Path) -> list[Cue]:
    import av

    with av.open(str(file), format="srt") as container:
        return [
            Cue(
                float(packet.pts * packet.time_base),
                float((packet.pts + (packet.duration or 0)) * packet.time_base),
                " ".join(_STYLE.sub("", bytes(packet).decode()).split()),
            )
            for packet in container.demux()
            if packet.pts is not None
        ]


def _read_json(file: Path) -> list[Cue]:
    cues = []
    for each in json.loads(file.read_bytes(), parse_constant=lambda name: None):
        if "timestamp" in each:
            (start, end), text = each["timestamp"], each["text"]
        else:
            start, end, text = parse_timestamp(each["start"])[0], parse_timestamp(each["end"])[0], each["line"]
        cues.append(Cue(float(start), math.inf if end is None else float(end), str(text or "").strip()))
    return cues
