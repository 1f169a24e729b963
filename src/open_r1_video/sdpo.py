"""Train a video-language model by on-policy self-distillation."""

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
from open_r1_video.trainer.sdpo_trainer import SDPOConfig, SDPOTrainer


def main(argv: Sequence[str] | None = None) -> None:
    args = command.parse(SDPOConfig, argv, __doc__)
    rows, held_out = SDPOTrainer.load_data(args)
    checked = command.announce(SDPOTrainer, args, rows, held_out)
    if args.dry_run:
        return
    with command.running(args):
        model = str(args.model_name_or_path)
        trainer = SDPOTrainer(model, args=args, train_dataset=rows, eval_dataset=held_out, checked=checked)
        with trainer.session():
            trainer.train()
            trainer.save_model()
    command.finish(trainer)


if __name__ == "__main__":
    cli.run(main)
