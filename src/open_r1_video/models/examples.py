"""A loader worker's job: a sample becomes two prompts that fit, and the pixels they show.

Lengths are settled on plans alone. Frames are decoded last, once, at their final sizes.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from open_r1_video.data.context import Context, key_frames
from open_r1_video.data.dataset import Skip
from open_r1_video.data.media.frame_cache import FrameCache
from open_r1_video.data.media.visuals import MediaReader, Visual
from open_r1_video.data.messages import Media, Turn, append_to_last_turn, media_in
from open_r1_video.data.samples import Origin, Sample
from open_r1_video.errors import RowError, UserError, one_line
from open_r1_video.models.family import Family, Pixels
from open_r1_video.models.prompts import Prompt, PromptEncoder
from open_r1_video.models.view import Caps, Viewer
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.prompts import PromptConfig

T = TypeVar("T")
Turns = tuple[Turn[Visual], ...]
# Ever shorter forms of something: how many there are, and how to make the i-th.
Ladder = tuple[int, Callable[[int], T]]

_SHRINK = 0.85
_LONGEST_TOKEN = 32  # characters, on average; longer text is refused without being tokenised
_SMALLEST_KEY_FRAME = 0.25  # of its area; below that, fewer frames say more than smaller ones


@dataclass(frozen=True)
class Example:
    origin: Origin
    student: Prompt
    teacher: Prompt
    pixels: Pixels
    context_truncated: bool
    context: Context[Visual]  # whole, before any of it gave way


class ExampleBuilder:
    def __init__(
        self, family: Family, config: PromptConfig, context_config: TeacherContextConfig, encode: Any = None
    ) -> None:
        self.family = family
        self.config = config
        self.context_config = context_config
        self.encode: PromptEncoder = encode or PromptEncoder(family, config.completion_prefix)
        self.cache = FrameCache(config.frame_cache_dir, config.frame_cache_gb * 1e9) if config.frame_cache_dir else None

    def viewer(self) -> Viewer:
        return Viewer(self.family, self.config, MediaReader(self.config.video_timeout, self.cache))

    def __call__(self, sample: Sample) -> Example | Skip:
        try:
            return self._build(sample, self.viewer())
        except RowError as error:
            return Skip(sample.origin, one_line(error))

    def _build(self, sample: Sample, viewer: Viewer) -> Example:
        student = self._fit_media(_plan(sample.turns, viewer), viewer, "the prompt")
        context: Context[Visual] = Context()
        if sample.teacher_turns:
            whole = _plan(sample.teacher_turns, viewer)
            teacher = self._fit_media(whole, viewer, "`teacher_prompt`")
        else:
            context = self._plan_context(sample, student, viewer)
            whole = append_to_last_turn(student, context.parts())
            teacher = whole if self._fits(whole) else self._fit_context(student, context, viewer)
        prompts = self.encode(student), self.encode(teacher)
        pixels = viewer.reader.pixels(visual for prompt in prompts for visual in prompt.visuals)
        return Example(sample.origin, *prompts, pixels, teacher != whole, context)

    def add_context(self, sample: Sample, example: Example, sections: Mapping[str, Any]) -> Example:
        """`example` with these text sections in its teacher's context. Only frames that must shrink are read again."""
        viewer = self.viewer()
        turns = (example.teacher if sample.teacher_turns else example.student).turns
        context = replace(example.context, **sections)
        whole = append_to_last_turn(turns, context.parts())
        try:
            teacher = self.encode(whole if self._fits(whole) else self._fit_context(turns, context, viewer))
            pixels = viewer.reader.pixels(visual for visual in teacher.visuals if visual not in example.pixels)
        except RowError as error:
            raise UserError(f"{sample.origin} was read a moment ago, but now: {error}") from error
        truncated = teacher.turns != whole or bool(sample.teacher_turns and example.context_truncated)
        return Example(sample.origin, example.student, teacher, {**example.pixels, **pixels}, truncated, context)

    def _fits(self, turns: Turns) -> bool:
        limit = self.config.max_prompt_length
        characters = sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))
        return characters <= _LONGEST_TOKEN * limit and len(self.encode(turns).ids) <= limit

    def _fit_media(self, turns: Turns, viewer: Viewer, what: str) -> Turns:
        """Lower the resolution, then the frame count."""
        if self._fits(turns):
            return turns
        caps = self._caps(media_in(turns))
        ladder = len(caps), lambda i: tuple(Turn(turn.role, _capped(turn.parts, caps[i], viewer)) for turn in turns)
        turns = _first_fit(turns, ladder, self._fits)
        if not self._fits(turns):
            raise RowError(
                f"{what} has {len(self.encode(turns).ids)} tokens with its media at their smallest, "
                f"and --max_prompt_length is {self.config.max_prompt_length}"
            )
        return turns

    def _plan_context(self, sample: Sample, student: Turns, viewer: Viewer) -> Context[Visual]:
        video = next((visual for visual in media_in(student) if visual.kind == "video"), None)
        frames = sample.context.frames
        if sample.key_spans and video:
            frames = key_frames(video.media, viewer.reader.index(video.media), sample.key_spans, self.context_config)

        def plan_frame(media: Media) -> Visual:
            bound = self.context_config.teacher_frame_max_pixels
            if bound or not video:
                return viewer.plan(media, Caps(bound or math.inf))
            visual = viewer.plan(media, Caps(math.prod(video.size)))
            same_source_size = viewer.reader.size(media) == viewer.reader.size(video.media)
            return replace(visual, size=video.size) if same_source_size else visual

        given = sample.context
        [prebuilt] = _plan([Turn("user", given.prebuilt)], viewer)
        planned = tuple((label, plan_frame(media)) for label, media in frames)
        return Context(planned, given.answer, given.moments, given.reasoning, prebuilt.parts)

    def _fit_context(self, student: Turns, context: Context[Visual], viewer: Viewer) -> Turns:
        """The context gives way, least useful part first. The answer stays."""

        def fits(context: Context[Visual]) -> bool:
            return self._fits(append_to_last_turn(student, context.parts()))

        def smaller_frames(c: Context[Visual]) -> Ladder[Context[Visual]]:
            largest = max((math.prod(visual.size) for _, visual in c.frames), default=0)
            caps = _shrinking(largest, max(largest * _SMALLEST_KEY_FRAME, self.config.min_pixels))
            return len(caps), lambda i: replace(c, frames=tuple((t, _cap(v, caps[i], viewer)) for t, v in c.frames))

        def fewer_frames(c: Context[Visual]) -> Ladder[Context[Visual]]:
            count = len(c.frames)
            return count, lambda i: replace(c, frames=_spread(c.frames, count - 1 - i))

        def smaller_prebuilt_media(c: Context[Visual]) -> Ladder[Context[Visual]]:
            caps = self._caps(part for part in c.prebuilt if isinstance(part, Visual))
            return len(caps), lambda i: replace(c, prebuilt=_capped(c.prebuilt, caps[i], viewer))

        def shorter_reasoning(c: Context[Visual]) -> Ladder[Context[Visual]]:
            return len(c.reasoning), lambda i: replace(c, reasoning=c.reasoning[: -1 - i].rstrip())

        def fewer_moments(c: Context[Visual]) -> Ladder[Context[Visual]]:
            lines = c.moments.splitlines()
            return len(lines), lambda i: replace(c, moments="\n".join(lines[: -1 - i]))

        def shorter_prebuilt(c: Context[Visual]) -> Ladder[Context[Visual]]:
            units = [unit for part in c.prebuilt for unit in (part if isinstance(part, str) else [part])]
            return len(units), lambda i: replace(c, prebuilt=tuple(units[: -1 - i]))

        def shorter_feedback(c: Context[Visual]) -> Ladder[Context[Visual]]:
            return len(c.feedback), lambda i: replace(c, feedback=c.feedback[: -1 - i].rstrip())

        pictures = smaller_frames, fewer_frames, smaller_prebuilt_media
        for step in (*pictures, shorter_reasoning, fewer_moments, shorter_feedback, shorter_prebuilt):
            context = _first_fit(context, step(context), fits)
            if fits(context):
                break
        # Where the student's prompt leaves no room even for the answer, the teacher's copy of the video shrinks.
        return self._fit_media(append_to_last_turn(student, context.parts()), viewer, "the prompt with its answer")

    def _caps(self, visuals: Iterable[Visual]) -> list[Caps]:
        shown = list(visuals)
        least = self.config.min_pixels
        caps = _shrinking(max((math.prod(visual.size) for visual in shown), default=0), least)
        longest = max((len(visual.frames) for visual in shown), default=0)
        return caps + [Caps(least, frames) for frames in range(longest - 1, 0, -1)]


class Examples:
    """A torch dataset."""

    def __init__(self, samples: Sequence[Sample], builder: ExampleBuilder) -> None:
        self.samples = samples
        self.builder = builder

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example | Skip:
        return self.builder(self.samples[index])


def _first_fit(value: T, ladder: Ladder[T], fits: Callable[[T], bool]) -> T:
    """The longest form on the ladder that fits, or else its shortest."""
    count, make = ladder
    if not count:
        return value
    return make(bisect.bisect_left(range(count - 1), True, key=lambda i: fits(make(i))))


def _shrinking(largest: float, smallest: float) -> list[Caps]:
    caps = []
    while largest > smallest:
        largest = max(largest * _SHRINK, smallest)
        caps.append(Caps(largest))
    return caps


def _spread(items: tuple[T, ...], count: int) -> tuple[T, ...]:
    return tuple(items[int(at)] for at in (np.arange(count) + 0.5) * len(items) / max(count, 1))


def _plan(turns: Sequence[Turn[Media]], viewer: Viewer) -> Turns:
    return tuple(
        Turn(turn.role, tuple(part if isinstance(part, str) else viewer.plan(part, Caps()) for part in turn.parts))
        for turn in turns
    )


def _cap(visual: Visual, caps: Caps, viewer: Viewer) -> Visual:
    """Never larger than it was, although a cap may be above an earlier one."""
    pixels, frames = math.prod(visual.size), max(len(visual.frames), 1)
    if pixels <= caps.pixels and frames <= caps.frames:
        return visual
    return viewer.plan(visual.media, Caps(min(caps.pixels, pixels), min(caps.frames, frames)))


def _capped(parts: Sequence[str | Visual], caps: Caps, viewer: Viewer) -> tuple[str | Visual, ...]:
    return tuple(part if isinstance(part, str) else _cap(part, caps, viewer) for part in parts)
