"""From a path in a row to a place on the disk."""

import contextlib
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from open_r1_video.errors import RowError

_URL = re.compile(r"[a-z][a-z0-9+]*://", re.I)
_LONGEST_PATH = 8192  # characters; a signed URL may be longer than any path
_TIDY = re.compile(r"[\w-][\w.-]*+(?:/[\w-][\w.-]*+)*+")  # a relative path that needs no resolving
_PICTURE = re.compile(r"\.(?:jpe?g|png|bmp|webp|tiff?)\Z", re.I)
_EXTENSION = re.compile(r"\.(?:mp4|avi|mkv|webm|mov|m4v|flv|wmv|mpe?g|m2?ts|ts|mxf|3gp|ogv|gif)\Z", re.I)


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


def _videos_in(folder: str) -> dict[str, list[str]]:
    """A folder's videos and subfolders (of frames), by their names without the extension."""
    found: dict[str, list[str]] = {}
    with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
        for entry in entries:
            if is_video(entry.name) or entry.is_dir():
                found.setdefault(_EXTENSION.sub("", entry.name), []).append(entry.name)
    return found


@dataclass(frozen=True)
class Locator:
    base_dir: str | None = None
    allow_urls: bool = False
    video_extension: str | None = None
    frames_fps: float = 1.0
    _found: dict[tuple[str, bool], str] = field(default_factory=dict, compare=False, repr=False)
    _by_id: dict[str, str] = field(default_factory=dict, compare=False, repr=False)
    _exists: dict[str, bool] = field(default_factory=dict, compare=False, repr=False)
    _listings: dict[str, dict[str, list[str]]] = field(default_factory=dict, compare=False, repr=False)

    @functools.cached_property
    def _prefix(self) -> str:
        return os.path.join(os.path.abspath(self.base_dir or ""), "")

    def __call__(self, path: str | os.PathLike[str], is_video: bool = False) -> str:
        key = os.fspath(path), is_video
        if key not in self._found:
            self._found[key] = self._locate(*key)
        return self._found[key]

    def by_id(self, name: str) -> str:
        """A video that a row names by its id. The user's copy may have another extension, or lack its subfolder."""
        if name not in self._by_id:
            expected = self(name if is_video(name) else f"{name}.mp4", True)
            self._by_id[name] = expected if is_url(expected) else self._existing(expected) or expected
        return self._by_id[name]

    def has_video(self, name: str) -> bool:
        """Whether a video of this id or path is there. It is remembered, as many rows ask about one video."""
        if name not in self._exists:
            try:
                self._exists[name] = os.path.exists(self.by_id(name))
            except RowError:
                self._exists[name] = False
        return self._exists[name]

    def _existing(self, path: str) -> str | None:
        own_folder, name = os.path.split(path)
        stem = _EXTENSION.sub("", name)
        for folder in (own_folder, os.path.abspath(self.base_dir or "")):
            if folder not in self._listings:
                self._listings[folder] = _videos_in(folder)
            # ActivityNet's files start with `v_`, which not every copy keeps.
            for each in (stem, stem.removeprefix("v_"), f"v_{stem}") if self._listings[folder] else ():
                if names := self._listings[folder].get(each):
                    return os.path.join(folder, name if name in names else min(names, key=lambda n: (n == each, n)))
        return None

    def _locate(self, path: str, is_video: bool) -> str:
        if len(path) > _LONGEST_PATH:
            raise RowError(f"a media path has {len(path):,} characters, and the limit is {_LONGEST_PATH:,}")
        if self.allow_urls and path.lower().startswith(("http://", "https://")):
            return path
        found = self._prefix + path if _TIDY.fullmatch(path) else resolve_path(path, self.base_dir)
        if is_video and self.video_extension and not os.path.exists(found):
            return with_extension(found, self.video_extension)
        return found


@dataclass(frozen=True)
class AnyFolderLocator(Locator):
    """For media that may be in any one of several folders."""

    each: Sequence[Locator] = ()

    def by_id(self, name: str) -> str:
        return _only_existing([locate.by_id(name) for locate in self.each])

    def _locate(self, path: str, is_video: bool) -> str:
        return _only_existing([locate(path, is_video) for locate in self.each])


def _only_existing(paths: list[str]) -> str:
    found = list({os.path.realpath(path): path for path in paths if os.path.exists(path)}.values())
    if len(found) > 1:
        raise RowError(f"it may mean {found[0]} or {found[1]}; give its file one folder, as --eval_video_base_dir does")
    return (found or paths)[0]


def without_extension(path: str) -> str:
    return os.path.splitext(path)[0] if is_video(path) or is_picture(path) else path
