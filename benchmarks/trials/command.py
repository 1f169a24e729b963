"""The flags that every study takes, and the files that it writes."""

import argparse
import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from open_r1_video import cli, outputs
from open_r1_video.errors import UserError, require_at_least, require_positive
from open_r1_video.trainer import GRPOConfig
from trials import plots, tables
from trials.plan import Plan, Runner, Study

SMALL_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
_SET_FOR_EACH_RUN = (
    *("jsonl_path", "eval_jsonl_path", "eval_ratio", "output_dir", "resume_from_checkpoint", "seed", "deepspeed"),
    *("teacher", "distillation_weight", "num_generations", "rows_per_step", "gradient_accumulation_steps"),
)


def make_parser(description: str, methods: Collection[str], **defaults: Any) -> argparse.ArgumentParser:
    """`defaults` has the study's `work` and `learning_rate`, and `seconds` or else the three numbers of steps."""
    parser = argparse.ArgumentParser(
        description=description, allow_abbrev=False, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, jobs = parser.add_argument, torch.cuda.device_count() or min(len(os.sched_getaffinity(0)), 4)
    add("--work", type=Path, help="Where the runs and results go.")
    add("--model_name_or_path", default=SMALL_MODEL, help="The model's folder or Hub id.")
    add("--methods", nargs="+", default=list(methods), choices=list(methods), help="What to compare.")
    add("--seeds", type=int, default=3, help="Runs of each method.")
    add("--replies", type=int, default=4, help="Rollouts, or SFT targets, in a step of every method.")
    add("--group", type=int, default=4, help="GRPO's rollouts for one row.")
    if "seconds" in defaults:
        add("--seconds", type=float, help="Of training, in each run.")
    else:
        add("--max_steps", type=int, help="The end of a run that has not stopped by itself.")
        add("--search_steps", type=int, help="Steps for each learning rate that is tried.")
        add("--eval_steps", type=int, help="Evaluations come at 1, 2, 3, 4, 6, 8, 12, ... times this step.")
    add("--learning_rate", type=float, help="Where the search starts.")
    add("--max_rates", type=int, default=5, help="Learning rates tried for a method, at most.")
    add("--jobs", type=int, default=jobs, help="Runs at a time.")
    parser.set_defaults(**defaults)
    return parser


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, fixed: Collection[str] = ()
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The study's flags, and the trainers' settings from all other flags. Those that are `fixed` are refused."""
    args, rest = parser.parse_known_args(argv)
    settings = cli.parse_settings(GRPOConfig, rest, None)
    require_at_least(args, 1, "seeds", "replies", "max_rates", "jobs")
    require_positive(args, *(["seconds"] if "seconds" in args else ["max_steps", "search_steps", "eval_steps"]))
    require_at_least(args, 2, "group")
    if args.learning_rate is not None:
        require_positive(args, "learning_rate")
    if args.replies % args.group:
        raise UserError(f"--replies {args.replies} must be a multiple of --group {args.group}")
    if taken := [name for name in (*_SET_FOR_EACH_RUN, *fixed) if name in settings]:
        raise UserError(f"the study sets {taken[0]} itself, for each run")
    args.work = args.work.resolve()
    return args, settings


def plan_of(args: argparse.Namespace) -> Plan:
    return Plan(**{each.name: getattr(args, each.name) for each in dataclasses.fields(Plan) if each.name in args})


def run(study: Study, args: argparse.Namespace) -> None:
    runner, names = Runner(study, plan_of(args), args.work, args.jobs), []
    for part in study.parts or [args.methods]:
        if added := [name for name in part if name in args.methods]:
            names += added
            results = runner.results(names)
            outputs.write_json(args.work / "results.json", results, overwrite=True)
            outputs.write_text(args.work / "results.md", tables.markdown(results), overwrite=True)
            plots.draw(results, args.work / "curves.png")
    print(f"{tables.markdown(results)}\nThe curves are in {args.work / 'curves.png'}")
