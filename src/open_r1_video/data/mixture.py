"""What a mixture adds to plain reading: a limit and a weight for each source."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.epochs import Epochs
from open_r1_video.data.samples import Sample
from open_r1_video.errors import UserError
from open_r1_video.settings.mixture import Mixture

_MOST_SAMPLES = 50_000_000  # repeats are held in memory


def select_sources(data: SampleSet, mixture: Mixture, max_skipped_ratio: float, seed: int) -> None:
    """Refuse a source with too many bad rows, however small it is beside the others, and apply the limits."""
    samples, kept = by_source(data.samples), []
    for name, source in mixture.items():
        skipped = [skip for skip in data.skipped if skip.origin.source == name]
        missing = sum(skip.reason.endswith("does not exist") for skip in skipped)
        own = SampleSet(len(samples[name]) + len(skipped), samples[name], skipped, missing)
        try:
            own.require_usable(max_skipped_ratio)
        except UserError as error:
            raise UserError(f"in the source {name}, {error}") from None
        # A conversation's questions share a row, and stay together.
        rows = list(dict.fromkeys((id(sample.row), sample.origin.line) for sample in samples[name]))
        chosen = set(random.Random(f"{seed} {name}").sample(rows, min(source.get("limit", len(rows)), len(rows))))
        kept += [sample for sample in samples[name] if (id(sample.row), sample.origin.line) in chosen]
    data.samples = kept
    data.weights = {name: source.get("weight", 1.0) for name, source in mixture.items()}


def repeat_by_weight(data: SampleSet) -> None:
    """Make an epoch hold each source's samples `weight` times over. A fraction takes other samples in each epoch.

    Each repeat is a sample with a number of its own, so two that meet in a step get rollouts of their own.
    """
    if all(weight == 1 for weight in data.weights.values()):
        return
    if (total := sum(data.weights[sample.source] for sample in data.samples)) > _MOST_SAMPLES:
        raise UserError(f"the weights make an epoch of {total:,.0f} rows; a weight is how often a row is seen in one")
    places = defaultdict(list)
    for at, sample in enumerate(data.samples):
        places[sample.source].append(at)
    always, rotating = [], []
    for name, originals in places.items():
        passes, rest = divmod(max(round(data.weights[name] * len(originals)), 1), len(originals))
        for repeat in range(passes + bool(rest)):
            indices = _add_repeats(data, originals) if repeat else originals
            if repeat < passes:
                always += indices
            else:
                rotating.append((indices, rest))
    data.epochs = Epochs(always, rotating)


def _add_repeats(data: SampleSet, originals: Sequence[int]) -> list[int]:
    start = len(data)
    for at in originals:
        data.samples.append(replace(data[at], origin=data[at].origin._replace(number=data.rows)))
        data.rows += 1
        data.repeats += 1
    return list(range(start, len(data)))


def by_source(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.source].append(sample)
    return groups


def describe_shares(data: SampleSet) -> str:
    """Each source's rows in an epoch."""
    indices = data.epochs.indices(0, 0) if data.epochs else range(len(data))
    counts = Counter(data[at].source for at in indices if at >= 0)
    return ", ".join(f"{name} {count} ({count / counts.total():.0%})" for name, count in counts.items())


def weighted_accuracy(data: SampleSet, lines: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Evaluation repeats no row. Where weights differ, they give this further mean of the predictions' scores."""
    if len(set(data.weights.values())) < 2:
        return {}
    weight_of = {sample.origin.id: data.weights[sample.source] for sample in data.samples}
    return {"weighted_accuracy": fmean([line["score"] for line in lines], [weight_of[line["id"]] for line in lines])}
