"""From a path in a row to a place on the disk."""

import os
import re
from dataclasses import dataclass, field

from open_r1_video.errors import RowError

_URL = re.compile(r"[a-z][a-z0-9+]*://", re.I)
_PICTURE = re.compile(r"\.(?:jpe?g|png|bmp|webp|tiff?)\Z", re.I)
_EXTENSION = re.compile(r"\.(?:mp4|avi|mkv|webm|mov|m4v|flv|wmv|mpe?g|ts|3gp|ogv|gif)\Z", re.I)


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def is_picture(name: object) -> bool:
    return isinstance(name, str) and bool(_PICTURE.search(name))


def is_video(name: str) -> bool:
    return bool(_EXTENSION.search(name))


def with_extension(path: str, extension: str) -> str:
    return f"{_EXTENSION.sub('', path)}.{extension.lstrip('.')}"


def resolve_path(path: str | os.PathLike[str], base_dir: str | os.PathLike[str] | None) -> str:
    """An absolute path, so that resolving it again changes nothing."""
    path = os.fspath(path).removeprefix("file://")
    if is_url(path):
        raise RowError(f"{path} is a URL, which is fetched only over HTTP and with --allow_urls true")
    if not path.strip():
        raise RowError("a media path is empty")
    found = os.path.abspath(os.path.join(base_dir or "", os.path.expanduser(path)))
    if ("\\" in path or path != path.strip()) and not os.path.exists(found):  # written on Windows, or padded
        return resolve_path(path.replace("\\", "/").strip(), base_dir)
    return found


@dataclass(frozen=True)
class Locator:
    base_dir: str | None = None
    allow_urls: bool = False
    video_extension: str | None = None
    frames_fps: float = 1.0
    _found: dict[tuple[str, bool], str] = field(default_factory=dict, compare=False, repr=False)

    def __call__(self, path: str | os.PathLike[str], is_video: bool = False) -> str:
        key = os.fspath(path), is_video
        if key not in self._found:
            self._found[key] = self._locate(*key)
        return self._found[key]

    def by_id(self, name: str) -> str:
        """A video that a row names without an extension, in a subfolder that the user's copy may lack."""
        nested = self(name if is_video(name) else f"{name}.mp4", True)
        flat = self(os.path.basename(nested), True)
        return flat if flat != nested and not os.path.exists(nested) and os.path.exists(flat) else nested

    def _locate(self, path: str, is_video: bool) -> str:
        if self.allow_urls and path.lower().startswith(("http://", "https://")):
            return path
        found = resolve_path(path, self.base_dir)
        if is_video and self.video_extension and not os.path.exists(found):
            return with_extension(found, self.video_extension)
        return found
