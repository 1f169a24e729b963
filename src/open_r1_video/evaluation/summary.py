"""The scores of a set of records, and how they are printed."""

from collections.abc import Mapping
from statistics import fmean, stdev

from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.mixture import weighted_accuracy
from open_r1_video.errors import notify
from open_r1_video.evaluation import holes
from open_r1_video.evaluation.benchmarks.entry import Benchmark
from open_r1_video.evaluation.benchmarks.scores import score_benchmark
from open_r1_video.evaluation.conditions import BASE, STUDENT, TEACHER
from open_r1_video.evaluation.gap import print_gaps, print_table, teacher_gap
from open_r1_video.generation.answering import problems_by_id
from open_r1_video.scores import statistics
from open_r1_video.scores.measures import ACCURACY, controlled_means, measured_by
from open_r1_video.scores.records import Json, Records, by_row, grouped, scored
from open_r1_video.scores.statistics import describe_accuracy
from open_r1_video.tasks import grading
from open_r1_video.tasks.text import ROUGE_L

_SHARES = ("unanswered", "truncated", "forced")


def summarize(graded: Mapping[str, Records], data: SampleSet, benchmark: Benchmark | None) -> Json:
    """`graded` has each condition's records. The rows that the model trained on are summed up under `trained`."""
    held_out, trained = (
        {name: [record for record in records if record.trained == side] for name, records in graded.items()}
        for side in (False, True)
    )
    summary = _summarize(held_out, data, benchmark) if held_out[STUDENT] else {"rows": 0}
    return summary | ({"trained": _summarize(trained, data, benchmark)} if trained[STUDENT] else {})


def reply_shares(records: Records) -> Json:
    return {
        "unanswered": fmean(record.prediction is None for record in records),
        "truncated": fmean(record.truncated for record in records),
        "forced": fmean(record.forced for record in records),
    }


def _summarize(graded: Mapping[str, Records], data: SampleSet, benchmark: Benchmark | None) -> Json:
    records, everything = measured_by(graded[STUDENT], ACCURACY), graded[STUDENT]
    shares = reply_shares(scored(everything) or everything)
    summary: Json = {"rows": len(by_row(everything)), **_metrics(everything), **shares}
    if records:
        sources = grouped(records, lambda record: record.source)
        summary = {
            **statistics.accuracy(records),
            **_metrics(everything),
            **weighted_accuracy(data, list(map(vars, records))),
            **shares,
            "by_category": statistics.accuracy_by(records, lambda record: record.category),
            "by_file": statistics.accuracy_by(records, lambda record: record.file),
            "by_source": {name: {**statistics.accuracy(own), **_metrics(own)} for name, own in sorted(sources.items())},
        }
    if len(repeats := statistics.accuracy_by(records, lambda record: record.repeat)) > 1:
        each = [repeats[key]["accuracy"] for key in sorted(repeats, key=int)]
        summary["repeats"] = {"accuracies": each, "standard_deviation": stdev(each)}
    if failures := sum(bool(record.force_error) for record in everything):
        summary["force_failures"] = failures
    if benchmark and scored(everything):
        summary["benchmark"] = score_benchmark(benchmark, scored(everything))
    if TEACHER in graded and BASE not in graded:
        summary["teacher_gap"] = teacher_gap(graded, problems_by_id(data.samples))
    return summary


def _metrics(records: Records) -> dict[str, float]:
    """The tasks' own, and ROUGE-L's control."""
    control = {name: value for name, value in controlled_means(records).items() if ROUGE_L in name}
    return grading.summarize(record.to_line() for record in records) | control


def print_summary(summary: Json, records: Records, benchmark: Benchmark | None, folder: str) -> None:
    mark, trained = holes.mark(summary.get("partial", ())), summary.get("trained")
    if table := summary.get("table"):
        print_table(table["lines"])
        print(f"{table['verdict']}{mark} See {folder}".strip())
        return
    headline = f"{summary['rows']} rows without scores" if summary["rows"] else "No held-out score"
    if ROUGE_L in summary:
        headline = f"ROUGE-L {summary[ROUGE_L]:.1%} on {summary['rouge_l_rows']} replies"
        if "swapped_rouge_l" in summary:
            headline += f", and {summary['swapped_rouge_l']:.1%} with a swapped video"
    if "accuracy" in summary:
        headline = f"{'Mean over rows' if benchmark else 'Accuracy'} {describe_accuracy(summary)}"  # type: ignore[arg-type]
    print(f"{headline}{mark}; {summary['skipped']} skipped. See {folder}")
    if summary["rows"]:
        _print_details(summary, [record for record in records if not record.trained], benchmark, mark)
    if trained:
        score = describe_accuracy(trained) if "accuracy" in trained else f"{trained['rows']} rows"
        print(f"Apart, on footage that the model trained on: {score}{mark}")
        if not summary["rows"]:
            _print_details(trained, records, None, mark)


def _print_details(summary: Json, records: Records, benchmark: Benchmark | None, mark: str) -> None:
    if metrics := _metrics(records):
        print(", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
    for caveat in grading.caveats(metrics | {"judge_failures": 0}, len(records)):  # `mark` reports those
        notify(f"Warning: {caveat}")
    print(", ".join(f"{summary[name]:.1%} {name}" for name in _SHARES))
    origins = {} if benchmark else summary.get("by_source") or summary.get("by_file", {})
    for groups in (groups for groups in (origins, summary.get("by_category", {})) if len(groups) > 1):
        print(*(f"  {name}: {describe_accuracy(group)}" for name, group in groups.items()), sep="\n")
    if "weighted_accuracy" in summary:
        print(f"With the sources' weights: {summary['weighted_accuracy']:.1%}{mark}")
    if repeats := summary.get("repeats"):
        each, spread = repeats["accuracies"], repeats["standard_deviation"]
        print(f"{len(each)} repeats: {min(each):.1%} to {max(each):.1%}, standard deviation {spread:.1%}")
    if summary["unanswered"] > 0.05 and summary["truncated"] > 0.05:
        print("Many replies ran out of tokens without an answer: see --max_completion_length and --force_answer.")
    if failed := [record.force_error for record in records if record.force_error]:
        notify(f"Warning: forcing an answer failed for {len(failed)} replies, which score 0: {failed[0]}")
    if benchmark and "benchmark" in summary:
        print(f"{benchmark.title}'s {benchmark.metric}, by its own rule: {summary['benchmark']['score']:.1%}{mark}")
    if "teacher_gap" in summary:
        print_gaps(summary["teacher_gap"])
