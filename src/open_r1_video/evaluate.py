"""Measure the accuracy of a checkpoint, a LoRA adapter or a served model, with the prompts that it was trained on."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from open_r1_video import cli
from open_r1_video.data.dataset import SKIPPED_FILE, SampleSet, Skip, load_sources
from open_r1_video.data.formats.files import write_lines
from open_r1_video.data.sources import open_sources
from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation import statistics
from open_r1_video.evaluation.collecting import Results, collect, rank
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.local import LocalModel
from open_r1_video.evaluation.predictions import PREDICTIONS_FILE, read_predictions, regrade
from open_r1_video.evaluation.served import ServedModel
from open_r1_video.evaluation.views import EVERYTHING, STUDENT, views
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.settings.fields import listed


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    given = cli.parse_settings(EvaluateConfig, argv, __doc__)
    args = EvaluateConfig.of(given)
    others = [(place, read_predictions(place, "score")) for place in listed(args.compare)]
    if args.only_compares:
        comparison = compare(*others)
        if "output_dir" in given:
            (make_folder(args) / "comparison.json").write_text(json.dumps(comparison, indent=2), encoding="utf-8")
        return comparison

    sources = open_sources(
        args, args.jsonl_path, replace(args, **EVERYTHING), args.prompt_template, args.teacher_context_field
    )
    data = load_sources(sources, for_grading=True, with_context=args.teacher_gap, with_media=not args.predictions)
    data.require_usable(args.max_skipped_ratio)
    data.keep_random(args.max_eval_samples, args.seed)
    if args.teacher_gap and not any(sample.has_context for sample in data.samples):
        raise UserError("--teacher_gap needs rows with context for the teacher, and these have none")
    if args.predictions:
        results: Results = {STUDENT: [*regrade(args.predictions, data, bool(args.max_eval_samples))]}
        make_folder(args)
    else:
        model = ServedModel(args) if args.api_base else LocalModel(args)
        make_folder(args)
        for warning in data.warnings:
            notify(f"Warning: {warning}")
        results = collect(model, views(data.samples, args) if args.teacher_gap else {STUDENT: data.samples}, args)
    return write_results(results, data, args, others) if rank() == 0 else {}


def make_folder(args: EvaluateConfig) -> Path:
    output = Path(args.output_dir)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to --output_dir {output}: {error.strerror}") from None
    return output


def write_results(results: Results, data: SampleSet, args: EvaluateConfig, others: list[Any]) -> dict[str, Any]:
    output = Path(args.output_dir)
    graded = {name: [line for line in lines if not isinstance(line, Skip)] for name, lines in results.items()}
    data.skipped += [line for line in results[STUDENT] if isinstance(line, Skip)]
    ours, original = output / PREDICTIONS_FILE, output / "predictions.before_regrading.jsonl"
    if (
        args.predictions
        and Path(args.predictions).resolve() in (ours.resolve(), output.resolve())
        and not original.exists()
    ):
        ours.rename(original)
    for name, lines in graded.items():
        write_lines(output / (PREDICTIONS_FILE if name == STUDENT else f"predictions_{name}.jsonl"), lines)
    # In a training run's own folder, that name is taken.
    skipped_file = output / (f"eval_{SKIPPED_FILE}" if (output / CONFIG_FILE).exists() else SKIPPED_FILE)
    write_lines(skipped_file, (skip.record() for skip in data.skipped))
    lines = graded[STUDENT]
    if not lines or len(data.skipped) > data.skip_limit(args.max_skipped_ratio):
        (output / "summary.json").unlink(missing_ok=True)  # an earlier run's
        raise UserError(
            f"{len(data.skipped)} of {data.rows} rows were skipped, such as {data.skipped[-1]}; see {skipped_file}"
        )

    summary = {
        **statistics.accuracy(lines),
        "skipped": len(data.skipped),
        "unanswered": fmean(line["prediction"] is None for line in lines),
        **{name: fmean(line[name] for line in lines) for name in ("truncated", "forced")},
        "by_category": statistics.by("category", lines),
        "by_file": statistics.by("file", lines),
    }
    print(f"Accuracy {_accuracy(summary)}; {len(data.skipped)} skipped. See {output}")
    print(", ".join(f"{summary[name]:.1%} {name}" for name in ("unanswered", "truncated", "forced")))
    for groups in (groups for groups in (summary["by_file"], summary["by_category"]) if len(groups) > 1):
        print(*(f"  {name}: {_accuracy(group)}" for name, group in groups.items()), sep="\n")
    if summary["unanswered"] > 0.05 and summary["truncated"] > 0.05 and not args.force_answer:
        print("Many replies ran out of tokens: raise --max_completion_length, or use --force_answer true.")
    if args.teacher_gap:
        summary["teacher_gap"] = {}
        for name, own in ((name, own) for name, own in graded.items() if own):
            gap = statistics.paired(lines, own) if name != STUDENT else None
            summary["teacher_gap"][name] = found = {**statistics.accuracy(own), "gap": gap}
            print(f"{name}: {_accuracy(found)}" + (f"; against the student {_difference(gap)}" if gap else ""))
    try:
        if others:
            summary["comparison"] = compare(others[0], (str(output), lines))
    finally:
        (output / "summary.json").write_text(
            json.dumps({**summary, "settings": vars(args)}, indent=2), encoding="utf-8"
        )
    return summary


def compare(first: tuple[str, Any], second: tuple[str, Any]) -> dict[str, Any]:
    found = statistics.paired(first[1], second[1])
    if found is None:
        raise UserError(f"{first[0]} and {second[0]} have no id in common")
    answers = {str(line["id"]): line.get("answer") for line in first[1]}
    for line in second[1]:
        if None not in (pair := (answers.get(str(line["id"])), line.get("answer"))) and pair[0] != pair[1]:
            raise UserError(f"{first[0]} and {second[0]} are about other data: id {line['id']} has two answers")
    print(f"{second[0]} against {first[0]}: {_difference(found)} on {found['rows']} shared rows")
    print(f"{found['better']} better, {found['worse']} worse, {found['unpaired']} in only one of the runs")
    return {"baseline": first[0], "run": second[0], **found}


def _accuracy(found: dict[str, Any]) -> str:
    return "{:.1%} (95% interval {:.1%} to {:.1%}) on {} rows".format(
        found["accuracy"], *found["interval"], found["rows"]
    )


def _difference(found: dict[str, Any]) -> str:
    return "{:+.1%} (95% interval {:+.1%} to {:+.1%})".format(found["difference"], *found["interval"])


if __name__ == "__main__":
    cli.run(main)
