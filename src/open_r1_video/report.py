"""Write a run's curves, warnings and rollouts to one HTML file. Several runs give a comparison."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from open_r1_video import cli
from open_r1_video.errors import UserError, require_at_least
from open_r1_video.runs.page import render
from open_r1_video.runs.reading import read_runs

_PAGE_BYTES = 9_500_000  # under the 10 MB that mail and chat accept


class _AtAnySize(argparse.Action):
    """A number of rollouts that the user names is shown, however large the page becomes."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: object = None) -> None:
        namespace.max_rollouts, namespace.max_bytes = value, math.inf


def main(argv: Sequence[str] | None = None) -> Path:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path, help="An --output_dir, finished or not.")
    parser.add_argument("--output", type=Path, help="By default report.html in the first folder.")
    parser.add_argument(
        "--max_rollouts",
        type=int,
        default=400,
        action=_AtAnySize,
        help="Of each run, evenly spaced; 0 is all. Unless it is given, fewer are shown to keep the page under 10 MB.",
    )
    parser.set_defaults(max_bytes=_PAGE_BYTES)
    args = cli.parse_arguments(parser, argv)
    require_at_least(args, 0, "max_rollouts")
    page = render(read_runs(args.runs), args.max_rollouts, args.max_bytes)
    output: Path = args.output or args.runs[0] / "report.html"
    draft = output.with_name(f"{output.name}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(page)
        os.replace(draft, output)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; choose another place with --output") from None
    print(f"The report is {output}")
    return output


if __name__ == "__main__":
    cli.run(main)
