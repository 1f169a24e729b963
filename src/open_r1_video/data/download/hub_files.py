"""A Hub dataset's files, through huggingface_hub's own transfers and with its explanations of a refusal.

`hf_hub_download` starts an interrupted file again. So it is used only for Xet storage, which is fast and has no size
limit. Over plain HTTP its inner `http_get`, which is not public, goes on from the bytes that have arrived.
"""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.file_download import http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers
from tqdm import tqdm

from open_r1_video.data.download.archives import safe_path
from open_r1_video.errors import UserError, one_line


class HubFile(NamedTuple):
    path: str
    size: int
    url: str
    sha256: str | None  # the Hub gives it for large files
    version: str
    xet_source: tuple[str, str] | None = None  # the repository and revision, for a file in Xet storage

    @property
    def key(self) -> str:
        """A file name for this version of it."""
        return hashlib.sha256(f"{self.path} {self.version}".encode()).hexdigest()[:24]


def list_files(repo: str, revision: str) -> list[HubFile]:
    try:
        entries = list(HfApi().list_repo_tree(repo, recursive=True, repo_type="dataset", revision=revision))
    except Exception as error:
        raise UserError(f"cannot list {repo} at {constants.ENDPOINT}: {_explain(error)}") from error
    files = [
        HubFile(
            entry.path,
            entry.size,
            hf_hub_url(repo, entry.path, repo_type="dataset", revision=revision),
            entry.lfs.sha256 if entry.lfs else None,
            entry.blob_id,
            (repo, revision) if entry.xet_hash else None,
        )
        for entry in entries
        if isinstance(entry, RepoFile)
    ]
    if unsafe := [file.path for file in files if not safe_path(file.path)]:
        raise UserError(f"{repo} lists {unsafe[0]!r}, which would land outside the target folder")
    return files


def fetch(file: HubFile, folder: Path) -> Path:
    """The whole file, checked, under a name of its own in `folder`."""
    part = folder / f"{file.key}.part"
    part.touch()
    try:
        if part.stat().st_size < file.size:
            _transfer(file, part)
    except Exception as error:
        raise UserError(f"cannot fetch {file.path}: {_explain(error)}. Run the same command again to go on") from error
    with part.open("rb") as data:
        digest = file.sha256 and hashlib.file_digest(data, "sha256").hexdigest()
    if part.stat().st_size != file.size or digest != file.sha256:
        part.unlink()
        raise UserError(f"{file.path} arrived damaged and was deleted. Run the same command again")
    return part


def move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)


def total_size(files: Iterable[HubFile]) -> str:
    return tqdm.format_sizeof(sum(file.size for file in files), "B")


def _transfer(file: HubFile, part: Path) -> None:
    start = part.stat().st_size
    if file.xet_source and not start and not constants.HF_HUB_DISABLE_XET:
        repo, revision = file.xet_source
        whole = hf_hub_download(repo, file.path, repo_type="dataset", revision=revision, local_dir=part.parent / "xet")
        move(Path(whole), part)
        return
    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    with part.open("ab") as output:
        http_get(
            file.url, output, resume_size=start, headers=headers, expected_size=file.size, displayed_filename=file.path
        )


def _explain(error: Exception) -> str:
    hint = ". Accept its terms on the Hub, then run `hf auth login` or set HF_TOKEN"
    return one_line(error).rstrip(".") + (hint if isinstance(error, GatedRepoError) else "")
