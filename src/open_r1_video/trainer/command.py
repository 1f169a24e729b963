"""A training command: parse, check, load the rows, build the trainer, train, save."""

from collections.abc import Sequence
from typing import Any

from open_r1_video import cli
from open_r1_video.data.dataset import SampleSet
from open_r1_video.errors import UserError
from open_r1_video.models.loading import load_family
from open_r1_video.settings.fields import listed
from open_r1_video.trainer import preemption
from open_r1_video.trainer.base import VideoTrainer
from open_r1_video.trainer.checkpoints import find_resume
from open_r1_video.trainer.config import RunConfig
from open_r1_video.trainer.dry_run import dry_run
from open_r1_video.trainer.failures import explaining_out_of_memory


def train(kind: type[VideoTrainer], argv: Sequence[str] | None, description: str | None) -> None:
    args = kind.config_class(**cli.parse_settings(kind.config_class, argv, description))
    if not args.model_name_or_path:
        raise UserError("--model_name_or_path is required")
    if not args.dry_run:
        find_resume(args, args.resume_from_checkpoint)
    data, held_out = kind.load_data(args)
    family = load_family(args.model_name_or_path, needs_weights=not args.dry_run)
    kind.check(args, family)
    if args.process_index == 0:
        print(banner(args, data, held_out), flush=True)
        if args.dry_run:
            print(dry_run(args, kind.make_builder(args, family), data))
    if args.dry_run:
        return

    with preemption.listening(), explaining_out_of_memory(args):
        datasets: dict[str, Any] = {"train_dataset": data, "eval_dataset": held_out}
        trainer = kind(args.model_name_or_path, args=args, **datasets, processing_class=family.processor)
        try:
            trainer.train()
        except preemption.Preempted as stop:
            trainer.accelerator.end_training()
            preemption.leave(stop)
        trainer.save_model()
    if args.process_index == 0:
        print(f"The model is in {args.output_dir}")
        if best := trainer.state.best_model_checkpoint:
            name, value = args.best_metric[0], trainer.state.best_metric
            shown = f"{value:.1%}" if name == "accuracy" else f"{value:.3g}"
            print(f"The best checkpoint, with a held-out {name} of {shown}, is {best}")
    trainer.accelerator.end_training()


def banner(args: RunConfig, data: SampleSet, held_out: SampleSet | None) -> str:
    lines = {
        "Model": args.model_name_or_path,
        "Dataset": ", ".join(listed(args.jsonl_path)) or args.dataset_name,
        "Output": args.output_dir,
        **args.headlines(),
        "Samples": f"{len(data)} loaded, {len(data.skipped)} skipped",
        "Evaluation": f"{len(held_out)} rows" if held_out else "none (--eval_ratio shows whether the run is working)",
    }
    rule = "=" * 60
    title = f"{args.method} Training Configuration"
    return "\n".join([rule, title, rule, *(f"{name}: {value}" for name, value in lines.items()), rule])
