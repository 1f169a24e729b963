"""A run's context sections, built-in and the user's, and the calls to them."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence

from open_r1_video.data.media.visuals import Visual
from open_r1_video.data.messages import Turn
from open_r1_video.data.samples import Sample
from open_r1_video.errors import UserError, one_line
from open_r1_video.generation.rollout import Rollout
from open_r1_video.models.shrinking import Parts
from open_r1_video.models.view import Viewer
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.distillation import DistillationSettings
from open_r1_video.teacher.section import ContextSection, as_parts
from open_r1_video.teacher.sections import Feedback, row_sections
from open_r1_video.user_code import load_object


class TeacherContext:
    def __init__(self, sections: Sequence[ContextSection], other_model: bool = False) -> None:
        self.sections = sections
        self.other_model = other_model  # a teacher that differs from the student even without context

    @classmethod
    def of(cls, settings: DistillationSettings, num_generations: int, has_score_func: bool = False) -> "TeacherContext":
        siblings = settings.sibling_context if num_generations > 1 else "never"
        sections = [
            *row_sections(settings.group(TeacherContextConfig), siblings, has_score_func),
            *load_sections(settings.context_sections),
            *([Feedback(settings.feedback_func)] if settings.feedback_func else []),
        ]
        return cls(sections, bool(settings.teacher_model_path))

    def differs_on(self, sample: Sample) -> bool:
        """Whether the teacher could answer this row differently from the student, before any rollout."""
        has_content = []
        for section in self.sections:  # all of them, so that a faulty one is found at start-up
            with _blaming(section, sample):
                has_content.append(section.is_in_row(sample))
        return any(has_content) or bool(sample.teacher_turns) or sample.has_view or self.other_model

    def teaches(self, sample: Sample) -> bool:
        return self.differs_on(sample) or any(section.may_have_hindsight(sample) for section in self.sections)

    def in_use(self, samples: Sequence[Sample]) -> list[str]:
        """The names of the sections that have content for at least one row, or may get it from its rollouts."""

        def applies(section: ContextSection, sample: Sample) -> bool:
            with _blaming(section, sample):
                return section.is_in_row(sample) or section.may_have_hindsight(sample)

        return [str(section) for section in self.sections if any(applies(section, sample) for sample in samples)]

    def plan(self, sample: Sample, student: Sequence[Turn[Visual]], viewer: Viewer) -> tuple[Parts, ...]:
        """Each section's content."""
        contents = []
        for section in self.sections:
            with _blaming(section, sample):
                contents.append(section.plan(sample, student, viewer))
        return tuple(contents)

    def hindsight(self, rollout: Rollout, group: Sequence[Rollout], viewer: Viewer) -> tuple[Parts, ...]:
        """Each section's content for one rollout: what it makes of the rollouts, or else what the row gave."""
        contents = []
        for section, from_row in zip(self.sections, rollout.example.context, strict=True):
            with _blaming(section, rollout.sample):
                contents.append(viewer.plan_parts(as_parts(section.from_rollouts(rollout, group))) or from_row)
        return tuple(contents)

    def render(self, contents: Sequence[Parts]) -> list[str | Visual]:
        pairs = zip(self.sections, contents, strict=True)
        return [part for section, content in pairs for part in section.render(content)]


def load_sections(given: object) -> list[ContextSection]:
    """The user's own, from `--context_sections`."""
    return [_load_section(each) for each in (given if isinstance(given, list | tuple) else [given]) if each]


def _load_section(given: object) -> ContextSection:
    """From an object, a class that takes no arguments, or `file.py:name` of either."""
    section = load_object(given, "--context_sections") if isinstance(given, str) else given
    if inspect.isclass(section) and issubclass(section, ContextSection):
        try:
            section = section()
        except TypeError as error:
            raise UserError(f"cannot make the context section {given}: {one_line(error)}") from error
    if not isinstance(section, ContextSection):
        raise UserError(f"--context_sections {given} is not a ContextSection")
    return section


@contextlib.contextmanager
def _blaming(section: ContextSection, sample: Sample) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"the context section {section}, given {sample.origin}, raised {type(error).__name__}: {one_line(error)}"
        ) from error
