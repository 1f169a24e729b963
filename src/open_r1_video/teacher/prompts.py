"""The teacher's prompt: the student's in the teacher's view, then the context, shortened until it fits."""

from collections.abc import Sequence
from dataclasses import replace

from open_r1_video.data.messages import Media, append_to_last_turn, media_in
from open_r1_video.data.samples import Sample
from open_r1_video.errors import RowError, UserError
from open_r1_video.generation.rollout import Rollout
from open_r1_video.models.example_builder import Encode, Example, ExampleBuilder, Turns, plan_turns
from open_r1_video.models.family import Family
from open_r1_video.models.prompts import Prompt
from open_r1_video.models.shrinking import Parts
from open_r1_video.models.view import Viewer
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.teacher.context import TeacherContext
from open_r1_video.teacher.sections import render_annotations, row_sections
from open_r1_video.teacher.view import lost_its_advantage, teachers_turns, with_shared_visuals
from open_r1_video.teacher.view_checks import check_view


class TeacherExampleBuilder(ExampleBuilder):
    """Builds both prompts. A frame that both show is decoded once."""

    def __init__(
        self,
        family: Family,
        config: PromptConfig,
        context: TeacherContext | TeacherContextConfig,
        encode: Encode | None = None,
    ) -> None:
        """A `TeacherContextConfig` stands for the sections that come from a row's annotations."""
        super().__init__(family, config, encode)
        self.context = context if isinstance(context, TeacherContext) else TeacherContext(row_sections(context))

    def build(self, sample: Sample, student: Turns, viewer: Viewer) -> Example:
        whole_base, base, contents, teacher, notes = self._plan(sample, student, viewer)
        prompts = self.encode(student), self.encode(teacher)
        pixels = viewer.reader.pixels(visual for prompt in prompts for visual in prompt.visuals)
        if sample.has_view and lost_its_advantage(whole_base, teacher, student):
            limit = f"--max_prompt_length {self.config.max_prompt_length}"
            notes["views_shrunk"] = f"{limit} shrinks the teacher's view to no more than the student's"
        truncated = teacher != self._join(whole_base, contents)
        return Example(sample.origin, *prompts, pixels, truncated, base, contents, notes)

    def headlines(self, samples: Sequence[Sample]) -> dict[str, str]:
        return super().headlines(samples) | {"Teacher's context": ", ".join(self.context.in_use(samples)) or "none"}

    def check_rows(self, samples: Sequence[Sample]) -> list[str]:
        view = next((sample.view for sample in samples if sample.view), None)
        return check_view(view, samples, self.viewer) if view else []

    def context_of(self, sample: Sample) -> list[str | Media]:
        return render_annotations(sample)

    def shows_more(self, sample: Sample) -> bool:
        """Whether the teacher's inputs differ from the student's, before any rollout. No frame is decoded."""
        viewer = self.viewer()
        student = self.fit_media(plan_turns(sample.turns, viewer), viewer, "the prompt")
        return _inputs(self.encode(self._plan(sample, student, viewer)[3])) != _inputs(self.encode(student))

    def add_hindsight(self, rollout: Rollout, group: Sequence[Rollout]) -> Example:
        """The rollout's example, with what the sections make of its group. Only new or shrunken frames are read."""
        sample, example, viewer = rollout.sample, rollout.example, self.viewer()
        try:
            contents = self.context.hindsight(rollout, group, viewer)
            if contents == example.context:
                return example
            teacher = self.encode(self._fit(example.teacher_base, contents, viewer))
            pixels = viewer.reader.pixels(visual for visual in teacher.visuals if visual not in example.pixels)
        except RowError as error:
            raise UserError(f"cannot add hindsight to the teacher's prompt for {sample.origin}: {error}") from error
        truncated = teacher.turns != self._join(example.teacher_base, contents)
        return replace(
            example,
            teacher=teacher,
            pixels={**example.pixels, **pixels},
            context_truncated=truncated or bool((sample.teacher_turns or sample.view) and example.context_truncated),
            context=contents,
        )

    def _plan(
        self, sample: Sample, student: Turns, viewer: Viewer
    ) -> tuple[Turns, Turns, tuple[Parts, ...], Turns, dict[str, str]]:
        """The teacher's turns before and after fitting, its context, both together, and how its view fell short."""
        base = whole_base = student
        notes: dict[str, str] = {}
        if sample.view:
            whole_base, notes = teachers_turns(sample, viewer, list(media_in(student)))
            base = self.fit_media(whole_base, viewer, "the prompt in the teacher's view")
            base = with_shared_visuals(base, list(media_in(student)))
        elif sample.teacher_turns:
            whole_base = plan_turns(sample.teacher_turns, viewer)
            base = self.fit_media(whole_base, viewer, "`teacher_prompt`")
        contents = self.context.plan(sample, student, viewer)
        teacher = self._fit(base, contents, viewer)
        return whole_base, base, contents, teacher, notes

    def _join(self, base: Turns, contents: Sequence[Parts]) -> Turns:
        return append_to_last_turn(base, self.context.render(contents))

    def _fit(self, base: Turns, whole: Sequence[Parts], viewer: Viewer) -> Turns:
        """Shorten the sections, least useful first, until the prompt fits."""
        contents = list(whole)
        ways = [(at, shrink) for at, section in enumerate(self.context.sections) for shrink in section.shrinks]
        if self.fits(self._join(base, contents)):
            return self._join(base, contents)
        for at, shrink in sorted(ways, key=lambda way: way[1].order):

            def fits_with(content: Parts, at: int = at) -> bool:
                return self.fits(self._join(base, [*contents[:at], content, *contents[at + 1 :]]))

            if (forms := shrink.forms(contents[at], viewer)).count:
                contents[at] = forms.longest_that(fits_with)
                if fits_with(contents[at]):
                    break
        # Where the student's prompt leaves no room even for the answer, the teacher's copy of the video shrinks.
        return self.fit_media(self._join(base, contents), viewer, "the prompt with its answer")


def _inputs(prompt: Prompt) -> object:
    """Equal for prompts that name the same media separately, as a `teacher_prompt` does."""
    shown = [(each.media.source, each.media.frame, each.media.box, each.size, each.frames) for each in prompt.visuals]
    return list(prompt.ids), shown
