"""Write one HTML file of training runs' curves and rollouts, or of evaluations' scores and changed answers."""

import hashlib
import math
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
    page = page_of(places, args.max_rollouts, math.inf if "max_rollouts" in given else _PAGE_BYTES)
    try:
        with outputs.writing(output, overwrite=may_replace(output, places)) as draft, draft.open("wb") as file:
            file.writelines(piece.encode(errors="replace") for piece in page)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another place with --output") from None
    print(f"The report is {output}")
    return output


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


def page_of(folders: Sequence[Path], max_rows: int, max_bytes: float) -> Iterator[str]:
    """A folder may hold both a run and an evaluation of its model."""
    trained, evaluations = [], []
    for name, folder in named(folders).items():
        own, is_run = report_section.evaluations_in(folder, name), (folder / METRICS_FILE).is_file()
        if not own and not is_run:
            raise UserError(
                f"{folder} is no run's or evaluation's folder: it has no {METRICS_FILE} or predictions.jsonl"
            )
        evaluations += own
        trained += [folder] * is_run
    share = max_bytes / 2 if trained else max_bytes
    section = report_section.render(evaluations, max_rows, share) if evaluations else ""
    # A quarter of the page at most, as the rollouts follow.
    section += report_section.render_held_out(named(trained), max_rows, max_bytes / 4)
    names = [each.name for each in evaluations]
    return render(read_runs(trained), max_rows, max_bytes, Section(names, section), digest_of(folders))


if __name__ == "__main__":
    cli.run(main)
