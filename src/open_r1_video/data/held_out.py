"""Setting rows aside for evaluation, by video: a model that trained on a clip knows its other questions too."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.groups import choose_groups, group_names
from open_r1_video.data.samples import Sample
from open_r1_video.errors import UserError

# For `--eval_ratio auto`.
AUTO_RATIO = 0.05
AUTO_ROWS = 256  # that are evaluated, at most
_AUTO_MINIMUM = 50  # videos, so that a verdict is possible, unless that is more than one in `AUTO_FEWEST`
AUTO_FEWEST = 5  # videos of a source, or driving episodes; fewer are too few to split


def choose_held_out(
    data: SampleSet,
    ratio: float | None,
    seed: int,
    is_measurable: Callable[[Sample], bool] = lambda sample: True,
    trained: Sequence[bool] = (),
) -> list[Sample]:
    """The rows about `ratio` of the videos; None is `auto`. If any row has an answer, only videos with one are taken.

    `trained` tells for each row whether the starting model has trained on it. Such videos are not taken.
    """
    names, is_labelled = group_names(data.samples), _has_answers(data)
    known = {name for name, is_trained in zip(names, trained, strict=False) if is_trained}
    sources, candidates = defaultdict[str, set[str]](set), set[str]()
    for name, sample in zip(names, data.samples, strict=True):
        sources[sample.source if data.weights else ""].add(name)
        if name not in known and (sample.answer if is_labelled else is_measurable(sample)):
            candidates.add(name)
    taken, share = set[str](), AUTO_RATIO if ratio is None else ratio
    for own in sources.values():
        minimum = 1 if ratio else min(_AUTO_MINIMUM, len(own) // AUTO_FEWEST)
        if minimum:
            # An earlier run with another seed has trained on most of the videos that this seed draws.
            minimum = max(minimum, int(share * len(own) / 2)) if own & known else minimum
            taken |= choose_groups(own & candidates, share, seed, minimum, maximum=len(own) - 1)
    return [sample for name, sample in zip(names, data.samples, strict=True) if name in taken]


def with_same_clips(data: SampleSet, is_chosen: Callable[[Sample], bool], names: Sequence[object]) -> list[Sample]:
    """The chosen rows, and all that are in a group with one. `names` has each row's group."""
    chosen = {name for name, sample in zip(names, data.samples, strict=True) if is_chosen(sample)}
    return [sample for name, sample in zip(names, data.samples, strict=True) if name in chosen]


def move_out(data: SampleSet, taken: list[Sample]) -> SampleSet:
    if not taken or len(taken) == len(data):
        rows = "rows with answers," if _has_answers(data) else "rows"
        raise UserError(f"--eval_ratio needs {rows} about at least two different videos; copies of one do not count")
    numbers, is_labelled = {sample.origin.number for sample in taken}, _has_answers(data)
    graded = [each for each in data.samples if each.origin.number in numbers and (each.answer or not is_labelled)]
    data.samples = [sample for sample in data.samples if sample.origin.number not in numbers]
    if len(graded) < len(taken):
        data.warnings.append(f"{len(taken) - len(graded)} rows about held-out videos have no answer and are not used.")
    return SampleSet(len(graded), graded, weights=data.weights, reserved=taken)


def _has_answers(data: SampleSet) -> bool:
    return any(sample.answer for sample in data.samples)
