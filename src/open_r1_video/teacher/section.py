"""What a section of the teacher's context is. The built-in ones are in `sections.py`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from open_r1_video.data.media.visuals import Visual
from open_r1_video.data.messages import M, Media, Turn
from open_r1_video.data.samples import Sample
from open_r1_video.models.shrinking import Parts, ShorterForms, capped, media_caps
from open_r1_video.models.view import Viewer

if TYPE_CHECKING:  # check-data puts a context into words, and starts without torch
    from open_r1_video.generation.rollout import Rollout

Content = str | Sequence[str | Media] | None


class Shrink(NamedTuple):
    """One way in which a section gives way when the teacher's prompt is too long."""

    order: int  # among all sections' ways, the lowest is used first; the built-in ones are 10, 20, ... 70
    forms: Callable[[Parts, Viewer], ShorterForms[Parts]]


def smaller_media(parts: Parts, viewer: Viewer) -> ShorterForms[Parts]:
    caps = media_caps(parts, viewer)
    return ShorterForms(len(caps), lambda at: capped(parts, caps[at], viewer))


def cut_from_end(parts: Parts, viewer: Viewer) -> ShorterForms[Parts]:
    """Drop a character, or a whole image or video, at a time."""
    units = [unit for part in parts for unit in (part if isinstance(part, str) else [part])]
    return ShorterForms(len(units), lambda at: tuple(units[: -1 - at]))


class ContextSection:
    """Something that the teacher is shown and the student is not. Override `from_row`, `from_rollouts` or both.

    Content is text, or a list of texts and `Media`. A section without content is left out, heading and all.
    """

    heading = ""
    shrinks: Sequence[Shrink] = (Shrink(35, smaller_media), Shrink(45, cut_from_end))

    def from_row(self, sample: Sample) -> Content:
        """Runs at start-up and again in a loader worker, so keep it cheap. `sample.row` has the row's own fields."""
        return None

    def from_rollouts(self, rollout: "Rollout", group: Sequence["Rollout"]) -> Content:
        """Hindsight for one of a row's rollouts, given all of them. It replaces what `from_row` gave."""
        return None

    def is_in_row(self, sample: Sample) -> bool:
        return bool(self.from_row(sample))

    def may_have_hindsight(self, sample: Sample) -> bool:
        return type(self).from_rollouts is not ContextSection.from_rollouts

    def plan(self, sample: Sample, student: Sequence[Turn[Visual]], viewer: Viewer) -> Parts:
        """The row's content, with frames and sizes chosen for its media."""
        return viewer.plan_parts(as_parts(self.from_row(sample)))

    def render(self, parts: Sequence[str | M]) -> list[str | M]:
        """What is appended to the teacher's user turn."""
        if len(parts) == 1 and isinstance(parts[0], str):
            return [f"\n\n{self.heading}{parts[0]}"]
        return [f"\n\n{self.heading}", *parts] if parts else []

    def __str__(self) -> str:
        """How messages and `config.yaml` name it."""
        return type(self).__name__


def as_parts(content: Content) -> tuple[str | Media, ...]:
    parts = (content,) if isinstance(content, str) else content or ()
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str | Media) for part in parts):
        raise TypeError(f"its content must be text, a list of texts and Media, or None, not {content!r:.60}")
    return tuple(part for part in parts if part != "")
