"""A study's phases: the start's accuracy, a search for each method's learning rate, and the runs on several seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from open_r1_video.data.formats.files import read_lines, write_lines
from open_r1_video.runs.files import WARNINGS_FILE
from trials.curves import Point, curve_of
from trials.jobs import Job, Outcome, Probe, Purpose, run_all
from trials.methods import Method, as_dialogue, settings_for

_LOSS = ("divergence", "teacher_temperature", "temperature", "lmbda")
SPACING = 2  # between the learning rates that are tried
_SEARCH_SEED, _SEARCH_TIME = 0, 0.5


@dataclass(frozen=True)
class Study:
    methods: Mapping[str, Method]
    settings: Mapping[str, Any]  # of every run, with the model's name
    files: Mapping[str, Path]  # "validation", "test", and the rows that the methods name
    probes: Mapping[str, Probe] = field(default_factory=dict)  # by their column's title
    hook: Sequence[str] = ()  # as in `Job`
    parts: Sequence[Sequence[str]] = ()  # all methods, most important first; results are written after each part
    rates: Mapping[str, float] = field(default_factory=dict)  # for methods whose rate was chosen on another task


@dataclass(frozen=True)
class Plan:
    seeds: int
    replies: int
    group: int
    learning_rate: float
    max_rates: int
    max_steps: int = 10**6
    search_steps: int = 10**6
    eval_steps: int = 10**6
    seconds: float | None = None  # of training in each run, in place of the steps. A search gets `_SEARCH_TIME` of it


@dataclass(frozen=True)
class Runner:
    study: Study
    plan: Plan
    work: Path
    at_once: int

    def results(self, names: Sequence[str]) -> dict[str, Any]:
        """What `results.json` holds. Runs that have ended are only read."""
        methods = {name: self.study.methods[name] for name in names}
        tuned = {name: method.rate_of or name for name, method in methods.items()}
        for name in dict.fromkeys([*names, *tuned.values()]):
            self._write_teachers_replies(name)
        taught = [name for name, method in methods.items() if "teacher" in method.settings]
        # Methods that differ only in their loss have the same teacher.
        teachers = [
            {key: value for key, value in methods[name].settings.items() if key not in _LOSS} for name in taught
        ]
        same = {name: taught[teachers.index(own)] for name, own in zip(taught, teachers, strict=True)}
        starts = self._run({f"start-{name}": self._job("start", name, "test") for name in same.values() or names[:1]})
        first = next(iter(starts.values()))
        accuracy = first.last("eval_accuracy")
        if self.plan.seconds:  # or the first run would spend its time on what the others find in the cache
            self._run({"encode": self._job("encode", names[0], "validation")})
        scores = self._search([name for name in tuned.values() if name not in self.study.rates])
        rates = {name: self.study.rates.get(name) or best_rate(scores[tuned[name]]) for name in names}
        seeds = {name: range(1, 2 if method.one_seed else self.plan.seeds + 1) for name, method in methods.items()}
        jobs = {
            f"{name}-seed{seed}": self._job("final", name, "test", accuracy, learning_rate=rates[name], seed=seed)
            for seed in range(1, self.plan.seeds + 1)
            for name in names
            if seed in seeds[name]
        }
        runs = {run: self._summary(run, outcome, accuracy) for run, outcome in self._run(jobs).items()}
        summaries = {
            name: {
                "label": method.label + (" (one seed)" if method.one_seed else ""),
                "learning_rate": rates[name],
                "search": sorted(scores.get(name, {}).items()),
                "teacher_at_start": starts[f"start-{same[name]}"].last("eval_teacher_accuracy")
                if name in same
                else None,
                "runs": [runs[f"{name}-seed{seed}"] for seed in seeds[name]],
            }
            for name, method in methods.items()
        }
        return {"start": accuracy, "questions": first.last("eval_rows"), **_controls(first), "methods": summaries}

    def _write_teachers_replies(self, name: str) -> None:
        method = self.study.methods[name]
        if method.imitates:
            [outcome] = self._run({f"label-{name}": self._job("label", method.imitates, method.rows)}).values()
            rows = [row for row in read_lines(self.study.files[method.rows]) if str(row["id"]) in outcome.replies]
            write_lines(self._training_file(name), (as_dialogue(row, outcome.replies[str(row["id"])]) for row in rows))

    def _training_file(self, name: str) -> Path:
        method = self.study.methods[name]
        file = self.study.files[method.rows]
        return file.with_name(f"{name}-targets.jsonl") if method.imitates else file

    def _search(self, names: Sequence[str]) -> dict[str, dict[float, float]]:
        """Each rate's mean validation accuracy in a short run. While the best is at an end, one beyond it is tried."""
        scores: dict[str, dict[float, float]] = {name: {} for name in names}
        while wanted := [(name, rate) for name in scores for rate in next_rates(scores[name], self.plan)]:
            jobs = {
                f"search-{name}-{rate:g}": self._job(
                    "search", name, "validation", learning_rate=rate, seed=_SEARCH_SEED
                )
                for name, rate in wanted
            }
            for (name, rate), outcome in zip(wanted, self._run(jobs).values(), strict=True):
                curve = curve_of(outcome.log, self.plan.replies)
                scores[name][rate] = round(fmean(point.accuracy for point in curve), 4)
        return scores

    def _job(self, purpose: Purpose, name: str, split: str, start: float | None = None, **own: Any) -> Job:
        study, plan, method = self.study, self.plan, self.study.methods[name]
        files = {"jsonl_path": str(self._training_file(name)), "eval_jsonl_path": str(study.files[split])}
        settings = {**study.settings, **files, **own}
        if purpose in ("search", "final"):
            steps = plan.search_steps if purpose == "search" else plan.max_steps
            settings.update(max_steps=steps, eval_steps=plan.eval_steps, eval_on_start=False)
        probes = dict(study.probes) if purpose in ("start", "final") else {}
        settings = settings_for(method, settings, plan.replies, plan.group)
        seconds = plan.seconds and plan.seconds * (_SEARCH_TIME if purpose == "search" else 1)
        return Job(purpose, method.trainer, settings, study.hook, probes, start, seconds)

    def _run(self, jobs: Mapping[str, Job]) -> dict[str, Outcome]:
        return run_all(jobs, self.work, self.at_once)

    def _summary(self, run: str, outcome: Outcome, start: float) -> dict[str, Any]:
        return {
            "curve": [Point(0, 0, 0.0, start), *curve_of(outcome.log, self.plan.replies)],
            **_controls(outcome),
            "teacher_at_end": outcome.last("eval_teacher_accuracy"),
            "warnings": sorted({line["kind"] for line in read_lines(self.work / run / WARNINGS_FILE)}),
        }


def _controls(outcome: Outcome) -> dict[str, Any]:
    swapped = outcome.last("eval_swapped_accuracy")
    return {"swapped": swapped, "probes": outcome.probes, "swapped_probes": outcome.swapped_probes}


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
