"""What the report shows. The template escapes every value, and the page runs no script."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from open_r1_video.runs import charts
from open_r1_video.runs.long_log import Record
from open_r1_video.runs.reading import Run
from open_r1_video.scores.measures import MEASURES
from open_r1_video.scores.verdict import PREFIX, verdict_of


def _with_control(measure: str) -> dict[str, str]:
    sides = {"": "student", "teacher_": "teacher", "swapped_": "swapped video"}
    return {f"eval_{prefix}{measure}": label for prefix, label in sides.items()}


_LINE_POINTS, _LINE_POINTS_OF_ALL_RUNS = 300, 900
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")  # safe for the colour-blind
# A title, whether the values are rates, and a label for each metric.
_CHARTS = (
    ("Gain over a swapped video", False, {f"eval_{name}_gain": title for name, title in MEASURES.items()}),
    ("Held-out accuracy", True, _with_control("accuracy")),
    ("Held-out ROUGE-L", True, _with_control("rouge_l")),
    ("Agreement with the starting teacher", True, _with_control("agreement")),
    ("Likelihood gain, in nats a token", False, {"eval_likelihood_gain": ""}),
    ("Held-out imitation loss", False, {"eval_imitation_loss": ""}),
    ("Rollout accuracy", True, {"rollout_accuracy": ""}),
    ("Waypoint error, in metres", False, {"eval_ade": "model", "eval_ade_constant_velocity": "constant velocity"}),
    ("Waypoint losses", False, {"speed_loss": "speed", "route_loss": "route"}),
    ("Reward", False, {"reward": "mean", "reward_std": "spread in a group"}),
    ("KL to the reference", False, {"kl": ""}),
    ("Loss", False, {"loss": "loss", "js_divergence": "exact JSD"}),
    ("Entropy", False, {"entropy": "student", "teacher_entropy": "teacher"}),
    ("Divergence by part", False, {"answer_divergence": "answer", "thinking_divergence": "thinking"}),
    ("Reply length", False, {"completion_length": "whole", "thinking_length": "thinking"}),
    ("Leaking and truncated replies", True, {"context_leak_rate": "leaking", "truncated_rate": "truncated"}),
    ("Gradient norm", False, {"grad_norm": ""}),
    ("Learning rate", False, {"learning_rate": ""}),
    ("Seconds a step", False, {"step_seconds": "whole", "rollout_seconds": "rollouts"}),
)
_POINTS_OF_OTHER_CHARTS = 4000  # in all
# Scores that must not be taken for held-out ones, by the start of their names.
_NOT_HELD_OUT = {"eval_trained_": "on rows that were trained on", "eval_partial_": "with some rows left ungraded"}
_ALWAYS_SHOWN = ("model_name_or_path", "teacher", "divergence", "divergence_method", "learning_rate")


class Token(NamedTuple):
    text: str
    heat: float
    tip: str


class Section(NamedTuple):
    """A finished part of the page."""

    names: Sequence[str] = ()  # of its folders
    html: str = ""


@functools.cache
def templates() -> Environment:
    loader = PackageLoader("open_r1_video.runs", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals.update(tokens_of=_tokens, context_of=_context)
    return environment


def render(
    runs: Sequence[Run],
    max_rollouts: int,
    max_bytes: float = math.inf,
    evaluations: Section | None = None,
    folders_digest: str = "",
) -> Iterator[str]:
    """The page in pieces, so that no more than a step's rollouts are in memory. Fewer are shown to fit `max_bytes`."""
    environment = templates()
    colours = list(itertools.islice(itertools.cycle(_COLOURS), len(runs)))
    overview = {
        "folders_digest": folders_digest,
        "runs": list(zip(runs, colours, strict=True)),
        "verdicts": [(run, *found) for run in runs if (found := _last_verdict(run))],
        "facts": _facts(runs),
        "charts": list(_charts(runs, colours)) if runs else [],
        "evaluations": evaluations or Section(),
        "plot": charts,
    }
    page, step_section = environment.get_template("report.html.jinja"), environment.get_template("step.html.jinja")
    shown = {run.name: _evenly_spaced(run.rollout_offsets, max_rollouts) for run in runs}
    if runs and max_bytes < math.inf:
        # Each rollout is charged for a whole section, and the counts in the page may grow by a few digits.
        bare = page.render(overview, shown=dict.fromkeys(shown, ()), steps_of=lambda run: ())
        share = (max_bytes - _size(bare)) / len(runs) - 10

        def cost(run: Run, offset: int) -> int:
            lines = list(run.rollouts([offset]))
            return _size(step_section.render(run=run, lines=lines, is_open=True)) if lines else 0

        shown = {run.name: _within(shown[run.name], functools.partial(cost, run), share) for run in runs}
    return page.generate(overview, shown=shown, steps_of=lambda run: _steps(run, shown[run.name]))


def _last_verdict(run: Run) -> tuple[object, object] | None:
    """And its step."""
    line = next((line for line in reversed(run.metrics) if "eval_rows" in line), {})
    return (verdict, line.get("step")) if (verdict := verdict_of(line)) else None


def _facts(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The outcome, the main settings, and any others in which the runs differ."""

    def change(run: Run, metric: str) -> str:
        if not (points := run.series(metric)):
            return "not measured"
        steps, values = zip(*points, strict=True)
        text = f"{values[0]:.0%} → {values[-1]:.0%} (best {max(values):.0%})"
        partial = [step for step, _ in run.series(metric.replace("eval_", "eval_partial_", 1))]
        if partial and (partial[0] < steps[0] or partial[-1] > steps[-1]):
            return f"{text}, from step {steps[0]} to {steps[-1]} only"
        return text

    facts = {
        f"Gain in {title} over a swapped video": [change(run, f"eval_{name}_gain") for run in runs]
        for name, title in MEASURES.items()
        if any(run.series(f"eval_{name}_gain") for run in runs)
    }
    facts |= {
        "Steps logged": [str(run.metrics[-1].get("step", 0) if run.metrics else 0) for run in runs],
        "Student's held-out accuracy": [change(run, "eval_accuracy") for run in runs],
        "Teacher's held-out accuracy": [change(run, "eval_teacher_accuracy") for run in runs],
    }
    if any(run.series("eval_rouge_l") for run in runs):
        facts["Student's held-out ROUGE-L"] = [change(run, "eval_rouge_l") for run in runs]
    if any(run.series("eval_agreement") for run in runs):
        facts["Student's agreement with the starting teacher"] = [change(run, "eval_agreement") for run in runs]
    for prefix, caveat in _NOT_HELD_OUT.items():
        if any(run.series(f"{prefix}accuracy") for run in runs):
            facts[f"Student's accuracy {caveat}"] = [change(run, f"{prefix}accuracy") for run in runs]
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name) for run in runs]
        if name in _ALWAYS_SHOWN or (any(value != values[0] for value in values) and name != "output_dir"):
            facts[name] = list(map(str, values))
    return facts


def _charts(runs: Sequence[Run], colours: Sequence[str]) -> Iterator[charts.Chart]:
    last_step = max((step for run in runs for step, _ in run.series("step")), default=0)
    warned = [line["step"] for run in runs for line in run.warnings if isinstance(line.get("step"), int)]
    max_points = max(min(_LINE_POINTS, _LINE_POINTS_OF_ALL_RUNS // len(runs)), 10)
    others = _other_charts(runs)
    fewer_points = max(min(max_points, _POINTS_OF_OTHER_CHARTS // max(len(others) * len(runs), 1)), 10)
    for number, (title, is_rate, metrics) in enumerate([*_CHARTS, *others]):
        points_shown = max_points if number < len(_CHARTS) else fewer_points
        lines = [
            charts.Line(label, colour if len(runs) > 1 else _COLOURS[at], at > 0, points)
            for run, colour in zip(runs, colours, strict=True)
            for at, (metric, label) in enumerate(metrics.items())
            if (points := run.series(metric))
        ]
        if lines:
            yield charts.lay_out(title, lines, last_step, warned, is_rate, points_shown)


def _other_charts(runs: Sequence[Run]) -> list[tuple[str, bool, dict[str, str]]]:
    """One for each metric that has no chart yet, such as an extension's. A mixture's many sources are left out."""
    charted = {"step", "epoch", *(metric for _, _, metrics in _CHARTS for metric in metrics)}
    logged = {name for run in runs for line in run.metrics for name in line if "sources/" not in name}
    logged = {name for name in logged if PREFIX not in name}  # the verdict has those

    def title(name: str) -> str:
        caveats = [caveat for prefix, caveat in _NOT_HELD_OUT.items() if name.startswith(prefix)]
        return ", ".join([name, *caveats])

    return [(title(name), False, {name: ""}) for name in sorted(logged - charted)]


def _evenly_spaced(offsets: Sequence[int], limit: int) -> list[int]:
    """Newest first. A limit of 0 is none."""
    count = min(limit or len(offsets), len(offsets))
    return [offsets[-1 - at * len(offsets) // count] for at in range(count)]


def _within(offsets: Sequence[int], cost: Callable[[int], int], budget: float) -> list[int]:
    """As many as fit. Each one taken halves one of the widest gaps, so wherever it stops they span the run."""
    taken = []
    for at in sorted(range(len(offsets)), key=lambda at: f"{at:032b}"[::-1]):
        budget -= cost(offsets[at])
        if budget < 0:
            break
        taken.append(offsets[at])
    return sorted(taken, reverse=True)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _steps(run: Run, offsets: Sequence[int]) -> Iterator[list[Record]]:
    """The rollouts of each step, in the order in which they were logged."""
    return (list(lines)[::-1] for _, lines in itertools.groupby(run.rollouts(offsets), lambda line: line.get("step")))


def _tokens(line: Record) -> Iterator[Token]:
    if not line.get("tokens"):
        yield Token(line.get("completion", ""), 0, "No teacher scored this reply")
        return
    for text, value, preferred in zip(line["tokens"], line["token_divergence"], line["teacher_top"], strict=False):
        tip = ["JSD not finite" if value is None else f"JSD {value:.3f}", "The teacher prefers"]
        tip += [f"{chance:4.0%}  {token!r}" for token, chance in preferred if chance is not None]
        # The square root spreads out the small values, where most tokens lie.
        heat = 1 if value is None else math.sqrt(min(max(value, 0) / math.log(2), 1))
        yield Token(text, round(0.85 * heat, 2), "\n".join(tip))


def _context(line: Record) -> str:
    if "teacher_context" in line:
        return str(line["teacher_context"])
    return added_text(str(line.get("student_prompt", "")), str(line.get("teacher_prompt", "")))


def added_text(student: str, teacher: str) -> str:
    """What the teacher's prompt has between the start and the end that it shares with the student's."""
    start = _shared_start(student, teacher)
    end = _shared_start(student[start:][::-1], teacher[start:][::-1])
    return teacher[start : len(teacher) - end].strip()


def _shared_start(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
