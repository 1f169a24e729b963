"""A folder that holds a Hub dataset as its owners lay it out, with the archives unpacked into it."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from open_r1_video.data.download.hub_files import HubFile, fetch, list_files, move, total_size
from open_r1_video.data.download.unpacking import WORK_FOLDER, archives_among, known_entries, unpack
from open_r1_video.errors import UserError, notify, one_line

Paths = Sequence[str]  # where one file may be, from the folder


@dataclass
class LocalCopy:
    folder: Path
    repo: str
    revision: str = "main"

    @functools.cached_property
    def hub_files(self) -> dict[str, HubFile]:
        return {file.path: file for file in list_files(self.repo, self.revision)}

    @property
    def work(self) -> Path:
        return self.folder / WORK_FOLDER

    def has_fetched(self, kind: str) -> bool:
        """Whether this kind of media came from `fetch_media`, and is no copy of the user's own."""
        return (self.work / kind).exists()

    def has(self, paths: Paths) -> bool:
        return any((self.folder / path).exists() for path in paths)

    def fetch_files(self, paths: Iterable[str]) -> None:
        files = [self.hub_files[path] for path in paths]
        with self._writing():
            for file in files:
                if not self.has([file.path]):
                    move(fetch(file, self.work), self.folder / file.path)

    def fetch_media(self, kind: str, wanted: Sequence[Paths], may_hold: Callable[[str], bool]) -> None:
        """Fetch what is missing: loose files, then the archives whose names pass `may_hold`, until nothing is."""
        files = self.hub_files
        with self._writing():
            (self.work / kind).touch()
            missing = [paths for paths in wanted if not self.has(paths)]
            loose = dict.fromkeys(filter(None, (next((p for p in paths if p in files), None) for paths in missing)))
            missing = [paths for paths in missing if not loose.keys() & paths]
            archives = archives_among(files.values())
            archives = {name: parts for name, parts in archives.items() if may_hold(name)}
            archives = {name: parts for name, parts in archives.items() if self._may_help(parts, missing)}
            if planned := [*map(files.__getitem__, loose), *(part for parts in archives.values() for part in parts)]:
                free = tqdm.format_sizeof(shutil.disk_usage(self.folder).free, "B")
                notify(
                    f"Fetching up to {total_size(planned)} of {self.repo} into {self.folder}, which has {free} free.",
                    any_rank=True,
                )
            for path in loose:
                move(fetch(files[path], self.work), self.folder / path)
            for name, parts in archives.items():
                if self._may_help(parts, missing := [paths for paths in missing if not self.has(paths)]):
                    unpack(name, parts, self.work, self.folder.joinpath)

    def _may_help(self, parts: list[HubFile], missing: Sequence[Paths]) -> bool:
        entries = known_entries(parts, self.work)
        if entries is None:  # nothing says what an archive holds
            return bool(missing)
        held = {str(path) for entry in entries for path in (entry, entry.parent)}  # a video may be a folder of frames
        return any(held.intersection(paths) for paths in missing)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Two jobs may want the same dataset at once, such as a model's and its base's."""
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            with FileLock(self.work / "lock"):
                yield
        except OSError as error:
            raise UserError(f"cannot write to {self.folder}: {one_line(error)}") from error
