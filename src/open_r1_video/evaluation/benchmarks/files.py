"""Finding a benchmark's files on this machine, and fetching from the Hub what is not there."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

import yaml
from huggingface_hub import constants, metadata_load

from open_r1_video.data.download.local_copy import LocalCopy, Paths
from open_r1_video.errors import UserError, notify, one_line
from open_r1_video.evaluation.benchmarks.catalog import plain
from open_r1_video.evaluation.benchmarks.entry import Benchmark

CARD = "README.md"
_TABLES = (".parquet", ".jsonl", ".json", ".csv")  # the first kind that is there is taken
_SPLIT_WORDS = {"validation": {"validation", "val"}}


def open_copy(benchmark: Benchmark, folder: str, parent: str | None) -> LocalCopy:
    """`folder` if it is given. Otherwise the one in `parent` that is named like the benchmark, however it is spelt."""
    if not folder:
        root = Path(parent or Path(constants.HF_HOME, "benchmarks")).expanduser()
        names = plain(benchmark.title), plain(benchmark.repo.rpartition("/")[2])
        existing = sorted(path for path in root.glob("*") if path.is_dir() and plain(path.name) in names)
        folder = str(existing[0] if existing else root / plain(benchmark.title))
    elif not Path(folder).expanduser().is_dir():
        raise UserError(f"--benchmark gives {folder} for {benchmark.title}, which is not a folder")
    return LocalCopy(Path(folder).expanduser().absolute(), benchmark.repo, benchmark.revision)


def find_tables(benchmark: Benchmark, copy: LocalCopy) -> dict[str, list[Path]]:
    """Each part's files of rows."""
    found = _tables(benchmark, copy, _local_tables(copy.folder))
    if not all(found.values()) and benchmark.repo:
        try:
            copy.fetch_files({CARD} & copy.hub_files.keys())
            found = _tables(benchmark, copy, copy.hub_files)
            copy.fetch_files([path for paths in found.values() for path in paths])
        except UserError as error:
            raise UserError(f"{_lacking(benchmark, copy, found)}, and {error}") from error
    if not all(found.values()):
        elsewhere = f", nor in {benchmark.repo}" if benchmark.repo else ". It is not on the Hub: see docs/benchmarks.md"
        raise UserError(_lacking(benchmark, copy, found) + elsewhere)
    return {part: [copy.folder / path for path in paths] for part, paths in found.items()}


def find_media(copy: LocalCopy, wanted: Sequence[Paths], every: Sequence[Paths], kind: str = "videos") -> None:
    """Fetch those that are missing. `every` has the other rows' too, and tells whether the user brought a copy."""
    if not copy.repo or all(map(copy.has, wanted)):
        return
    has_some = any(map(copy.has, every))
    if has_some and not copy.has_fetched(kind):  # a few lost videos must not cost a download of all
        return
    try:
        copy.hub_files  # noqa: B018
    except UserError as error:
        if not has_some:
            raise UserError(f"{copy.folder} lacks {wanted[0][0]} and the like, and {error}") from error
        notify(f"Warning: {error}. Going on with the files in {copy.folder}.")
        return
    copy.fetch_media(kind, wanted, lambda archive: ("subtitle" in archive.lower()) == (kind == "subtitles"))


def _lacking(benchmark: Benchmark, copy: LocalCopy, found: dict[str, list[str]]) -> str:
    part = next((f"config {name}, " for name, paths in found.items() if name and not paths), "")
    return f"{benchmark.title}'s rows ({part}split {benchmark.split}) are not in {copy.folder}"


def _local_tables(folder: Path) -> list[str]:
    patterns = [f"{levels}*{kind}" for levels in ("", "*/", "*/*/") for kind in _TABLES]
    return [path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)]


def _tables(benchmark: Benchmark, copy: LocalCopy, paths: Collection[str]) -> dict[str, list[str]]:
    """As the dataset's card says, or else by their names."""
    tables = sorted(path for path in paths if path.endswith(_TABLES) and not path.startswith((".", "subtitle")))
    found = {}
    for name, _ in benchmark.parts:
        if patterns := _card_patterns(copy.folder / CARD, name, benchmark.split):
            matches = [fnmatch.filter(tables, pattern) for pattern in patterns]
            chosen = [path for each in matches for path in each] if all(matches) else []
        else:
            chosen = _by_name(tables, name, benchmark.split)
        found[name] = chosen if _has_every_shard(chosen) else []
    return found


def _card_patterns(card: Path, config: str, split: str) -> list[str]:
    try:
        configs = ((card.is_file() and metadata_load(card)) or {}).get("configs", [])
        names = [each["config_name"] for each in configs]
        name = config or (names[0] if len(names) == 1 else "default")
        files = configs[names.index(name)].get("data_files", []) if name in names else []
        patterns = []
        for each in [files] if isinstance(files, str) else files:
            if isinstance(each, str):
                patterns.append(each)
            elif each["split"] == split:
                patterns += [each["path"]] if isinstance(each["path"], str) else each["path"]
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"cannot read the configs in {card}: {one_line(error)}") from None
    return patterns


def _by_name(tables: Sequence[str], config: str, split: str) -> list[str]:
    """Those that are named after the config, or in its folder. Without one, those named after the split."""

    def is_of_split(path: str) -> bool:
        return not _SPLIT_WORDS.get(split, {split}).isdisjoint(re.split(r"[\W_]+", path.lower()))

    if config:
        named = [path for path in tables if config in PurePosixPath(path).with_suffix("").parts]
        named = list(filter(is_of_split, named)) or named
    else:
        named = [path for path in tables if is_of_split(path) and not PurePosixPath(path).name.startswith("gsub")]
    return next((same for kind in _TABLES if (same := [path for path in named if path.endswith(kind)])), [])


def _has_every_shard(paths: Sequence[str]) -> bool:
    """An interrupted download must not pass for a smaller benchmark."""
    return all(len(paths) >= int(match[1]) for path in paths if (match := re.search(r"-\d{5}-of-(\d{5})", path)))
