"""Finding a benchmark's files on this machine, and fetching from the Hub what is not there."""

import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

import yaml
from huggingface_hub import constants, metadata_load

from open_r1_video.data.download.local_copy import LocalCopy, Paths
from open_r1_video.data.formats.files import read_rows
from open_r1_video.data.formats.rows import Row
from open_r1_video.errors import UserError, notify, one_line
from open_r1_video.evaluation.benchmarks.catalog import plain
from open_r1_video.evaluation.benchmarks.entry import Benchmark

CARD = "README.md"
_TABLES = (".parquet", ".jsonl", ".json", ".csv")  # the first kind that is there is taken
_NO_ROWS = ("gsub", "frame2time", "upbd")  # NExT-GQA keeps gsub_test.json and so on beside test.csv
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


def read_tables(benchmark: Benchmark, copy: LocalCopy, allow_partial: bool) -> dict[str, list[Row]]:
    """Each part's rows. The Hub is asked only if the folder lacks a part, or has fewer rows than were published."""
    found = _tables(benchmark, copy, _local_tables(copy.folder))
    rows, hub_problem = _read(copy, found), ""
    if benchmark.repo and _count(rows) < benchmark.published_rows:
        try:
            copy.fetch_files({CARD} & copy.hub_files.keys())
            found = _tables(benchmark, copy, copy.hub_files)
            copy.fetch_files([path for paths in found.values() for path in paths])
        except UserError as error:
            hub_problem = f", and {error}"
        else:
            rows = _read(copy, found) or rows
    if not rows:
        elsewhere = f", nor in {benchmark.repo}" if benchmark.repo else ". It is not on the Hub: see docs/evaluating.md"
        raise UserError(_lacking(benchmark, copy, found) + (hub_problem or elsewhere))
    if (count := _count(rows)) != benchmark.published_rows:
        problem = f"{copy.folder} has {count:,} rows of {benchmark.title}, not its {benchmark.published_rows:,}"
        if not allow_partial:
            raise UserError(
                f"{problem}{hub_problem}. Get its published files of rows, or ask for a partial score with "
                f"--max_eval_samples {min(count, benchmark.published_rows - 1)}"
            )
        notify(f"Warning: {problem}{hub_problem}. The score is partial.")
    return rows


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


def _read(copy: LocalCopy, found: dict[str, list[str]]) -> dict[str, list[Row]]:
    """Nothing, unless every part has its files."""
    if not all(found.values()):
        return {}
    return {part: [row for path in paths for row in read_rows(copy.folder / path)] for part, paths in found.items()}


def _count(rows: dict[str, list[Row]]) -> int:
    return sum(map(len, rows.values()))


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
    """Those that are named after the config, or in its folder. Without one, those named after the split.

    `test.csv` wins over `notes_test.json`.
    """
    split_words = _SPLIT_WORDS.get(split, {split})

    def is_of_split(path: str) -> bool:
        return not split_words.isdisjoint(re.split(r"[\W_]+", path.lower()))

    if config:
        named = [path for path in tables if config in PurePosixPath(path).with_suffix("").parts]
        named = list(filter(is_of_split, named)) or named
    else:
        named = [path for path in tables if is_of_split(path) and not PurePosixPath(path).name.startswith(_NO_ROWS)]
        named = [path for path in named if PurePosixPath(path).stem.lower() in split_words] or named
    return next((same for kind in _TABLES if (same := [path for path in named if path.endswith(kind)])), [])


def _has_every_shard(paths: Sequence[str]) -> bool:
    """An interrupted download must not pass for a smaller benchmark."""
    return all(len(paths) >= int(match[1]) for path in paths if (match := re.search(r"-\d{5}-of-(\d{5})", path)))
