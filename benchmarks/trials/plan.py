"""The study's phases: the start's accuracy, a search for each method's learning rate, and the runs on several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from open_r1_video.data.formats.files import read_lines
from open_r1_video.runs.files import WARNINGS_FILE
from trials.curves import Point, curve_of
from trials.generated import Setup
from trials.jobs import Job, Lines, run_all
from trials.methods import METHODS, settings_for

SPACING = 2  # between the learning rates that are tried
_SEARCH_SEED = 0


@dataclass(frozen=True)
class Plan:
    methods: Sequence[str]
    seeds: int
    replies: int
    group: int
    max_steps: int
    search_steps: int
    eval_steps: int
    learning_rate: float
    max_rates: int


@dataclass(frozen=True)
class Study:
    plan: Plan
    setup: Setup
    shared: Mapping[str, Any]
    work: Path
    at_once: int

    def run(self) -> dict[str, Any]:
        starts = self._starts()
        scores = self._search()
        rates = {name: best_rate(scores[METHODS[name].rate_of or name]) for name in self.plan.methods}
        accuracy, seeds = starts[next(iter(starts))]["eval_accuracy"], range(1, self.plan.seeds + 1)
        jobs = {
            f"{name}-seed{seed}": self._job("final", name, accuracy, learning_rate=rates[name], seed=seed)
            for seed in seeds
            for name in self.plan.methods
        }
        logs = run_all(jobs, self.work, self.at_once)
        methods = {
            name: {
                "learning_rate": rates[name],
                "search": sorted(scores.get(name, {}).items()),
                "teacher_at_start": starts[name].get("eval_teacher_accuracy") if _distills(name) else None,
                "runs": [self._outcome(f"{name}-seed{seed}", logs, accuracy) for seed in seeds],
            }
            for name in self.plan.methods
        }
        return {"start": accuracy, "questions": starts[next(iter(starts))]["eval_rows"], "methods": methods}

    def _starts(self) -> dict[str, dict[str, Any]]:
        """Methods whose teachers see the same context share one evaluation."""
        like = {name: name if METHODS[name].rate_of else "frozen" for name in self.plan.methods}
        logs = run_all({f"start-{each}": self._job("start", each) for each in like.values()}, self.work, self.at_once)
        return {name: logs[f"start-{each}"][-1] for name, each in like.items()}

    def _search(self) -> dict[str, dict[float, float]]:
        """Each rate's mean validation accuracy in a short run. While the best is at an end, one beyond it is tried."""
        scores: dict[str, dict[float, float]] = {METHODS[name].rate_of or name: {} for name in self.plan.methods}
        while wanted := [(name, rate) for name in scores for rate in next_rates(scores[name], self.plan)]:
            jobs = {
                f"search-{name}-{rate:g}": self._job("search", name, learning_rate=rate, seed=_SEARCH_SEED)
                for name, rate in wanted
            }
            for (name, rate), lines in zip(wanted, run_all(jobs, self.work, self.at_once).values(), strict=True):
                scores[name][rate] = round(fmean(point.accuracy for point in curve_of(lines, self.plan.replies)), 4)
        return scores

    def _job(self, purpose: Any, name: str, start: float | None = None, **own: Any) -> Job:
        plan, setup, method = self.plan, self.setup, METHODS[name]
        settings = {
            **self.shared,
            "model_name_or_path": setup.model,
            "jsonl_path": str(setup.train),
            "eval_jsonl_path": str(setup.validation if purpose == "search" else setup.test),
            **(setup.sft if method.trainer == "sft" else {}),
            **own,
        }
        if purpose != "start":
            steps = plan.search_steps if purpose == "search" else plan.max_steps
            settings.update(max_steps=steps, eval_steps=plan.eval_steps, eval_on_start=False)
        return Job(
            purpose, method.trainer, settings_for(method, settings, plan.replies, plan.group), setup.features, start
        )

    def _outcome(self, run: str, logs: Mapping[str, Lines], start: float) -> dict[str, Any]:
        teachers = [line["eval_teacher_accuracy"] for line in logs[run] if "eval_teacher_accuracy" in line]
        return {
            "curve": [Point(0, 0, 0.0, start), *curve_of(logs[run], self.plan.replies)],
            "teacher_at_end": teachers[-1] if teachers else None,
            "warnings": sorted({line["kind"] for line in read_lines(self.work / run / WARNINGS_FILE)}),
        }


def best_rate(scores: Mapping[float, float]) -> float:
    """Of equals, the lowest."""
    return max(sorted(scores), key=scores.__getitem__)


def next_rates(scores: Mapping[float, float], plan: Plan) -> list[float]:
    if not scores:
        wanted = [plan.learning_rate, plan.learning_rate / SPACING, plan.learning_rate * SPACING]
    else:
        best = best_rate(scores)
        wanted = [best / SPACING] if best == min(scores) else [best * SPACING] if best == max(scores) else []
    return [float(f"{rate:.3g}") for rate in wanted[: plan.max_rates - len(scores)]]


def _distills(name: str) -> bool:
    return "teacher" in METHODS[name].settings
