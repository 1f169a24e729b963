"""A Hub dataset's files, fetched so that an interrupted one goes on from its last byte.

`hf_hub_download` starts such a file again, which for an archive of videos can cost hours.
"""

import hashlib
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from open_r1_video.errors import UserError, one_line

_TRIES = 4


class HubFile(NamedTuple):
    path: str
    size: int
    url: str
    sha256: str | None  # the Hub gives it for large files
    version: str

    @property
    def key(self) -> str:
        """A file name for this version of it."""
        return hashlib.sha256(f"{self.path} {self.version}".encode()).hexdigest()[:24]


def list_files(repo: str, revision: str) -> list[HubFile]:
    where = {"repo_type": "dataset", "revision": revision}
    try:
        entries = list(HfApi().list_repo_tree(repo, recursive=True, repo_type="dataset", revision=revision))
    except Exception as error:
        raise UserError(f"cannot list {repo} at {constants.ENDPOINT}: {one_line(error)}") from error
    return [
        HubFile(e.path, e.size, hf_hub_url(repo, e.path, **where), e.lfs.sha256 if e.lfs else None, e.blob_id)
        for e in entries
        if isinstance(e, RepoFile)
    ]


def fetch(file: HubFile, folder: Path) -> Path:
    """The whole file, checked, under a name of its own in `folder`."""
    part = folder / f"{file.key}.part"
    part.touch()
    failures = 0
    while (had := part.stat().st_size) < file.size:
        problem = "the server sent too little"
        try:
            _append(file, part, had)
        except OSError:  # the disk, not the network
            raise
        except Exception as error:
            problem = one_line(error)
        failures = 0 if part.stat().st_size > had else failures + 1
        if failures == _TRIES:
            raise UserError(f"cannot fetch {file.path}: {problem}. Run the same command again to go on")
        time.sleep(failures / 2)
    with part.open("rb") as data:
        digest = file.sha256 and hashlib.file_digest(data, "sha256").hexdigest()
    if part.stat().st_size != file.size or digest != file.sha256:
        part.unlink()
        raise UserError(f"{file.path} arrived damaged and was deleted. Run the same command again")
    return part


def _append(file: HubFile, part: Path, start: int) -> None:
    headers = {**build_hf_headers(), "Accept-Encoding": "identity", **({"Range": f"bytes={start}-"} if start else {})}
    with get_session().stream("GET", file.url, headers=headers, follow_redirects=True, timeout=60) as response:
        response.raise_for_status()
        start = start if response.status_code == 206 else 0  # a mirror may ignore the range
        bar = tqdm(desc=file.path, total=file.size, initial=start, unit="B", unit_scale=True, leave=False)
        with bar, part.open("ab" if start else "wb") as output:
            for chunk in response.iter_bytes():
                bar.update(output.write(chunk))
