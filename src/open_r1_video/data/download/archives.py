"""The plain files in a tar or zip archive. Links, devices and names that lead outside are never given."""

import re
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from open_r1_video.errors import notify

# The name, its ending, and the number of a part that `split` made.
ARCHIVE = re.compile(r"(.+?)(\.(?:zip|tgz|tar(?:\.(?:gz|bz2|xz))?))([._-](?:part[._-]?\w+|\d+|[a-f][a-z]))?", re.I)


def safe_path(name: str) -> PurePosixPath | None:
    path = PurePosixPath(name.replace("\\", "/"))
    return None if path.is_absolute() or ".." in path.parts or not path.parts else path


def plain_files(archive: Path, title: str) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    for name, content in _entries(archive, title):
        if (path := safe_path(name)) and content:
            yield path, content
        else:
            notify(f"Warning: left out {name!r} in {title}: it is no plain file inside the target folder.")


def _entries(archive: Path, title: str) -> Iterator[tuple[str, IO[bytes] | None]]:
    if title.lower().endswith(".zip"):
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    yield info.filename, None if stat.S_ISLNK(info.external_attr >> 16) else zipped.open(info)
    else:
        with tarfile.open(archive) as tar:
            for member in tar:
                if not member.isdir():
                    yield member.name, tar.extractfile(member) if member.isfile() else None
