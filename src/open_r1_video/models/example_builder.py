"""A loader worker's job: a sample becomes a prompt that fits, and the pixels that it shows.

Lengths are settled on plans alone. Frames are decoded last, once, at their final sizes.
"""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Self, TypeVar, cast

from open_r1_video.data.clips import clip_of
from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.data.media.frame_cache import FrameCache
from open_r1_video.data.media.visuals import MediaReader, Visual
from open_r1_video.data.messages import Media, Turn, media_in
from open_r1_video.data.samples import Origin, Sample
from open_r1_video.errors import RowError, notify_once, one_line
from open_r1_video.models.family import Family, Pixels
from open_r1_video.models.prompts import Prompt, PromptEncoder
from open_r1_video.models.shrinking import Parts, ShorterForms, capped, media_caps
from open_r1_video.models.view import Viewer
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.tasks.task import UNKNOWN_DURATION, duration_text

Row = TypeVar("Row")
Built = TypeVar("Built")
Turns = tuple[Turn[Visual], ...]
Encode = Callable[[Turns], Prompt]

LONGEST_TOKEN = 32  # characters, on average; longer text is refused without being tokenised


@dataclass(frozen=True)
class Example:
    origin: Origin
    student: Prompt
    teacher: Prompt  # the student's, where there is no teacher or no context
    pixels: Pixels
    context_truncated: bool = False
    # The teacher's prompt in pieces, so that it can be fitted again once hindsight is added.
    teacher_base: Turns = ()
    context: tuple[Parts, ...] = ()  # each section's content, before any was shortened
    view_notes: Mapping[str, str] = field(default_factory=dict)  # how the teacher's view fell short, by metric


class ExampleBuilder:
    """Builds the student's prompt. It holds no weights, so it can be sent to loader workers."""

    _reader: MediaReader | None = None

    def __init__(self, family: Family, config: PromptConfig, encode: Encode | None = None) -> None:
        """`encode` replaces the model's own chat template and tokenizer, for a model behind a server."""
        self.family = family
        self.config = config
        self.encode = cast(PromptEncoder, encode) or _encoder(family, config)
        self.cache = FrameCache(config.frame_cache_dir, config.frame_cache_gb * 1e9) if config.frame_cache_dir else None

    def __call__(self, sample: Sample) -> Example | Skip:
        try:
            viewer = self.viewer()
            if sample.spans and sample.video:
                sample.require_answer_inside(viewer.reader.index(sample.video).duration)
            return self.build(sample, self.fit_media(plan_turns(sample.turns, viewer), viewer, "the prompt"), viewer)
        except RowError as error:
            return Skip(sample.origin, one_line(error))

    def headlines(self, samples: Sequence[Sample]) -> dict[str, str]:
        """What the model is shown, for the banner."""
        return {"Frames": self.config.describe()}

    def build(self, sample: Sample, student: Turns, viewer: Viewer) -> Example:
        """From the student's turns, which fit."""
        prompt = self.encode(student)
        return Example(sample.origin, prompt, prompt, viewer.reader.pixels(prompt.visuals))

    def check_rows(self, samples: Sequence[Sample]) -> list[str]:
        """Refuse settings that do nothing for these rows, or return warnings."""
        return []

    def context_of(self, sample: Sample) -> list[str | Media]:
        """What a teacher is told of the row, before any media is opened."""
        return []

    def viewer(self) -> Viewer:
        return Viewer(self.family, self.config, self._reader or MediaReader(self.config.video_timeout, self.cache))

    def for_one_clip(self) -> Self:
        """A copy whose examples share their decoded frames, which it keeps."""
        made = copy.copy(self)
        made._reader = self.viewer().reader
        return made

    def fits(self, turns: Turns) -> bool:
        limit = self.config.max_prompt_length
        return _characters(turns) <= LONGEST_TOKEN * limit and len(self.encode(turns).ids) <= limit

    def fit_media(self, turns: Turns, viewer: Viewer, what: str) -> Turns:
        """Shrink the media until the prompt fits. `what` names the prompt, should it never fit."""
        if self.fits(turns):
            return turns
        if (characters := _characters(turns)) > LONGEST_TOKEN * (limit := self.config.max_prompt_length):
            raise RowError(f"{what} has {characters:,} characters, and --max_prompt_length is {limit} tokens")
        caps = media_caps(media_in(turns), viewer)

        def smaller(at: int) -> Turns:
            return tuple(Turn(turn.role, capped(turn.parts, caps[at], viewer)) for turn in turns)

        fitted = ShorterForms(len(caps), smaller).longest_that(self.fits) if caps else turns
        if not self.fits(fitted):
            raise RowError(
                f"{what} has {len(self.encode(fitted).ids)} tokens with its media at their smallest, "
                f"and --max_prompt_length is {self.config.max_prompt_length}"
            )
        return fitted


class Examples(Generic[Row, Built]):
    """A torch dataset that builds each row when it is asked for."""

    def __init__(self, samples: Sequence[Row], builder: Callable[[Row], Built]) -> None:
        self.samples = samples
        self.builder = builder

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Built:
        return self.builder(self.samples[index])

    def __getitems__(self, indices: Sequence[int]) -> list[Built]:
        """A loader's batch. Neighbouring rows about one clip decode it once."""
        built: list[Built] = []
        for _, rows in itertools.groupby((self.samples[index] for index in indices), clip_of):
            builder: Callable = (
                self.builder.for_one_clip() if isinstance(self.builder, ExampleBuilder) else self.builder
            )
            built += map(builder, rows)
        return built


def warnings_about(data: SampleSet, builder: object) -> list[str]:
    """The rows' own and the builder's. A method with its own kind of row may have any callable as its builder."""
    return data.warnings + (builder.check_rows(data.samples) if isinstance(builder, ExampleBuilder) else [])


def plan_turns(turns: Sequence[Turn[Media]], viewer: Viewer) -> Turns:
    """Choose the media's frames and sizes, and fill in the video's length where the row did not give it."""

    def with_duration(part: str | Media) -> str | Media:
        if not isinstance(part, str) or UNKNOWN_DURATION not in part:
            return part
        if not (video := next((media for media in media_in(turns) if media.kind == "video"), None)):
            raise RowError("its prompt gives a video's length, and it has neither a video nor a `duration`")
        return part.replace(UNKNOWN_DURATION, duration_text(viewer.reader.index(video).duration))

    return tuple(Turn(turn.role, viewer.plan_parts(map(with_duration, turn.parts))) for turn in turns)


def _characters(turns: Turns) -> int:
    return sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))


def _encoder(family: Family, config: PromptConfig) -> PromptEncoder:
    encoder = PromptEncoder(family, config.completion_prefix, config.template_variables())
    switchable = "enable_thinking" in str(family.processor.chat_template)
    if switchable and "<think>" in config.prompt_template and encoder.skips_thought:
        notify_once(
            "Warning: the chat template has thinking off, although --prompt_template asks for <think>. "
            """Give --chat_template_kwargs '{"enable_thinking": true}', or another --prompt_template."""
        )
    return encoder
