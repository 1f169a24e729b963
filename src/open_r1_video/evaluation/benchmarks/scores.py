"""A benchmark's score by its own way of averaging, and the table of several."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from open_r1_video.evaluation import statistics
from open_r1_video.evaluation.benchmarks.entry import Benchmark
from open_r1_video.evaluation.statistics import Line, Lines
from open_r1_video.tasks.grading import summarize


def score_benchmark(benchmark: Benchmark, lines: Lines) -> Line:
    """The headline `score`, the tasks' other metrics, and the score for each value of each breakdown."""
    breakdowns = {
        f"by_{name}": {
            value: {"score": _mean(benchmark, group, benchmark.average_over), "rows": len(statistics.row_scores(group))}
            for value, group in _grouped(name, lines).items()
        }
        for name in benchmark.groups
    }
    score = _mean(benchmark, lines, benchmark.average_over)
    return {"metric": benchmark.metric, "score": score, **summarize(lines), **breakdowns}


def _mean(benchmark: Benchmark, lines: Lines, levels: Sequence[str]) -> float:
    if levels:
        return fmean(_mean(benchmark, group, levels[1:]) for group in _grouped(levels[0], lines).values())
    metric = benchmark.metric
    return fmean(line["score"] if metric == "accuracy" else line["metrics"][metric] for line in lines)


def _grouped(name: str, lines: Lines) -> dict[str, list[Line]]:
    groups: dict[str, list[Line]] = {}
    for line in lines:
        groups.setdefault(line["groups"][name], []).append(line)
    return dict(sorted(groups.items()))


def table(results: Mapping[str, Line]) -> str:
    """A Markdown table, which also reads well in a terminal. Scores are percentages, as papers give them."""
    columns = ["metric", "score", "baseline", "change", "rows", "skipped", "unanswered", "note"]
    columns = [name for name in columns if any(result.get(name) not in (None, "") for result in results.values())]
    rows = [["benchmark", *columns]]
    rows += [[name, *(_cell(column, result.get(column)) for column in columns)] for name, result in results.items()]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def _cell(column: str, value: object) -> str:
    if isinstance(value, float):
        return format(100 * value, "+.1f" if column == "change" else ".1f") + "%" * (column == "unanswered")
    return "" if value is None else str(value)
