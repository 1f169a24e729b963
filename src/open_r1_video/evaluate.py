"""Measure the accuracy of a checkpoint, a LoRA adapter or a served model, with the prompts that it was trained on."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from open_r1_video import cli
from open_r1_video.data.dataset import SampleSet, load_sources
from open_r1_video.data.sources import open_sources
from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation.collecting import Results, collect
from open_r1_video.evaluation.comparison import compare, read_run
from open_r1_video.evaluation.conditions import ALL_SECTIONS, STUDENT, conditions
from open_r1_video.evaluation.config import EvaluateConfig, EvaluateFlags
from open_r1_video.evaluation.local import LocalModel
from open_r1_video.evaluation.predictions import regrade
from open_r1_video.evaluation.ranks import rank
from open_r1_video.evaluation.results import make_folder, write_json, write_results
from open_r1_video.evaluation.self_eval_flags import translate
from open_r1_video.evaluation.served import ServedModel
from open_r1_video.evaluation.statistics import Line
from open_r1_video.settings.fields import listed


def main(argv: Sequence[str] | None = None) -> Line:
    given = translate(cli.parse_settings(EvaluateFlags, argv, __doc__))
    args = EvaluateConfig.of(given)
    others = [read_run(place) for place in listed(args.compare)]
    if args.only_compares:
        comparison = compare(others[0], others[1])
        if "output_dir" in given:
            write_json(make_folder(args) / "comparison.json", comparison)
        return comparison

    data = load_rows(args)
    if args.predictions:
        results: Results = {STUDENT: [*regrade(args.predictions, data, bool(args.max_eval_samples))]}
        make_folder(args)
    else:
        model = ServedModel(args) if args.api_base else LocalModel(args)
        make_folder(args)
        for warning in data.warnings:
            notify(f"Warning: {warning}")
        results = collect(model, conditions(data.samples, args) if args.teacher_gap else {STUDENT: data.samples}, args)
    return write_results(results, data, args, others) if rank() == 0 else {}


def load_rows(args: EvaluateConfig) -> SampleSet:
    sources = open_sources(
        args, args.jsonl_path, replace(args, **ALL_SECTIONS), args.prompt_template, args.teacher_context_field
    )
    data = load_sources(sources, for_grading=True, with_context=args.teacher_gap, with_media=not args.predictions)
    data.require_usable(args.max_skipped_ratio)
    data.keep_random(args.max_eval_samples, args.seed)
    if args.teacher_gap and not any(sample.has_context for sample in data.samples):
        raise UserError("--teacher_gap needs rows with context for the teacher, and these have none")
    return data


if __name__ == "__main__":
    cli.run(main)
