"""A study's results as Markdown."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from trials.curves import curves_of, levels_off, mean_curve

Results = Mapping[str, Any]  # of the study, or of one method


def markdown(results: Results) -> str:
    methods, probes = list(results["methods"].values()), results["probes"]
    steps = sorted({point.step for method in methods for curve in curves_of(method) for point in curve[1:]})
    parts = [
        f"Accuracy on {results['questions']} held-out questions is {results['start']:.0%} at the start. "
        + "".join(f"{title} is {accuracy:.0%}. " for title, accuracy in probes.items())
        + "A cell with several figures has one for each seed.",
        table(
            ("Method", "At the end", *probes, "Levels off at step", "Steps run", "Seconds a step"),
            [_ends(method, probes) for method in methods],
        ),
        table(("Mean accuracy at step", *map(str, steps)), [_means(method, steps) for method in methods]),
        table(
            ("Method", "Teacher at the start", "At the end", "Warnings (runs)"),
            [_teacher(method) for method in methods if method["teacher_at_start"] is not None],
        ),
        search_table(methods),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def search_table(methods: Sequence[Results]) -> str:
    """Validation scores, with the rate that was chosen in bold."""
    rates = sorted({rate for method in methods for rate, _ in method["search"]})
    rows = [_search(method, rates) for method in methods if method["search"]]
    return table(("Learning rate", *(f"{rate:g}" for rate in rates)), rows)


def _ends(method: Results, probes: Iterable[str]) -> list[str]:
    curves = curves_of(method)
    return [
        method["label"],
        each_seed((curve[-1].accuracy for curve in curves), ".0%"),
        *(each_seed((run["probes"][title] for run in method["runs"]), ".0%") for title in probes),
        each_seed(levels_off([(point.step, point.accuracy) for point in curve]) for curve in curves),
        each_seed(curve[-1].step for curve in curves),
        f"{fmean(curve[-1].seconds / curve[-1].step for curve in curves):.1f}",
    ]


def _means(method: Results, steps: Sequence[int]) -> list[str]:
    cells = {point.step: f"{point.accuracy:.0%}" for point in mean_curve(curves_of(method))}
    return [method["label"], *(cells.get(step, "") for step in steps)]


def _teacher(method: Results) -> list[str]:
    warnings = Counter(kind for run in method["runs"] for kind in run["warnings"])
    return [
        method["label"],
        f"{method['teacher_at_start']:.0%}",
        each_seed((run["teacher_at_end"] for run in method["runs"]), ".0%"),
        ", ".join(f"`{kind}` ({count})" for kind, count in sorted(warnings.items())) or "none",
    ]


def _search(method: Results, rates: Sequence[float]) -> list[str]:
    cells = {rate: f"{score:.0%}" for rate, score in method["search"]}
    cells[method["learning_rate"]] = f"**{cells[method['learning_rate']]}**"
    return [method["label"], *(cells.get(rate, "") for rate in rates)]


def each_seed(values: Iterable[float | None], form: str = "") -> str:
    return ", ".join("never" if value is None else format(value, form) for value in values)


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *rows)) if rows else ""
