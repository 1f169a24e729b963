"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The plot's edges within the chart's 340 by 170 box.
LEFT, RIGHT, TOP, BOTTOM = 46, 328, 10, 148


class Line(NamedTuple):
    label: str
    colour: str
    dashed: bool
    points: Sequence[tuple[float, float]]


class Dot(NamedTuple):
    x: float
    y: float
    tip: str


class Chart(NamedTuple):
    title: str
    lines: list[tuple[Line, list[Dot]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[float]  # where warnings came


def lay_out(
    title: str, lines: Sequence[Line], last_step: float, warned: Sequence[float], is_rate: bool, max_points: int
) -> Chart:
    highest = max(y for line in lines for _, y in line.points)
    lowest = min(0, *(y for line in lines for _, y in line.points))
    y_step = 0.25 if is_rate else _round_step(max(highest, 0) - lowest)
    ticks = range(math.floor(lowest / y_step), (4 if is_rate else max(math.ceil(highest / y_step), 1)) + 1)
    x_step, right = max(_round_step(last_step), 1), max(last_step, 1)

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / right, 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value / y_step - ticks[0]) / (len(ticks) - 1), 1)

    def text(value: float) -> str:
        return f"{value:.0%}" if is_rate else f"{value:.4g}"

    return Chart(
        title,
        [
            (line, [Dot(x_of(x), y_of(y), f"step {x:.0f}: {text(y)}") for x, y in _thinned(line.points, max_points)])
            for line in lines
        ],
        [(x_of(at * x_step), f"{at * x_step:.0f}") for at in range(int(right / x_step) + 1)],
        [(y_of(at * y_step), text(at * y_step)) for at in ticks],
        [x_of(step) for step in warned if step <= right],
    )


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, that cuts `span` into at most five parts."""
    if span < 1e-30:
        return 1.0
    power = 10.0 ** math.floor(math.log10(span / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span * (1 - 1e-9))


def _thinned(points: Sequence[tuple[float, float]], max_points: int) -> list[tuple[float, float]]:
    """A long run's neighbouring steps, averaged."""
    size = math.ceil(len(points) / max_points)
    parts = (points[at : at + size] for at in range(0, len(points), size))
    return [(part[-1][0], sum(y for _, y in part) / len(part)) for part in parts]
