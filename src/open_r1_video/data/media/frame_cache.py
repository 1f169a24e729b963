"""Decoded frames on disk, within a size, for any number of processes and without locks.

A file appears by renaming, so it is whole or absent. It holds an array alone, never a pickle.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

import numpy as np

from open_r1_video.data.media.video import Size, VideoIndex
from open_r1_video.errors import UserError, notify

Wanted = Sequence[tuple[int, Size]]

_VERSION = 2  # of how frames are decoded and resized
_SUFFIX = ".frames"
_SWEEP_SHARE = 0.01  # of the limit, that a process writes between two looks at the folder


class FrameCache:
    def __init__(self, folder: str, limit: float) -> None:
        self.folder, self.limit = Path(folder).expanduser().absolute(), limit
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make --frame_cache_dir {folder}: {error.strerror}") from None
        self._libraries = [_installed(name) for name in ("av", "decord", "pillow")]
        self._unswept, self._warned = limit, False  # bytes written since the last sweep; the first write starts one

    def frames(self, index: VideoIndex, wanted: Wanted, decode: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        try:
            files = [(os.path.realpath(name), os.stat(name)) for name in index.files or [index.path]]
        except OSError:
            return decode()  # which says what is wrong
        sources = [(name, found.st_size, found.st_mtime_ns, found.st_ctime_ns) for name, found in files]
        key = repr((_VERSION, self._libraries, sources, list(wanted)))
        path = self.folder / (hashlib.sha256(key.encode()).hexdigest() + _SUFFIX)
        sizes = [3 * height * width for _, (height, width) in wanted]
        with contextlib.suppress(OSError):  # absent, or just swept away
            flat = np.fromfile(path, np.uint8)
            if len(flat) == sum(sizes):
                with contextlib.suppress(OSError):  # another user's
                    path.touch()
                parts = np.split(flat, np.cumsum(sizes)[:-1])
                return [part.reshape(*size, 3) for part, (_, size) in zip(parts, wanted, strict=True)]
        frames = decode()
        if sum(sizes) <= self.limit:
            self._write(path, frames)
        return frames

    def _write(self, path: Path, frames: list[np.ndarray]) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                self._unswept += Path(scratch, "new").write_bytes(b"".join(frame.tobytes() for frame in frames))
                Path(scratch, "new").replace(path)
        except OSError as error:
            if not self._warned:
                notify(f"Warning: frames are not being kept in {self.folder}: {error.strerror}.", any_rank=True)
            self._warned = True
        if self._unswept >= _SWEEP_SHARE * self.limit:
            self._sweep()

    def _sweep(self) -> None:
        """Delete the entries that were used longest ago. No other file is touched."""
        entries, total, self._unswept = [], 0, 0
        for path in self.folder.glob("[0-9a-f]" * 64 + _SUFFIX):
            with contextlib.suppress(OSError):
                entries.append((path.stat(), path))
        for found, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += found.st_size
            if total > self.limit:
                with contextlib.suppress(OSError):
                    path.unlink()


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
