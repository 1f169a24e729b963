"""Whether a held-out score has stayed flat for longer, and by more, than chance and a slow start explain."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, linear_regression

Evaluation = Mapping[str, float]  # its `step`, and the `student`'s score

# Runs that went on to learn have first rested for 60 steps and more (docs/results.md).
_LEAST_PATIENCE, _MOST_PATIENCE = 100, 500
_LEAST_EVALUATIONS = 3
_LEAST_NOISE = 0.02  # the formula gives none at 0% or 100%


def standard_error(first: float, second: float, count: int) -> float:
    """Of the difference between two rates that were each measured on `count` rows."""
    pooled = (first + second) / 2
    return math.sqrt(2 * pooled * (1 - pooled) / count)


def flat_stretch(history: Sequence[Evaluation], rows: int, last_step: int) -> Sequence[Evaluation]:
    """The latest evaluations, if they span half the run and show no rise. Otherwise none."""
    history = [each for each in history if "step" in each]  # an earlier release's checkpoint has no steps
    if len(history) < _LEAST_EVALUATIONS:
        return []
    step, patience = history[-1]["step"], min(last_step / 2, _MOST_PATIENCE)
    if step < last_step:  # at the end there is nothing left to wait for
        patience = max(patience, _LEAST_PATIENCE)
    starts = [at for at, each in enumerate(history[: 1 - _LEAST_EVALUATIONS]) if each["step"] <= step - patience]
    if not starts:
        return []
    stretch = history[starts[-1] :]
    steps, scores = ([each[name] for each in stretch] for name in ("step", "student"))
    noise = max(standard_error(fmean(scores), fmean(scores), rows), _LEAST_NOISE)
    trend = linear_regression(steps, scores).slope * (step - steps[0])
    is_leaving = scores[-1] - fmean(scores[:-1]) > noise  # one late jump hardly moves the trend
    return [] if trend > noise / 2 or is_leaving else stretch
