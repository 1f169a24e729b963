"""Fetch Video-R2's annotations and videos to where the recipes expect them. Run it again to go on after a break."""

import argparse
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tqdm import tqdm

from open_r1_video import cli
from open_r1_video.data.download.archives import ARCHIVE, safe_path
from open_r1_video.data.download.hub_files import HubFile, fetch, list_files, move, total_size
from open_r1_video.data.download.unpacking import WORK_FOLDER, archives_among, known_entries, unpack
from open_r1_video.data.formats.files import read_rows
from open_r1_video.errors import UserError, notify, one_line, require_at_least

REPO = "MBZUAI/Video-R2-Dataset"
MEDIA_FOLDER = "Video-R2"


def main(default_folder: Path, argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="HF_ENDPOINT names a mirror.", allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, default=default_folder)
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--num_rows", type=int, help="Only the videos of the first this many rows of --split.")
    part.add_argument("--annotations_only", action="store_true")
    parser.add_argument("--split", choices=("grpo", "sft"), default="grpo")
    parser.add_argument("--size_only", action="store_true", help="Stop once the videos' size is printed.")
    parser.add_argument("--repo_id", default=REPO)
    parser.add_argument("--revision", default="main")
    args = cli.parse_arguments(parser, argv)
    require_at_least(args, 1, "num_rows")
    try:
        download(args)
    except OSError as error:
        raise UserError(f"cannot write to {args.output_dir}: {one_line(error)}") from error


def download(args: argparse.Namespace) -> None:
    files = list_files(args.repo_id, args.revision)
    annotations = {PurePosixPath(f.path).name: f for f in files if f.path.endswith(("-dataset.json", "-dataset.jsonl"))}
    main_file = next((name for name in annotations if f"-{args.split}-" in name), None)
    if main_file is None:
        raise UserError(f"{args.repo_id} has no video-r2-{args.split}-dataset.json among its {len(files)} files")
    sizes = f"{total_size(files)}; the annotations are {total_size(annotations.values())}"
    print(f"{args.repo_id} has {len(files)} files of {sizes}.")
    store = Store(args.output_dir)
    for name, file in annotations.items():
        store.fetch_loose(file, args.output_dir / name)
    if args.annotations_only:
        print(f"The annotations are in {args.output_dir}")
        return

    rows = {name: [row.value for row in read_rows(args.output_dir / name)] for name in annotations}
    store.known = _media_paths(row for values in rows.values() for row in values)
    chosen = rows[main_file][: args.num_rows]
    store.wanted = _media_paths(chosen) if args.num_rows else None
    store.fetch_media([file for file in files if file not in annotations.values()], args.size_only)
    if args.size_only:
        return
    data_file = args.output_dir / main_file
    if args.num_rows:
        data_file = store.media / f"{args.split}-first-{args.num_rows}.json"
        data_file.write_text(json.dumps([row for row in chosen if isinstance(row, dict)], indent=1), encoding="utf-8")
    if missing := sorted(path for path in store.wanted or store.known if not (store.media / path).is_file()):
        raise UserError(f"all is fetched, but {args.repo_id} lacks {len(missing)} of the videos, such as {missing[0]}")
    print(f"Done. DATA_PATH is {data_file} and VIDEO_BASE_DIR is {store.media}")


@dataclass
class Store:
    """Puts each video at the path by which the rows know it, wherever the repository keeps it."""

    folder: Path
    known: set[PurePosixPath] = field(default_factory=set)
    wanted: set[PurePosixPath] | None = None  # None is everything

    def __post_init__(self) -> None:
        self.media, self.work = self.folder / MEDIA_FOLDER, self.folder / WORK_FOLDER
        self.media.mkdir(parents=True, exist_ok=True)
        self.work.mkdir(exist_ok=True)
        self._sources: dict[PurePosixPath, PurePosixPath] = {}

    def fetch_loose(self, file: HubFile, target: Path) -> None:
        if not self._has(file, target):
            move(fetch(file, self.work), target)

    def fetch_media(self, files: list[HubFile], size_only: bool) -> None:
        loose: dict[PurePosixPath, HubFile] = {}
        archives = archives_among(files)
        for file in sorted(file for file in files if not ARCHIVE.fullmatch(file.path)):
            if (path := self._place(PurePosixPath(file.path), "")) and not self._has(file, self.media / path):
                loose[path] = file
        waiting = [name for name in archives if self._may_help(name, archives[name], loose)]
        # Nothing says which archive holds a video, so those named like a wanted one's folder go first.
        folders = {part for path in self.wanted or () for part in path.parts[:-1]}
        waiting.sort(key=lambda name: -sum(folder in PurePosixPath(name).name for folder in folders))
        planned = [*loose.values(), *(part for name in waiting for part in archives[name])]
        bound = "at most " if waiting and self.wanted is not None else ""
        free = tqdm.format_sizeof(shutil.disk_usage(self.folder).free, "B")
        print(f"To fetch: {bound}{total_size(planned)} in {len(planned)} files. The disk has {free} free.", flush=True)
        if size_only:
            return
        with tqdm(total=sum(file.size for file in planned), desc="All files", unit="B", unit_scale=True) as bar:
            for path, file in loose.items():
                self.fetch_loose(file, self.media / path)
                bar.update(file.size)
            for name in waiting:
                if self._may_help(name, archives[name], ()):
                    self._unpack(name, archives[name])
                bar.update(sum(part.size for part in archives[name]))

    def _may_help(self, name: str, parts: list[HubFile], coming: Iterable[PurePosixPath]) -> bool:
        if (entries := known_entries(parts, self.work)) is not None:
            paths = {self._place(entry, name) for entry in entries}
        elif self.wanted is None:
            return True
        else:
            paths = set(self.wanted - set(coming))
        return any(path and not (self.media / path).is_file() for path in paths)

    def _unpack(self, name: str, parts: list[HubFile]) -> None:
        unpack(name, parts, self.work, lambda entry: self.media / path if (path := self._place(entry, name)) else None)

    def _place(self, entry: PurePosixPath, archive: str) -> PurePosixPath | None:
        """Where a file goes, or None if it is not wanted. The longest ending of its path that a row names wins."""
        match = ARCHIVE.fullmatch(archive)
        stem = PurePosixPath(match[1] if match else "")
        forms = [(stem.parent / entry).parts, (stem / entry).parts]
        endings = [PurePosixPath(*parts[at:]) for parts in forms for at in range(len(parts))]
        path = max((each for each in endings if each in self.known), key=lambda each: len(each.parts), default=None)
        if path and self._sources.setdefault(path, entry) != entry:
            raise UserError(f"cannot tell whether the rows' {path} is {self._sources[path]} or {entry}")
        if self.wanted is None:
            return path or stem.parent / entry
        return path if path in self.wanted else None

    def _has(self, file: HubFile, target: Path) -> bool:
        return target.is_file() and target.stat().st_size == file.size


def _media_paths(rows: Iterable[object]) -> set[PurePosixPath]:
    names = {
        row.get(key)
        for row in rows
        if isinstance(row, dict)
        for key in ("video", "image")
        if isinstance(row.get(key), str)
    }
    paths = {name: safe_path(str(name)) for name in names if name}
    if outside := sorted(str(name) for name, path in paths.items() if path is None):
        notify(f"Warning: {len(outside)} videos lie outside the dataset's folder, such as {outside[0]!r}.")
    return {path for path in paths.values() if path}
