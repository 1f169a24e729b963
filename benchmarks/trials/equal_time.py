"""Methods that each train for the same time: the clock that ends a run, and the tables that compare them."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback

from open_r1_video.evaluation.folder import Evaluation
from open_r1_video.runs.held_out_files import step_folders
from open_r1_video.scores import statistics
from open_r1_video.scores.records import Record, by_row
from trials.tables import Results, each_seed, search_table, table

_WARM_UP = 0.05  # of the time


class TimeLimit(TrainerCallback):
    """The learning rate falls linearly with the time used, and the one evaluation comes when it is up.

    Without a GPU the clock is the process's CPU time, which other work on the machine hardly changes.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds, self.clock = seconds, time.perf_counter if torch.cuda.is_available() else time.process_time

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.began = self.clock()

    def on_pre_optimizer_step(self, args: Any, *_: object, optimizer: Any, **__: object) -> None:
        used = (self.clock() - self.began) / self.seconds
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * max(min(used / _WARM_UP, (1 - used) / (1 - _WARM_UP)), 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **__: object) -> None:
        control.should_evaluate = control.should_training_stop = self.clock() - self.began >= self.seconds


def with_margins(results: Results, baseline: str, work: Path) -> Results:
    """Each method's lead over the baseline, paired by row, where a row's score is its mean over the seeds."""

    def rows(name: str) -> list[Record]:
        runs = (work / f"{name}-seed{seed}" for seed in range(1, len(results["methods"][name]["runs"]) + 1))
        return by_row(each for run in runs for each in Evaluation.read(str([*step_folders(run).values()][-1])).records)

    def margin(name: str) -> object:
        is_compared = name != baseline and baseline in results["methods"]
        return statistics.difference(list(zip(rows(baseline), rows(name), strict=True))) if is_compared else None

    return {**results, "methods": {name: {**own, "margin": margin(name)} for name, own in results["methods"].items()}}


def markdown(tasks: Mapping[str, Results]) -> str:
    return "\n\n".join(part for title, results in tasks.items() for part in _task(title, results) if part) + "\n"


def _task(title: str, results: Results) -> list[str]:
    methods, probes, start = list(results["methods"].values()), results["probes"], results["start"]
    teacher = methods[0]["teacher_at_start"]
    head = ["", "Score", "Each seed", "Swapped", "Gap closed", "Lead over SFT (95% interval)", "Steps"]
    head += [f"{name} (swapped)" for name in probes]
    before = ["Before training", f"{start:.1%}", "", f"{results['swapped']:.1%}", "", "", ""]
    before += [_with_control([score], [results["swapped_probes"][name]]) for name, score in probes.items()]
    lines = [before, *(_method(each, start, teacher, probes) for each in methods)]
    lines.append(["The teacher", f"{teacher:.1%}", *[""] * (len(head) - 2)])
    return [f"### {title}, on {results['questions']} test rows", table(head, lines), search_table(methods)]


def _method(method: Results, start: float, teacher: float, probes: Mapping[str, float]) -> list[str]:
    runs, margin = method["runs"], method["margin"]
    steps, scores = ([run["curve"][-1][at] for run in runs] for at in (0, -1))
    return [
        method["label"],
        f"{fmean(scores):.1%}",
        each_seed(scores, ".0%"),
        f"{fmean(run['swapped'] for run in runs):.1%}",
        f"{(fmean(scores) - start) / (teacher - start):.0%}" if teacher > start else "",
        "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * v for v in (margin["difference"], *margin["interval"])))
        if margin
        else "",
        f"{fmean(steps):.0f}",
        *(
            _with_control(*([run[key][name] for run in runs] for key in ("probes", "swapped_probes")))
            for name in probes
        ),
    ]


def _with_control(scores: Sequence[float], swapped: Sequence[float]) -> str:
    return f"{fmean(scores):.1%} ({fmean(swapped):.1%})"
