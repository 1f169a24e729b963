"""Accuracies and paired differences, with 95% intervals that allow for several questions on one video."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from statistics import NormalDist, fmean
from typing import TypedDict

from open_r1_video.scores.records import Record, Records, by_row, grouped, scored

Change = tuple[Sequence[Record], float]  # a row's records, which say what footage it is about, and by how much

_Z = NormalDist().inv_cdf(0.975)


class Accuracy(TypedDict):
    accuracy: float
    interval: list[float]
    rows: int
    videos: int  # the clusters


class Difference(TypedDict):
    difference: float
    interval: list[float]
    rows: int
    videos: int
    better: int
    worse: int


def accuracy(records: Records) -> Accuracy:
    """Wilson's interval. For fractional scores, which vary less than right and wrong do, it errs on the wide side."""
    rows = by_row(scored(records))
    scores, clusters = [row.score or 0.0 for row in rows], joint_clusters([(row,) for row in rows])
    count, mean = _effective_rows(scores, clusters), fmean(scores)
    centre, scale = mean + _Z**2 / (2 * count), 1 + _Z**2 / count
    reach = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2))
    low, high = max((centre - reach) / scale, 0), min((centre + reach) / scale, 1)
    interval = [min(low, mean), max(high, mean)]
    return {"accuracy": mean, "interval": interval, "rows": len(rows), "videos": len(set(clusters))}


def accuracy_by(records: Records, by: Callable[[Record], object]) -> dict[str, Accuracy]:
    return {name: accuracy(group) for name, group in sorted(grouped(scored(records), by).items())}


def difference(pairs: Sequence[tuple[Record, Record]]) -> Difference | None:
    """The second of each pair less the first, over the rows that both scored. None if there is no such row."""
    return mean_change(
        [((old, new), new.score - old.score) for old, new in pairs if old.score is not None and new.score is not None]
    )


def mean_change(paired: Sequence[Change]) -> Difference | None:
    """The interval is Agresti and Min's.

    Half a row is added to each of the four outcomes, so that it does not shrink to a point where nothing changed.
    """
    if not paired:
        return None
    changes, clusters = [change for _, change in paired], joint_clusters([records for records, _ in paired])
    limit = max(1.0, *map(abs, changes))  # a gain lies between -1 and 1, so its change may reach 2
    rows, mean, square = _effective_rows(changes, clusters), fmean(changes), fmean(each**2 for each in changes)
    count = rows + 2
    centre = mean * rows / count
    reach = _Z * math.sqrt(((square * rows + 1) / count - centre**2) / count)
    return {
        "difference": mean,
        "interval": [max(min(centre - reach, mean), -limit), min(max(centre + reach, mean), limit)],
        "rows": len(changes),
        "videos": len(set(clusters)),
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def joint_clusters(rows: Sequence[Sequence[Record]]) -> list[int]:
    """For each row, the first one in its cluster. Rows share a cluster if any of their records share a video."""
    parents, first = list(range(len(rows))), dict[Hashable, int]()

    def root(at: int) -> int:
        while parents[at] != at:
            parents[at] = parents[parents[at]]
            at = parents[at]
        return at

    for at, records in enumerate(rows):
        for side, record in enumerate(records):
            if record.video_group:
                low, high = sorted((root(at), root(first.setdefault((side, record.video_group), at))))
                parents[high] = low
    return [root(at) for at in range(len(rows))]


def _effective_rows(values: Sequence[float], clusters: Sequence[int]) -> float:
    """How many independent rows would give the mean this precision: the rows over the design effect.

    The variance is the jackknife's, leaving out one cluster at a time, and widened by Student's t as there may be few.
    The result is never above the number of rows, nor below what they would be worth if each cluster's rows were copies.
    """
    count, mean, sizes, sums = len(values), fmean(values), Counter(clusters), dict.fromkeys(clusters, 0.0)
    least = count**2 / sum(size**2 for size in sizes.values())
    if len(sizes) == 1 or min(values) == max(values):  # nothing shows how alike a video's rows are
        return least
    for value, cluster in zip(values, clusters, strict=True):
        sums[cluster] += value - mean
    freedom = len(sizes) - 1
    variance = freedom / len(sizes) * sum((sums[name] / (count - sizes[name])) ** 2 for name in sizes)
    independent = sum((value - mean) ** 2 for value in values) / (count - 1) / count
    design_effect = max(variance / independent * (_t_quantile(freedom) / _Z) ** 2, 1)
    return max(count / design_effect, least)


def _t_quantile(freedom: int) -> float:
    """Student's 97.5% point: exact for 1 and 2 degrees of freedom, and within 4% beyond by Fisher's expansion."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def describe_accuracy(found: Accuracy) -> str:
    low, high = found["interval"]
    return f"{found['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) on {_rows(found)}"


def describe_difference(found: Difference) -> str:
    low, high = found["interval"]
    return f"{found['difference']:+.1%} (95% interval {low:+.1%} to {high:+.1%}) on {_rows(found)}"


def difference_cell(found: Difference) -> str:
    """For a table, whose heading names the interval."""
    return "{:+.1%} ({:+.1%} to {:+.1%})".format(found["difference"], *found["interval"])


def _rows(found: Accuracy | Difference) -> str:
    rows, videos = found["rows"], found.get("videos", found["rows"])  # earlier releases saved no count of videos
    return f"{rows} rows" if videos == rows else f"{rows} rows of {videos} video{'s' if videos > 1 else ''}"
