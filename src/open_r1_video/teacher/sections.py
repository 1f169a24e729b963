"""The built-in sections of the teacher's context. Each class says where its content comes from, and how it shrinks."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from open_r1_video.data.context import key_frames
from open_r1_video.data.media.visuals import Visual
from open_r1_video.data.messages import M, Media, Turn, media_in
from open_r1_video.data.samples import Sample
from open_r1_video.errors import UserError, one_line
from open_r1_video.models.shrinking import Parts, ShorterForms, capped, pixel_caps
from open_r1_video.models.view import Caps, Viewer
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.tasks.replies import split_reply
from open_r1_video.teacher.section import Content, ContextSection, Shrink, as_parts, cut_from_end, smaller_media
from open_r1_video.user_code import load_function, name_of

if TYPE_CHECKING:  # check-data puts a context into words, and starts without torch
    from open_r1_video.generation.rollout import Rollout

FeedbackFunction = Callable[[str, Mapping[str, object]], str | None]

_SMALLEST_KEY_FRAME = 0.25  # of its area; below that, fewer frames say more than smaller ones


def _shorter_text(parts: Parts, viewer: Viewer) -> ShorterForms[Parts]:
    text = "".join(map(str, parts))
    return ShorterForms(len(text), lambda at: _text(text[: -1 - at].rstrip()))


def _fewer_lines(parts: Parts, viewer: Viewer) -> ShorterForms[Parts]:
    lines = "".join(map(str, parts)).splitlines()
    return ShorterForms(len(lines), lambda at: _text("\n".join(lines[: -1 - at])))


def _text(text: str) -> Parts:
    return (text,) if text else ()


class KeyFrames(ContextSection):
    """Frames from the key moments, each after its time."""

    heading = "[Key Temporal Frames]\nThe following frames are sampled from key moments. Use them as reference:\n"

    def __init__(self, config: TeacherContextConfig) -> None:
        self.config = config
        self.shrinks = Shrink(10, self._smaller), Shrink(20, self._fewer)

    def from_row(self, sample: Sample) -> Content:
        return [part for frame in sample.context.frames for part in frame]

    def is_in_row(self, sample: Sample) -> bool:
        return bool(sample.context.frames or sample.key_spans)

    def plan(self, sample: Sample, student: Sequence[Turn[Visual]], viewer: Viewer) -> Parts:
        video = next((visual for visual in media_in(student) if visual.kind == "video"), None)
        frames = sample.context.frames
        if sample.key_spans and video:
            frames = key_frames(video.media, viewer.reader.index(video.media), sample.key_spans, self.config)
        return tuple(part for label, frame in frames for part in (label, self._plan_frame(frame, video, viewer)))

    def _plan_frame(self, frame: Media, video: Visual | None, viewer: Viewer) -> Visual:
        """At the size of the student's frames, unless a bound is set."""
        bound = self.config.teacher_frame_max_pixels
        if bound or not video:
            return viewer.plan(frame, Caps(bound or math.inf))
        visual = viewer.plan(frame, Caps(math.prod(video.size)))
        same_source_size = viewer.reader.size(frame) == viewer.reader.size(video.media)
        return replace(visual, size=video.size) if same_source_size else visual

    @staticmethod
    def _smaller(parts: Parts, viewer: Viewer) -> ShorterForms[Parts]:
        largest = max((math.prod(part.size) for part in parts if isinstance(part, Visual)), default=0)
        caps = pixel_caps(largest, max(largest * _SMALLEST_KEY_FRAME, viewer.view.min_pixels))
        return ShorterForms(len(caps), lambda at: capped(parts, caps[at], viewer))

    @staticmethod
    def _fewer(parts: Parts, viewer: Viewer) -> ShorterForms[Parts]:
        frames = len(parts) // 2

        def spread_evenly(count: int) -> Parts:
            kept = ((np.arange(count) + 0.5) * frames / max(count, 1)).astype(int)
            return tuple(part for at in kept for part in parts[2 * at : 2 * at + 2])

        return ShorterForms(frames, lambda at: spread_evenly(frames - 1 - at))


class Answer(ContextSection):
    heading = "[Correct Answer]\nThe correct answer is provided for your reference: "
    shrinks = ()

    def from_row(self, sample: Sample) -> Content:
        return sample.context.answer


class KeyMoments(ContextSection):
    heading = (
        "[Key Temporal Moments]\n"
        "The following are key moments with their descriptions. Use them to guide your analysis:\n"
    )
    shrinks = (Shrink(50, _fewer_lines),)

    def from_row(self, sample: Sample) -> Content:
        return sample.context.moments


class Reasoning(ContextSection):
    """The row's worked solution or, for a wrong rollout, a right one of the same row (`--sibling_context`)."""

    heading = (
        "[Reference Reasoning]\n"
        "The following is a reference reasoning process. Learn from it to improve your reasoning:\n"
    )
    shrinks = (Shrink(40, _shorter_text),)

    def __init__(self, siblings: str = "never", has_score_func: bool = False) -> None:
        self.siblings, self.has_score_func = siblings, has_score_func  # with one, a row needs no answer to be scored

    def from_row(self, sample: Sample) -> Content:
        return sample.context.reasoning

    def may_have_hindsight(self, sample: Sample) -> bool:
        wanted = self.siblings == "always" or (self.siblings == "missing" and not sample.context.reasoning)
        return wanted and (bool(sample.answer) or self.has_score_func)

    def from_rollouts(self, rollout: "Rollout", group: Sequence["Rollout"]) -> Content:
        right = next((sibling for sibling in group if sibling.reply.is_right), None)
        if right is None or rollout.reply.is_right or not self.may_have_hindsight(rollout.sample):
            return None
        # Without its tags, which inside the teacher's prompt would read as the start of a reply.
        reasoning, answer = split_reply(right.reply.response, thinking=right.thought_opened)
        return f"{reasoning}\nAnswer: {answer}" if reasoning else right.reply.response.strip()


class Prebuilt(ContextSection):
    """A row's own `teacher_context`, as it stands."""

    shrinks = (Shrink(30, smaller_media), Shrink(70, cut_from_end))

    def from_row(self, sample: Sample) -> Content:
        return sample.context.prebuilt

    def render(self, parts: Sequence[str | M]) -> list[str | M]:
        return list(parts)


class Feedback(ContextSection):
    """What the user's `--feedback_func` says of each rollout."""

    heading = "[Feedback]\nThe following is feedback on an earlier attempt at this question:\n"
    shrinks = (Shrink(60, _shorter_text),)

    def __init__(self, function: str | FeedbackFunction) -> None:
        self.function = load_function(function, "--feedback_func") if isinstance(function, str) else function
        try:
            inspect.signature(self.function).bind("", {})
        except (TypeError, ValueError):
            name = name_of(self.function)
            raise UserError(f"--feedback_func {name} must be a function of (completion, row)") from None

    def from_rollouts(self, rollout: "Rollout", group: Sequence["Rollout"]) -> Content:
        where = f"the feedback function {name_of(self.function)}, given {rollout.sample.origin},"
        try:
            said = self.function(rollout.reply.response, copy.deepcopy(dict(rollout.sample.row)))
        except Exception as error:
            raise UserError(f"{where} raised {type(error).__name__}: {one_line(error)}") from error
        if not isinstance(said, str | None):
            raise UserError(f"{where} returned a {type(said).__name__}; it must return text or None")
        return (said or "").strip()

    def __getstate__(self) -> dict[str, object]:
        """Loader workers never call the function, and a lambda cannot be pickled for them."""
        return {}


def row_sections(
    config: TeacherContextConfig, siblings: str = "never", has_score_func: bool = False
) -> list[ContextSection]:
    """The sections that come from a row's annotations, in the order of the prompt."""
    return [KeyFrames(config), Answer(), KeyMoments(), Reasoning(siblings, has_score_func), Prebuilt()]


def render_annotations(sample: Sample) -> list[str | Media]:
    """Those sections in words, for a sample whose media has not been opened."""
    sections = row_sections(TeacherContextConfig())
    return [part for section in sections for part in section.render(as_parts(section.from_row(sample)))]
