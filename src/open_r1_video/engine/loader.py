"""The training data's order, and the workers that prepare it ahead of the step."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from open_r1_video.data.clips import clip_of, grouped
from open_r1_video.data.epochs import GAP, Epochs
from open_r1_video.data.samples import Sample
from open_r1_video.data.workers import WorkerLoader
from open_r1_video.engine.arguments import RunConfig, data_seed, steps_per_epoch
from open_r1_video.models.example_builder import Examples
from open_r1_video.settings.mixture import read_mixture

T = TypeVar("T")
_GROUPS_FOOTAGE_SINCE = 3  # a version of the defaults; a run that began earlier keeps its order


def likely_tokens(sample: Sample, args: RunConfig) -> float:
    """A guess at a prompt's length that opens no file: a video fills its budget, and an image an eighth of it."""
    parts = (part for turn in sample.turns for part in turn.parts)
    return sum(
        len(part) / 4 if isinstance(part, str) else args.max_video_tokens / (1 if part.kind == "video" else 8)
        for part in parts
    )


def clip_groups(samples: Sequence[Sample], args: RunConfig, defaults_version: int) -> np.ndarray | None:
    """A number for each sample, equal for those that follow each other in an epoch. None if each stands alone."""
    if args.group_by_video is False or (args.group_by_video is None and defaults_version < _GROUPS_FOOTAGE_SINCE):
        return None
    sources = read_mixture(args.mixture, "--mixture") if args.mixture else {}
    footage = {name for name, source in sources.items() if source.get("video_dir")}
    if not (args.group_by_video or args.video_dir or footage):
        return None
    numbers, repeats, groups = dict[Hashable, int](), Counter[Hashable](), []
    for at, sample in enumerate(samples):
        # A mixture's weight repeats rows. Each repeat of a clip is a group, or a step would hold a row several times.
        row = clip_of(sample), id(sample.turns)  # a repeat has its original's `turns` object
        repeats[row] += 1
        is_grouped = args.group_by_video or args.video_dir or sample.source in footage
        groups.append(numbers.setdefault((sample.source, row[0], repeats[row]) if is_grouped else at, len(numbers)))
    return np.array(groups) if len(numbers) < len(samples) else None


class RankBatches:
    """This rank's rows. A step's rows depend on the seed and the step's total size, not on how it is split.

    A step has as many batches as micro-batches, but `Step.split` forms those. A batch is one worker's job, and has all
    of this rank's rows about a clip. It may be empty, because repeating rows would count them twice.
    """

    def __init__(
        self,
        costs: Sequence[float],
        args: RunConfig,
        epochs: Epochs | None = None,
        samples: Sequence[object] = (),
        groups: np.ndarray | None = None,
    ) -> None:
        """`groups` are from `clip_groups`."""
        self.groups = groups
        self.costs, self.epochs, self.samples = costs, epochs or Epochs(range(len(costs))), samples
        self.reply_cost = args.num_generations * args.max_completion_length / 2 if args.workload.samples else 0
        self.rank, self.ranks = args.process_index, args.world_size
        self.size, self.step_rows = args.per_device_train_batch_size, args.step_rows
        self.steps, self.repeats = steps_per_epoch(len(self.epochs), args), args.workload.repeats
        self.seed = data_seed(vars(args))
        self.shuffle = args.train_sampling_strategy == "random"
        self.epoch = 0
        self.start = 0  # batches of the next pass that a resumed run has already seen

    def __len__(self) -> int:
        return sum(count for _, count in self._steps(self.epochs.indices(self.seed, 0)))

    def __iter__(self) -> Iterator[list[int]]:
        start, self.start = self.start, 0
        for rows, count in self._steps(self._order()):
            if start < count:
                clips = self._own_clips(rows)
                for numbers in np.array_split(np.arange(len(clips)), count)[start:]:
                    yield [row for number in numbers for row in clips[number]]
            start = max(start - count, 0)

    def _order(self) -> np.ndarray:
        order, rng = self.epochs.indices(self.seed, self.epoch), np.random.default_rng([self.seed, self.epoch])
        if self.shuffle:
            rng.shuffle(order)
        if self.groups is None:
            return order
        _, firsts, group = np.unique(self.groups[order], return_index=True, return_inverse=True)
        # After a shuffle, large groups tend to occur first, so the groups' order is drawn anew.
        places = rng.permutation(len(firsts)) if self.shuffle else firsts
        return order[np.argsort(places[group], kind="stable")]

    def _steps(self, order: np.ndarray) -> Iterator[tuple[list[int], int]]:
        """Each step's rows on all ranks, and its number of micro-batches."""
        width = self.ranks * self.size
        for step in range(self.steps):
            rows = order[step // self.repeats * self.step_rows :][: self.step_rows]
            # Trainer lets only an epoch's very last step have fewer micro-batches.
            micro_batches = math.ceil((len(rows) if step == self.steps - 1 else self.step_rows) / width)
            yield rows[rows != GAP].tolist(), micro_batches

    def _own_clips(self, rows: list[int]) -> list[list[int]]:
        """This rank's rows, by clip. Each clip goes to the least loaded rank that has room for all of it."""
        clips = grouped(rows, self._clip)
        if self.ranks == 1:
            return clips
        room, loads, own = [math.ceil(len(rows) / self.ranks)] * self.ranks, [0.0] * self.ranks, []
        for clip in sorted(clips, key=lambda clip: (-len(clip), -self._cost(clip))):
            while clip:
                _, _, rank = min((-min(room[each], len(clip)), loads[each], each) for each in range(self.ranks))
                taken, clip = clip[: room[rank]], clip[room[rank] :]
                room[rank] -= len(taken)
                loads[rank] += self._cost(taken)
                if rank == self.rank:
                    own.append(taken)
        return own

    def _clip(self, row: int) -> Hashable:
        return clip_of(self.samples[row]) if row < len(self.samples) else row

    def _cost(self, clip: list[int]) -> float:
        """A prompt is nearly all video, so the shortest stands for the prefix that is computed once."""
        costs = [self.costs[row] for row in clip]
        return sum(costs) - (len(clip) - 1) * min(costs) + len(clip) * self.reply_cost


class TrainLoader(WorkerLoader):
    def __init__(
        self,
        examples: Examples,
        costs: Sequence[float],
        args: RunConfig,
        epochs: Epochs | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        self.batches = RankBatches(costs, args, epochs, examples.samples, groups)
        workers = args.dataloader_num_workers
        # Enough in flight that the whole next step is ready when this one ends.
        wanted = args.gradient_accumulation_steps * args.workload.rollout_steps
        ahead = args.dataloader_prefetch_factor or max(2, math.ceil(wanted / max(workers, 1)))
        super().__init__(
            examples,
            batch_sampler=self.batches,
            num_workers=workers,
            prefetch_factor=ahead if workers else None,
            persistent_workers=args.dataloader_persistent_workers and workers > 0,
            multiprocessing_context=args.dataloader_multiprocessing_context if workers else None,
        )

    def set_epoch(self, epoch: int) -> None:
        self.batches.epoch = epoch


class ReadAhead(Generic[T]):
    """An epoch's batches, with a look at later ones."""

    def __init__(self) -> None:
        self._epoch: Iterator[T] = iter(())
        self._held: list[T] = []

    def take(self, epoch: Iterator[T], count: int) -> list[T]:
        if epoch is not self._epoch:
            self._epoch, self._held = epoch, []
        taken = self.peek(count)
        del self._held[:count]
        return taken

    def peek(self, count: int) -> list[T]:
        self._held += itertools.islice(self._epoch, max(count - len(self._held), 0))
        return self._held[:count]
