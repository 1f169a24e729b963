"""Whether a model has learnt, in a way that one which ignores the video cannot pass.

Each held-out row is compared with itself before training. The figures are logged as `since_start_*`, and the verdict
is read from them, so that a run's last line, its report and its model card all give the same one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from open_r1_video.scores import statistics
from open_r1_video.scores.measures import FEWEST_VIDEOS, MEASURES, controlled_means, lead_measure, value_of
from open_r1_video.scores.records import Record, by_row

PREFIX = "since_start_"
LEARNT, PHRASING, WORSE, TOO_FEW = "learnt", "phrasing", "worse", "too few"
_NOTABLE = 0.1  # a gain that must be ruled out before it is said that there is none


class Verdict(NamedTuple):
    kind: str
    headline: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.headline} {self.evidence}"


class _Change(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} points (95% interval {100 * self.low:+.1f} to {100 * self.high:+.1f})"


def since_start(pairs: Sequence[tuple[Record, Record]]) -> dict[str, float]:
    """From each row's record before training and now: how its measure and its gain changed."""
    if not (measure := lead_measure([now for _, now in pairs])):
        return {}
    changes, gains, has_media = list[statistics.Change](), list[statistics.Change](), False
    for before, after in zip(by_row(old for old, _ in pairs), by_row(new for _, new in pairs), strict=True):
        if (old := value_of(before, measure)) and (new := value_of(after, measure)):
            change = new.own - old.own
            changes.append(((after,), change))
            if old.swapped is not None and new.swapped is not None:
                change -= new.swapped - old.swapped
            elif after.shown:  # without a control, a rise proves nothing. A row of text alone needs none
                change = 0
            gains.append(((after,), change))
            has_media |= bool(after.shown)
    present = controlled_means([now for _, now in pairs]).get(f"{measure}_gain", 0.0)
    figures = {"gain_reached": present} if has_media and changes else {}
    for name, own in {measure: changes, f"{measure}_gain": gains if has_media else []}.items():
        if found := statistics.mean_change(own):
            low, high = found["interval"]
            figures |= {name: found["difference"], f"{name}_low": low, f"{name}_high": high, "videos": found["videos"]}
    return {PREFIX + name: value for name, value in figures.items()}


def verdict_of(metrics: Mapping[str, Any], prefix: str = "eval_") -> Verdict | None:
    """From one evaluation's metrics. None if they have no comparison with the start."""

    def change(name: str) -> _Change | None:
        values = [metrics.get(f"{prefix}{PREFIX}{name}{end}") for end in ("", "_low", "_high")]
        return _Change(*numbers) if len(numbers := [v for v in values if isinstance(v, int | float)]) == 3 else None

    found = [(name, score) for name in MEASURES if (score := change(name))]
    if not found or not isinstance(videos := metrics.get(f"{prefix}{PREFIX}videos"), int | float):
        return None
    measure, score = found[0]
    has_control, gain = bool(change(f"{measure}_gain")), change(f"{measure}_gain") or score
    unit = "video" if has_control else "question"
    evidence = f"On {videos:.0f} held-out {unit}s, {MEASURES[measure]} changed by {score}"
    evidence += f", and its gain over a swapped video by {gain}." if has_control else "."
    if videos < FEWEST_VIDEOS:
        few = f"Held-out {unit}s: {videos:.0f}. It takes {FEWEST_VIDEOS} or more, and better 100: see --eval_ratio."
        return Verdict(TOO_FEW, "There were too few rows to tell.", few)
    if score.high < 0 or gain.high < 0:
        return Verdict(WORSE, "It got worse.", evidence)
    # A gain that began below 0 also rises when the model goes blind.
    is_blind = metrics.get(f"{prefix}{PREFIX}gain_reached", 1) <= 0
    if gain.low > 0 and score.mean > 0 and not is_blind:
        return Verdict(LEARNT, "It learnt.", evidence)
    if gain.high < _NOTABLE:
        headline = "It learnt no more than the phrasing." if has_control else "It shows no sign of learning."
        return Verdict(PHRASING, headline, evidence)
    return Verdict(TOO_FEW, "There were too few rows to tell.", f"{evidence} Hold out more with --eval_ratio.")
