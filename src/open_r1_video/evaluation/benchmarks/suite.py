"""Several benchmarks in one command. Each is an evaluation in a folder of its own, and one table sums them up."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from open_r1_video.data.dataset import SampleSet
from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation import recorded
from open_r1_video.evaluation.benchmarks.catalog import BENCHMARKS, parse_benchmarks
from open_r1_video.evaluation.benchmarks.entry import Benchmark
from open_r1_video.evaluation.benchmarks.files import open_copy
from open_r1_video.evaluation.benchmarks.rows import load_benchmark
from open_r1_video.evaluation.benchmarks.scores import table
from open_r1_video.evaluation.comparison import compare, read_run
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.predictions import PREDICTIONS_FILE
from open_r1_video.evaluation.ranks import rank_zero_first
from open_r1_video.evaluation.results import make_folder, write_json
from open_r1_video.evaluation.statistics import Line
from open_r1_video.settings.fields import listed

TABLE_FILE = "table.md"


def prepare(args: EvaluateConfig) -> list[tuple[str, Benchmark, SampleSet, EvaluateConfig]]:
    """Every benchmark's rows and settings. All are checked now, as the last may not run for hours."""
    folders = parse_benchmarks(listed(args.benchmark))
    settings = {name: _settings_for(name, args, len(folders) == 1) for name in folders}
    if args.compare and not any(each.compare for each in settings.values()):
        raise UserError(f"--compare {listed(args.compare)[0]} has no scores for {' or '.join(folders)}")
    if args.judge_api_base and not any(BENCHMARKS[name].judge_rows for name in folders):
        notify("Warning: --judge_api_base has no effect, as these benchmarks' rules have no judge.")
    make_folder(args)
    prepared = []
    with rank_zero_first():
        for name, folder in folders.items():
            benchmark = BENCHMARKS[name]
            copy = open_copy(benchmark, folder, args.benchmark_dir)
            prepared.append((name, benchmark, load_benchmark(name, benchmark, copy, settings[name]), settings[name]))
    return prepared


def _settings_for(name: str, args: EvaluateConfig, is_alone: bool) -> EvaluateConfig:
    def inside(place: str | None) -> str | None:
        """A run's folder for this benchmark. With no other benchmark, the place may be that itself, or a file."""
        if place and Path(place, name, PREDICTIONS_FILE).is_file():
            return str(Path(place, name))
        return place if place and is_alone and not benchmarks_in(place) else None

    is_submission = args.submission or not BENCHMARKS[name].has_answers
    given_baseline = next(iter(listed(args.compare)), None)
    baseline, predictions = None if is_submission else inside(given_baseline), inside(args.predictions)
    if given_baseline and not baseline and not is_alone:
        notify(f"Warning: {given_baseline} has no scores for {name}, which is therefore not compared.")
    if args.predictions and not predictions:
        raise UserError(f"--predictions {args.predictions} has no {name}/{PREDICTIONS_FILE}")
    own = {"compare": baseline, "predictions": predictions, "submission": is_submission}
    return replace(args, benchmark=name, output_dir=str(Path(args.output_dir, name)), **own)  # type: ignore[arg-type]


def write_table(summaries: Mapping[str, Line], args: EvaluateConfig) -> Line:
    results = {name: _result(summary, args.max_eval_samples) for name, summary in summaries.items()}
    for name, summary in summaries.items():
        if comparison := summary.get("comparison"):
            results[name] |= _against(comparison, results[name]["score"])
    output = Path(args.output_dir)
    write_json(output / recorded.SUMMARY_FILE, {"benchmarks": results, "settings": vars(args)})
    (output / TABLE_FILE).write_text(table(results) + "\n", encoding="utf-8")
    print(f"\n{table(results)}\nSee {output}")
    return {"benchmarks": results}


def benchmarks_in(place: str) -> list[str]:
    """Those that a run's folder has predictions for."""
    return [name for name in BENCHMARKS if Path(place, name, PREDICTIONS_FILE).is_file()]


def compare_suites(first: str, second: str) -> Line:
    names = [name for name in benchmarks_in(second) if name in benchmarks_in(first) and BENCHMARKS[name].has_answers]
    if not names:
        raise UserError(f"{first} and {second} have no benchmark in common")
    results, comparisons = {}, {}
    for name in names:
        before, after = str(Path(first, name)), str(Path(second, name))
        comparisons[name] = compare(read_run(before), read_run(after))
        summary = recorded.read_summary(after)
        if "benchmark" in summary:  # a run that failed wrote none
            results[name] = _result(summary, summary["settings"]["max_eval_samples"])
            results[name] |= _against(comparisons[name], results[name]["score"])
    print(f"\n{table(results)}")
    return {"benchmarks": {name: {**results.get(name, {}), "comparison": comparisons[name]} for name in names}}


def _result(summary: Line, limit: int | None) -> Line:
    """A line of the table, with the breakdowns that only summary.json shows."""
    doubts = {
        "a subset": summary["rows"] + summary["skipped"] == limit,
        "skipped rows are left out": summary["skipped"],
        "the judge failed on some rows": summary.get("judge_failures"),
        "no answers: see submission.json": "submission" in summary,
    }
    counts = {name: summary[name] for name in ("rows", "skipped", "unanswered")}
    return {**summary.get("benchmark", {}), **counts, "note": "; ".join(note for note in doubts if doubts[note])}


def _against(comparison: Line, score: float) -> Line:
    """The baseline's own score, and the change from it if both are about the same rows."""
    baseline = recorded.read_summary(comparison["baseline"]).get("benchmark", {}).get("score")
    if baseline is None:
        return {}
    return {"baseline": baseline, "change": None if comparison["unpaired"] else score - baseline}
