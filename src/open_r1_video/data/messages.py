"""Chat messages in one typed form: turns made of text and media."""

import base64
import math
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from PIL import Image

from open_r1_video.data.formats.tables import unpack
from open_r1_video.data.media.locator import Locator, is_picture
from open_r1_video.data.media.video import Box
from open_r1_video.data.text import has_media_mark
from open_r1_video.errors import MissingField, RowError

Kind = Literal["image", "video"]
KINDS: tuple[Kind, ...] = ("video", "image")
M = TypeVar("M")
# Where other trainers' text places a video or an image. A question about HTML's "<video> tag" has no mark.
MARK = re.compile(r"<(video|image)>(?! (?:tag|element)s?\b)")

# qwen-vl-utils' names for settings on one content item, and the least value of each.
_ITEM_OPTIONS = {
    **dict.fromkeys(("fps", "sample_fps", "video_start", "video_end"), 0),
    **dict.fromkeys(("nframes", "min_frames", "max_frames", "min_pixels", "max_pixels", "total_pixels"), 1),
    **dict.fromkeys(("resized_height", "resized_width"), 1),
    "max_video_tokens": 1,  # our own, like `crop`
}


@dataclass(frozen=True, eq=False)
class Media:
    """An image or a video, not yet opened."""

    kind: Kind
    source: str | tuple[str, ...] | bytes | Image.Image  # a tuple is a video's frames
    options: Mapping[str, float] = field(default_factory=dict)
    frame: int | None = None  # set when the image is one frame of the video at `source`
    box: Box | None = None  # set when only this part of the picture is shown

    @property
    def source_key(self) -> Hashable:
        """Equal for media with the same source. A PIL image, or frames with no source, equal no other."""
        return self if isinstance(self.source, Image.Image) or not self.source else self.source


@dataclass(frozen=True)
class Turn(Generic[M]):
    role: str
    parts: tuple[str | M, ...]


def media_in(turns: Sequence[Turn[M]]) -> Iterator[M]:
    return (part for turn in turns for part in turn.parts if not isinstance(part, str))


def append_to_last_turn(turns: Sequence[Turn[M]], parts: Sequence[str | M]) -> tuple[Turn[M], ...]:
    return (*turns[:-1], Turn(turns[-1].role, (*turns[-1].parts, *parts)))


def without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A `datasets.Dataset` gives each row a null for every key that any other row has."""
    return {key: value for key, value in mapping.items() if value is not None}


def require_media_for_marks(marks: int, media: Sequence[Media]) -> None:
    """A list of frames may have one mark, or one for each frame."""
    if marks > len(media) and marks != sum(len(m.source) if isinstance(m.source, tuple) else 1 for m in media):
        raise RowError(f"its text has {marks} <video> or <image> marks, but the row has media for {len(media)}")


def take_for_mark(waiting: list[Media], kind: str) -> Media:
    """Remove and return the next of that kind. LLaVA marks a video with <image>, so the other kind will do."""
    return waiting.pop(next((at for at, media in enumerate(waiting) if media.kind == kind), 0))


def parse_media(kind: Kind, value: object, locate: Locator, item: Mapping[str, Any] | None = None) -> Media:
    if isinstance(value, Mapping) and value.get(kind) is not None:  # a content item, as verl lists them
        item, value = {**(item or {}), **without_nulls(value)}, value[kind]
    options = _item_options(kind, item) if item else {}
    box = read_box(item["crop"], f"`crop` of a {kind}") if item and "crop" in item else None
    if isinstance(value, Mapping):  # how `datasets` stores media
        value = (kind == "image" and value.get("bytes")) or value.get("path") or value.get("url")
    if kind == "image":
        if isinstance(array := value, np.ndarray):
            try:
                value = Image.fromarray(array)
            except (TypeError, ValueError):
                raise RowError(f"an array of {array.dtype} with shape {array.shape} is not an image") from None
        elif isinstance(value, str) and value.startswith("data:image"):
            try:
                value = base64.b64decode(value.partition(",")[2])
            except ValueError as error:
                raise RowError(f"an image's data URI is broken: {error}") from None
        if isinstance(value, bytes | Image.Image):
            return Media(kind, value, options, box=box)
    else:
        if locate.frames_fps != 1:
            options.setdefault("sample_fps", locate.frames_fps)
        if isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value):
            return Media(kind, tuple(map(locate, value)), options, box=box)
    if not isinstance(value, str | os.PathLike):
        raise RowError(f"a {kind} must be given as a file's path, not as {type(value).__name__}")
    return Media(kind, locate(value, kind == "video"), options, box=box)


def read_box(value: object, what: str) -> Box:
    """From a list, or a table's cell: `0.1, 0.2, 0.5, 0.6`, with or without brackets."""
    sides = _number_texts(value) if isinstance(value, str) else value
    try:
        left, top, right, bottom = map(float, sides)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        raise RowError(f"{what} must be [left, top, right, bottom], not {str(value)[:60]}") from None
    shown = f"{what} [{left:g}, {top:g}, {right:g}, {bottom:g}]"
    if not all(0 <= side <= 1 for side in (left, top, right, bottom)):
        raise RowError(f"{shown} lies outside 0 to 1: give shares of the picture, not pixels")
    if left >= right or top >= bottom:
        raise RowError(f"{shown} is empty: the order is left, top, right, bottom")
    return left, top, right, bottom


def _number_texts(text: str) -> list[str]:
    text = text.strip().strip("[]()").strip()
    if ";" in text:  # as where commas are decimal points
        return text.replace(",", ".").split(";")
    return re.split(r"[\s,]+", text)


def _item_options(kind: Kind, item: Mapping[str, object]) -> dict[str, float]:
    options = {}
    for name, lowest in _ITEM_OPTIONS.items():
        if name in item:
            number = item[name]
            if not isinstance(number, int | float) or not lowest <= number < math.inf:
                raise RowError(f"`{name}` of a {kind} must be a number of at least {lowest}, not {number!r}")
            options[name] = abs(number)  # -0.0 is 0
    if ("resized_height" in options) != ("resized_width" in options):
        raise RowError(f"a {kind} needs both `resized_height` and `resized_width`, or neither")
    return options


def media_fields(
    fields: Mapping[str, Any], locate: Locator, video_options: Mapping[str, Any] | None = None
) -> list[Media]:
    """The media under `video` and `image` or their plurals. Pictures that are listed as a video are its frames."""
    found = []
    for kind in KINDS:
        if (values := unpack(fields.get(kind, fields.get(f"{kind}s")))) is None:
            continue
        is_frames = kind == "video" and isinstance(values, list) and values and all(map(is_picture, values))
        for value in values if isinstance(values, list) and not is_frames else [values]:
            found.append(parse_media(kind, value, locate, video_options if kind == "video" else None))
    return found


def parse_content(content: object, locate: Locator, spare: list[Media] | None = None) -> tuple[str | Media, ...]:
    """A string or a list of content items. An item that names no file takes the next of its kind from `spare`."""
    if isinstance(content, str):
        return (content,)
    if not isinstance(content, list | tuple):
        raise RowError(f"content must be text or a list of items, not {type(content).__name__}")
    return tuple(item if isinstance(item, str) else _parse_item(item, locate, spare or []) for item in content)


def _parse_item(item: object, locate: Locator, spare: list[Media]) -> str | Media:
    if not isinstance(item, Mapping):
        raise RowError(f"a content item must be an object with a `type`, not {type(item).__name__}")
    item = without_nulls(item)
    name = item.get("type") or next((key for key in ("text", *KINDS) if key in item), None)
    if name in ("text", "input_text", "output_text"):
        if not isinstance(words := item.get("text", item.get("value", item.get("content"))), str):
            raise RowError("a text item has no `text`")
        return words
    kind = next((kind for kind in KINDS if name in (kind, f"{kind}_url", f"input_{kind}")), None)
    if kind is None:
        raise RowError(f"a content item has type {name!r}; known types are text, image and video")
    for key in (kind, f"{kind}_url", "path", "url", "value"):
        if key in item:
            return parse_media(kind, item[key], locate, item)
    media = next((media for media in spare if media.kind == kind), None)
    if media is None:
        raise MissingField(f"a {kind} item names no file, and the row has no `{kind}` for it")
    spare.remove(media)
    return parse_media(kind, media.source, locate, {**media.options, **item})


def parse_prompt(prompt: object, row_media: Sequence[Media], locate: Locator) -> tuple[Turn[Media], ...]:
    """Messages, or a string as one user turn. The row's own media is never left out."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise RowError("a prompt must be text or a list of messages")
    spare = list(row_media)
    turns = [Turn(message.get("role"), parse_content(message.get("content"), locate, spare)) for message in messages]
    for turn in turns:
        if turn.role not in ("system", "user", "assistant"):
            raise RowError(f"a message has role {turn.role!r}, not system, user or assistant")
    if not turns or turns[-1].role != "user":
        raise RowError("a prompt must end with a user turn")
    turns = _fill_marks(turns, spare)
    shown = {media.kind for media in media_in(turns)}
    first = next(index for index, turn in enumerate(turns) if turn.role == "user")
    turns[first] = Turn("user", (*(media for media in spare if media.kind not in shown), *turns[first].parts))
    if not any(not isinstance(part, str) or part.strip() for part in turns[-1].parts):
        raise RowError("the prompt is empty")
    return tuple(turns)


def _fill_marks(turns: list[Turn[Media]], spare: list[Media]) -> list[Turn[Media]]:
    """Replace the marks in user turns by media from `spare`. A prompt that holds its media as items has no marks."""
    texts = [part for turn in turns if turn.role == "user" for part in turn.parts if isinstance(part, str)]
    marks = sum(len(MARK.findall(part)) for part in texts)
    if not marks or any(media_in(turns)):
        return turns
    if not spare:
        if any(map(has_media_mark, texts)):
            raise MissingField("the prompt is about a video, but the row has no `video`")
        return turns
    require_media_for_marks(marks, spare)

    def filled(part: str | Media) -> Iterator[str | Media]:
        for at, piece in enumerate(MARK.split(str(part))):
            if at % 2 and spare and marks >= total:
                yield take_for_mark(spare, piece)
            elif not at % 2 and piece:
                yield piece

    total = len(spare)  # with fewer marks than media, the marks are dropped and the media go first
    return [Turn("user", tuple(p for part in t.parts for p in filled(part))) if t.role == "user" else t for t in turns]


def content_items(parts: Sequence[str | Media]) -> list[dict[str, Any]]:
    """The inverse of `parse_content`."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": part.kind,
            part.kind: part.source,
            **part.options,
            **({"crop": list(part.box)} if part.box else {}),
        }
        for part in parts
    ]
