"""Write one HTML file of training runs' curves and rollouts, or of evaluations' scores and changed answers."""

import hashlib
import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])
if __name__ == "__main__":  # before the imports, which take seconds
    from open_r1_video.cli import answer_help

    sys.argv[1:] = answer_help(Path(__file__).stem, sys.argv[1:])

from open_r1_video import cli, outputs
from open_r1_video.errors import UserError, require_at_least
from open_r1_video.evaluation import report_section
from open_r1_video.flags import Parser
from open_r1_video.runs import swanlab_local
from open_r1_video.runs.files import METRICS_FILE
from open_r1_video.runs.page import Section, render
from open_r1_video.runs.reading import named, read_runs
from open_r1_video.settings.fields import setting

_PAGE_BYTES = 9_500_000  # under the 10 MB that mail and chat accept
_HEAD_BYTES = 65536  # of a page, with its title among them


@dataclass
class ReportConfig:
    output: str | None = setting(None, "The file to write; by default report.html in the first folder.")
    max_rollouts: int = setting(
        400, "Rollouts of each run, or changed answers; 0 is all. Unless this is given, the page stays under 10 MB."
    )
    swanlab: bool = setting(False, "Also put the runs' curves and settings into one local SwanLab dashboard.")


def main(argv: Sequence[str] | None = None) -> Path:
    parser = Parser([ReportConfig], __doc__)
    parser.add_argument(
        "runs", metavar="RUN_DIR", nargs="+", type=Path, help="A run, an evaluation, or a folder of them."
    )
    given = vars(cli.parse_arguments(parser, argv))
    places: list[Path] = given.pop("runs")
    args = ReportConfig(**given)
    require_at_least(args, 0, "max_rollouts")
    output = Path(args.output or places[0] / "report.html")
    if empty := [place for place in places if not folders_in(place)]:
        raise UserError(f"{empty[0]} holds no run or evaluation: it has no {METRICS_FILE} or predictions.jsonl")
    folders = [folder for place in places for folder in folders_in(place)]
    page = page_of(folders, args.max_rollouts, math.inf if "max_rollouts" in given else _PAGE_BYTES, digest_of(places))
    try:
        with outputs.writing(output, overwrite=may_replace(output, places)) as draft, draft.open("wb") as file:
            file.writelines(piece.encode(errors="replace") for piece in page)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another place with --output") from None
    print(f"The report is {output}")
    if args.swanlab:
        runs = read_runs([folder for folder in folders if (folder / METRICS_FILE).is_file()])
        swanlab_local.write_dashboard(runs, dashboard := output.with_suffix(".swanlog"))
        print(f"To open the dashboard: swanlab watch {shlex.quote(str(dashboard))}")
    return output


def folders_in(place: Path) -> list[Path]:
    """The run or evaluation that `place` is, or else those that it holds, at any depth."""
    if (place / METRICS_FILE).is_file() or report_section.is_evaluation(place):
        return [place]
    inner = [each for each in sorted(place.glob("*/")) if each.is_dir() and not each.is_symlink()]
    return [folder for each in inner if not each.name.startswith((".", "kept-")) for folder in folders_in(each)]


def may_replace(output: Path, folders: Sequence[Path]) -> bool:
    """A report on the same folders is brought up to date, one on others is kept, and any other file is refused."""
    if not output.is_file():
        return False
    with output.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    if head and not (head.startswith("<!doctype html>") and " · open-r1-video</title>" in head):
        raise UserError(f"{output} is already there, and is not a report: give another name with --output")
    return digest_of(folders) in head


def digest_of(folders: Sequence[Path]) -> str:
    """Reports are shared, so the page does not hold the paths themselves."""
    return hashlib.sha256(ascii([str(folder.resolve()) for folder in folders]).encode()).hexdigest()


def page_of(folders: Sequence[Path], max_rows: int, max_bytes: float, digest: str) -> Iterator[str]:
    """A folder may hold both a run and an evaluation of its model."""
    trained, evaluations = [], []
    for name, folder in named(folders).items():
        evaluations += report_section.evaluations_in(folder, name)
        if (folder / METRICS_FILE).is_file():
            trained.append(folder)
    share = max_bytes / 2 if trained else max_bytes
    section = report_section.render(evaluations, max_rows, share) if evaluations else ""
    # A quarter of the page at most, as the rollouts follow.
    section += report_section.render_held_out(named(trained), max_rows, max_bytes / 4)
    names = [each.name for each in evaluations]
    return render(read_runs(trained), max_rows, max_bytes, Section(names, section), digest)


if __name__ == "__main__":
    cli.run(main)
