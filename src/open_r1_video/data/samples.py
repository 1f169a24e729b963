"""One row, in any form that we read, as a typed sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from open_r1_video.data import text
from open_r1_video.data.context import Context, Moment, Span, list_moments, read_moments, spans_of
from open_r1_video.data.formats.fields import Fields, plain_name
from open_r1_video.data.formats.forms import MARK, Question, read_questions
from open_r1_video.data.formats.options import Convention, readings
from open_r1_video.data.formats.tables import unpack
from open_r1_video.data.media.locator import Locator, is_video
from open_r1_video.data.messages import Media, Turn, media_fields, media_in, parse_content, parse_prompt, without_nulls
from open_r1_video.errors import MissingField, RowError
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.prompts import DEFAULT_PROMPT_TEMPLATE
from open_r1_video.tasks.task import Problem

_SECTIONS = ("answer", "temporal_text", "temporal_frames", "reasoning")
_PREBUILT = ("text", "image", "video", "images", "videos")


class Origin(NamedTuple):
    number: int  # the question's index in the data, which seeds its rollouts
    id: Any
    file: str | None
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line} (id {self.id})" if self.file else f"row {self.line} (id {self.id})"


@dataclass(slots=True)
class Sample:
    origin: Origin
    turns: tuple[Turn[Media], ...]
    context: Context[Media] = Context()
    key_spans: tuple[Span, ...] = ()  # become key frames once the video is open
    teacher_turns: tuple[Turn[Media], ...] = ()  # a whole prompt for the teacher, in place of a context
    answer: str = ""  # the letter, where there are options
    options: Mapping[str, str] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()  # what the user should know of a row that is still usable
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # for users' functions
    form: str = ""
    question: str = ""  # with its options; empty where the prompt is prebuilt
    reasoning: str = ""
    moments: Sequence[Moment] = ()
    problem_type: str = ""
    category: str = ""
    reply: str | None = ""  # as in `Question`
    targets: tuple[str, ...] = ()  # for SFT, the replies to its last user turns
    references: tuple[str, ...] = ()  # every accepted answer; `answer` is the first
    spans: tuple[Span, ...] = ()  # where the answer is in the video, in seconds: the truth for temporal grounding
    duration: float | None = None  # the video's length in seconds, where the row gives it
    source: str = ""  # the name of its file or dataset in a mixture

    @property
    def problem(self) -> Problem:
        """What a task needs to grade a reply."""
        question = self.question or "\n".join(part for part in self.turns[-1].parts if isinstance(part, str))
        return Problem(
            self.answer, self.options, self.problem_type, self.references, self.spans, question, self.duration, self.row
        )

    @property
    def has_context(self) -> bool:
        return bool(self.context != Context() or self.key_spans or self.teacher_turns)

    @property
    def video(self) -> Media | None:
        """The student's first video, which the grounding's times refer to."""
        return next((media for media in media_in(self.turns) if media.kind == "video"), None)

    def without_context(self) -> "Sample":
        return replace(self, context=Context(), key_spans=(), teacher_turns=())

    def all_media(self) -> Iterator[Media]:
        yield from media_in((*self.turns, *self.teacher_turns))
        yield from (frame for _, frame in self.context.frames)
        yield from (part for part in self.context.prebuilt if isinstance(part, Media))


class RowReader:
    """Decides each row's form by itself, so one file may mix forms."""

    def __init__(
        self,
        base_dir: str | Locator | None = None,
        config: TeacherContextConfig | None = None,
        prompt_template: str = DEFAULT_PROMPT_TEMPLATE,
        context_field: str | None = "teacher_context",
        *,
        fields: Fields | None = None,
        answer_format: str = "auto",
    ) -> None:
        self.locate = base_dir if isinstance(base_dir, Locator) else Locator(base_dir)
        self.config = config or TeacherContextConfig()
        self.prompt_template = prompt_template
        self.context_field = context_field
        self.fields = fields or Fields({})
        self.answer_format = answer_format
        self._context_key = plain_name(context_field)

    def __call__(self, row: Any, origin: Origin) -> Sample:
        """A row's first question, by itself. `load_samples` reads them all, in the light of the whole file."""
        named = self.named(row)
        question = self.questions(named, row)[0]
        if question.readings:
            question.answer = Convention(self.answer_format).choose(question.answer, question.readings)
        return self.sample(question, named, row, origin)

    def named(self, row: Any) -> dict[str, Any]:
        if not isinstance(row, (dict, Mapping)):
            raise row if isinstance(row, RowError) else RowError(f"a row must be an object, not {type(row).__name__}")
        return self.fields(row)

    def questions(self, named: Mapping[str, Any], row: Mapping[str, Any]) -> list[Question]:
        try:
            questions = read_questions(named, self.locate)
        except MissingField as error:
            raise RowError(f"{error}; {describe_fields(row)}; --field_map gives other names") from None
        return questions[:1] if named.get("prompt") else questions

    def sample(self, question: Question, named: Mapping[str, Any], row: Mapping[str, Any], origin: Origin) -> Sample:
        """`question.answer` is settled by now."""
        grounding, config = named.get("temporal_grounding"), self.config
        moments = read_moments(unpack(grounding)) if grounding else ()
        is_prebuilt = named.get("prompt") and (question.form != "plain" or "question" in named)
        turns = (
            parse_prompt(unpack(named["prompt"]), question.media, self.locate) if is_prebuilt else self._ask(question)
        )
        sample = Sample(
            origin,
            turns,
            answer=question.answer,
            options=question.options,
            row=row,
            form=question.form,
            reply=question.reply,
        )
        sample.question, sample.reasoning, sample.moments = (
            "" if is_prebuilt else question.text,
            question.reasoning,
            moments,
        )
        sample.problem_type = str(named.get("problem_type", "")).strip().lower()
        sample.category = str(named.get("category", sample.problem_type)).strip()
        given = named.get(self._context_key)
        if is_prebuilt:
            self._find_answer(sample, named.get("answer"), given)
        sample.references = (sample.answer,) if sample.answer else ()
        if named.get("conversations") or moments or (given is None and question.form != "prebuilt prompt"):
            sample.context = self.annotated_context(sample.answer, sample.options, moments, question.reasoning)
            if config.include_temporal_video and sample.video:
                sample.key_spans = spans_of(moments, config)
        elif given is not None:
            sample.context = self._prebuilt_context(unpack(given))
        elif named.get("teacher_prompt"):
            shown = question.media or list(media_in(turns))
            sample.teacher_turns = parse_prompt(unpack(named["teacher_prompt"]), shown, self.locate)

        if not question.media and not any(media_in(turns)):
            is_text = is_prebuilt or named.get("data_type") == "text"
            if not is_text and (moments or _expects_media(row, self.fields)):
                raise RowError(f"the question is about a video, but the row has no `video`; {describe_fields(row)}")
            sample.remarks += ("have no video or image, and are read as text alone",)
        if any(moment.span is None for moment in moments):
            sample.remarks += ("have a key moment whose time cannot be read; it is listed last and gets no frames",)
        return sample

    def annotated_context(
        self, answer: str, options: Mapping[str, str], moments: Sequence[Moment], reasoning: str
    ) -> Context[Media]:
        """The text sections that the flags allow."""
        config = self.config
        return Context(
            (),
            text.complete_answer(answer, options) if config.include_answer else "",
            list_moments(moments[: config.max_temporal_segments]) if moments and config.include_temporal_text else "",
            reasoning if config.include_reasoning else "",
        )

    def _ask(self, question: Question) -> tuple[Turn[Media], ...]:
        """Media comes first, unless there is one mark in the text for each of several."""
        pieces = MARK.split(question.text)[::2] if len(question.media) > 1 else []
        parts: tuple[str | Media, ...]
        if pieces and len(pieces) == len(question.media) + 1:
            before, _, after = self.prompt_template.partition("{question}")
            between = (part for pair in zip(question.media, pieces[1:], strict=True) for part in pair)
            parts = tuple(part for part in (before, pieces[0], *between, after) if part)
        else:
            parts = (*question.media, self.prompt_template.replace("{question}", question.text))
        return (Turn("system", (question.system,)), Turn("user", parts)) if question.system else (Turn("user", parts),)

    def _find_answer(self, sample: Sample, answer: Any, context: Any) -> None:
        """For grading a prebuilt prompt."""
        asked = "\n".join(part for part in sample.turns[-1].parts if isinstance(part, str))
        sample.options = sample.options or text.extract_question_and_options(asked)[1]
        given = sample.answer, answer, context.get("answer") if isinstance(context, Mapping) else None
        said = next((str(value) for value in given if isinstance(value, str | int | float) and value != ""), "")
        said = text.split_reply(said).answer
        sample.answer = next(iter(readings(said, sample.options, with_indexes=False).values()), said)

    def _prebuilt_context(self, value: Any) -> Context[Media]:
        if isinstance(value, str):
            value = {"text": value}
        if isinstance(value, list | tuple):
            return Context(prebuilt=tuple(part for part in parse_content(value, self.locate) if part))
        if not isinstance(value, Mapping):
            raise RowError(f"`{self.context_field}` must be text, a list or an object, not {type(value).__name__}")
        value = without_nulls(value)
        if unknown := [key for key in value if key not in (*_SECTIONS, *_PREBUILT)]:
            known = ", ".join((*_PREBUILT[:3], *_SECTIONS))
            raise RowError(f"`{self.context_field}` has the unknown key {unknown[0]!r}; known keys are {known}")
        answer, moments, reasoning, extra = (
            self._text(value, key) for key in ("answer", "temporal_text", "reasoning", "text")
        )
        frames = parse_content(value.get("temporal_frames", []), self.locate)
        labels = [part for part in frames[::2] if isinstance(part, str)]
        images = [part for part in frames[1::2] if isinstance(part, Media)]
        if not len(labels) == len(images) == len(frames) / 2:
            raise RowError("`temporal_frames` must alternate a text item (the time) and an image item")
        texts = [f"\n\n{extra}"] if extra.strip() else []
        prebuilt: tuple[str | Media, ...] = (*texts, *media_fields(value, self.locate))
        return self._included(Context(tuple(zip(labels, images, strict=True)), answer, moments, reasoning, prebuilt))

    def _text(self, context: Mapping[str, Any], key: str) -> str:
        value = context.get(key, "")
        if not isinstance(value, str | int | float):
            raise RowError(f"`{key}` in `{self.context_field}` is not text")
        return str(value)

    def _included(self, context: Context[Media]) -> Context[Media]:
        return replace(
            context,
            frames=context.frames if self.config.include_temporal_video else (),
            answer=context.answer if self.config.include_answer else "",
            moments=context.moments if self.config.include_temporal_text else "",
            reasoning=context.reasoning if self.config.include_reasoning else "",
        )


def describe_fields(row: Mapping[str, Any]) -> str:
    return f"its fields are {', '.join(map(str, without_nulls(row))) or 'all empty'}"


def _expects_media(row: Mapping[str, Any], fields: Fields) -> bool:
    """Whether a row has an empty cell for its video, or names one in a field that we do not know."""
    if any(value is None and plain_name(name) in ("video", "path", "video_id") for name, value in row.items()):
        return "image" not in map(plain_name, row) and "question" in fields(row)
    return any(isinstance(value, str) and is_video(value) for name, value in row.items() if not fields.knows(name))
