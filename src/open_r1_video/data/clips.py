"""Which rows ask about the same clip, as far as is known without opening a file."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from open_r1_video.data.samples import Sample

T = TypeVar("T")


def clip_of(row: object) -> Hashable:
    """Equal for rows about the same part of one video, or about one image. Any other row equals only itself."""
    if not isinstance(row, Sample) or not (media := row.subject):
        return object()
    return media.source_key, media.options.get("video_start", 0), media.options.get("video_end"), media.box


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """In the order in which the keys first occur."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
