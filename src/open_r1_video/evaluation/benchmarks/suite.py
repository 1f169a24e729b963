"""Several benchmarks in one command. Each is an evaluation in a folder of its own, and one table sums them up."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from accelerate import PartialState

from open_r1_video import outputs
from open_r1_video.data.dataset import SampleSet
from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation import holes, recorded
from open_r1_video.evaluation.benchmarks.catalog import BENCHMARKS, parse_benchmarks
from open_r1_video.evaluation.benchmarks.entry import Benchmark
from open_r1_video.evaluation.benchmarks.files import open_copy
from open_r1_video.evaluation.benchmarks.rows import load_benchmark
from open_r1_video.evaluation.benchmarks.scores import table
from open_r1_video.evaluation.comparison import compare, read_scores
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.folder import PREDICTIONS_FILE, keep_result, make_folder
from open_r1_video.scores.records import Json
from open_r1_video.settings.fields import listed
from open_r1_video.settings.secrets import without_secrets

TABLE_FILE = "table.md"


def prepare(args: EvaluateConfig) -> list[tuple[str, Benchmark, SampleSet, EvaluateConfig]]:
    """Every benchmark's rows and settings. All are checked now, as the last may not run for hours."""
    folders = parse_benchmarks(listed(args.benchmark))
    settings = {name: _settings_for(name, args, len(folders) == 1) for name in folders}
    if args.compare and not any(each.compare for each in settings.values()):
        raise UserError(f"--compare {listed(args.compare)[0]} has no scores for {' or '.join(folders)}")
    make_folder(args.output_dir)
    prepared = []
    with PartialState().main_process_first():  # the other ranks then find its downloads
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


def write_table(summaries: Mapping[str, Json], args: EvaluateConfig) -> Json:
    """Of every benchmark that the folder has a result for, whichever command put it there."""
    output, earlier = Path(args.output_dir), {}
    with contextlib.suppress(UserError):  # another tool's summary.json
        earlier = recorded.read_summary(args.output_dir).get("benchmarks", {})
    names = dict.fromkeys(
        name for name in (*earlier, *summaries, *benchmarks_in(args.output_dir)) if name in BENCHMARKS
    )
    saved = {name: recorded.read_summary(str(output / name)) for name in names}
    results = {
        name: _result(summary, summary.get("comparison")) for name, summary in saved.items() if "rows" in summary
    }
    if not earlier and (output / recorded.SUMMARY_FILE).exists():
        keep_result(output)
    file = output / TABLE_FILE
    is_ours = bool(earlier) and file.is_file() and file.read_bytes() == f"{table(earlier)}\n".encode()
    outputs.write_text(file, f"{table(results)}\n", overwrite=is_ours)
    summary = {"benchmarks": results, "settings": without_secrets(vars(args))}
    outputs.write_json(output / recorded.SUMMARY_FILE, summary, overwrite=True)
    print(f"\n{table(results)}\nSee {output}")
    return {"benchmarks": results}


def benchmarks_in(place: str) -> list[str]:
    """Those that a run's folder has predictions for."""
    return [name for name in BENCHMARKS if Path(place, name, PREDICTIONS_FILE).is_file()]


def compare_suites(first: str, second: str, allow_partial: bool) -> Json:
    names = [name for name in benchmarks_in(second) if name in benchmarks_in(first) and BENCHMARKS[name].has_answers]
    if not names:
        raise UserError(f"{first} and {second} have no benchmark in common")
    results, comparisons = {}, {}
    for name in names:
        before, after = (read_scores(str(Path(place, name)), allow_partial) for place in (first, second))
        comparisons[name] = compare(before, after, allow_partial)
        if "benchmark" in after.summary:
            results[name] = _result(after.summary, comparisons[name])
    print(f"\n{table(results)}")
    return {"benchmarks": {name: {**results.get(name, {}), "comparison": comparisons[name]} for name in names}}


def _result(summary: Json, comparison: Json | None) -> Json:
    """A line of the table, with the breakdowns that only summary.json shows."""
    partial, settings = holes.partial_reasons(summary), without_secrets(summary.get("settings", {}))
    notes = [f"partial: {'; '.join(partial)}"] if partial else []
    notes += ["no answers: see submission.json"] if "submission" in summary else []
    result = {name: summary.get(name) for name in ("rows", "skipped", "unanswered")} | summary.get("benchmark", {})
    if comparison and "score" in result and (baseline := comparison.get("baseline_score")) is not None:
        is_alike = not comparison["unpaired"] and "trained" not in comparison
        result |= {"baseline": baseline, "change": result["score"] - baseline if is_alike else None}
        notes += ["the comparison is partial"] if comparison.get("partial") and not partial else []
    model = settings.get("predictions") or settings.get("model_name_or_path") or settings.get("api_base")
    return {**result, "model": model, "note": "; ".join(notes)}
