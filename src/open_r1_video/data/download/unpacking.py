"""A Hub dataset's archives, which may be split into parts. Each is deleted once it is unpacked."""

import json
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from open_r1_video.data.download.archives import ARCHIVE, plain_files
from open_r1_video.data.download.hub_files import HubFile, fetch, move
from open_r1_video.errors import UserError, one_line

WORK_FOLDER = ".download"


def archives_among(files: Iterable[HubFile]) -> dict[str, list[HubFile]]:
    """Each archive's parts, in order."""
    archives: dict[str, list[HubFile]] = {}
    for file in sorted(files):
        if match := ARCHIVE.fullmatch(file.path):
            archives.setdefault(match[1] + match[2], []).append(file)
    return archives


def known_entries(parts: list[HubFile], work: Path) -> list[PurePosixPath] | None:
    """What the archive held when it was unpacked, which tells whether it is needed again. None if it never was."""
    listing = _listing(parts, work)
    return list(map(PurePosixPath, json.loads(listing.read_bytes()))) if listing.is_file() else None


def unpack(name: str, parts: list[HubFile], work: Path, target_of: Callable[[PurePosixPath], Path | None]) -> None:
    """Fetch the archive into `work`, and write each entry that has a target. No file is ever there in part."""
    pieces, draft, entries = [fetch(part, work) for part in parts], work / "entry.tmp", []
    whole = pieces[0] if len(pieces) == 1 else work / "joined.tmp"
    if len(pieces) > 1:
        with whole.open("wb") as output:
            for piece in pieces:
                with piece.open("rb") as content:
                    shutil.copyfileobj(content, output)
    try:
        for entry, source in plain_files(whole, name):
            entries.append(str(entry))
            if target := target_of(entry):
                with draft.open("wb") as output:
                    shutil.copyfileobj(source, output)
                move(draft, target)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"cannot unpack {name}: {one_line(error)}") from error
    draft.write_text(json.dumps(entries), encoding="utf-8")
    os.replace(draft, _listing(parts, work))
    for piece in {whole, *pieces}:
        piece.unlink()


def _listing(parts: list[HubFile], work: Path) -> Path:
    return work / f"{parts[0].key}.json"
