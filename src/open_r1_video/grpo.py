"""Train a video-language model by group relative policy optimisation."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])
if __name__ == "__main__":  # before the imports, which take seconds
    from open_r1_video.cli import answer_help

    sys.argv[1:] = answer_help(Path(__file__).stem, sys.argv[1:])

from open_r1_video import cli
from open_r1_video.engine import command
from open_r1_video.trainer.grpo_trainer import GRPOTrainer


def main(argv: Sequence[str] | None = None) -> None:
    command.train(GRPOTrainer, argv, __doc__)


if __name__ == "__main__":
    cli.run(main)
