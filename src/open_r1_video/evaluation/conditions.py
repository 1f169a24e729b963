"""The conditions that --teacher_gap compares: the student, the teacher, and each part of its advantage alone."""

from dataclasses import replace
from typing import Any

from open_r1_video.data.context import Context
from open_r1_video.data.samples import Sample
from open_r1_video.settings.context import TeacherContextConfig, TeacherView

STUDENT, TEACHER, BASE = "student", "teacher", "base"  # each is a condition, and a set of weights
SWAPPED = "_swapped"  # ends the name under which a condition's control is asked
ALL_SECTIONS: dict[str, Any] = dict.fromkeys(
    ("include_answer", "include_temporal_text", "include_temporal_video", "include_reasoning"), True
)


def conditions(samples: list[Sample], config: TeacherContextConfig) -> dict[str, list[Sample]]:
    """Each condition's samples, from ones read with `ALL_SECTIONS`. A part is tried on the rows that have it.

    The evidence and the sections are tried whatever the flags say, since they tell which flags to give.
    """
    wanted = {name.removeprefix("include_") for name in ALL_SECTIONS if getattr(config, name)} | {"prebuilt"}
    view, plain = config.group(TeacherView), TeacherView()
    budget = view.without("teacher_video")
    evidence = TeacherView(teacher_video="evidence", grounding_as_evidence=view.grounding_as_evidence)

    def shown(view: TeacherView, *sections: str) -> list[Sample]:
        return [_with_only(sample, set(sections), view, config.point_frames_range) for sample in samples]

    parts = {"evidence": shown(evidence), "budget": shown(budget)}
    if budget.teacher_max_pixels and (budget.teacher_fps or budget.teacher_max_frames):
        parts["more_frames"] = shown(budget.without("teacher_max_pixels"))
        parts["more_pixels"] = shown(budget.without("teacher_fps", "teacher_max_frames"))
    if view != plain and any(sample.has_context for sample in shown(plain, *wanted)):
        parts["context"] = shown(plain, *wanted)
        parts["view"] = shown(view) if view not in (budget, evidence) else []
    for section in ("answer", "temporal_text", "temporal_video", "reasoning"):
        parts[section] = shown(plain, section)
    found = {name: [sample for sample in tried if sample.has_context] for name, tried in parts.items()}
    whole = {STUDENT: [sample.without_context() for sample in samples], TEACHER: shown(view, *wanted)}
    return whole | {name: chosen for name, chosen in found.items() if chosen}


def weights_of(condition: str) -> str:
    name = condition.removesuffix(SWAPPED)
    return BASE if name == BASE else STUDENT if name.startswith(STUDENT) else TEACHER


def run_conditions(samples: list[Sample], config: TeacherContextConfig, has_teacher: bool) -> dict[str, list[Sample]]:
    """For `evaluate RUN`. A teacher with a view is told nothing, as answers may have been added to the rows since."""
    plain = [sample.without_context() for sample in samples]
    if config.view_flags():
        config = replace(config, **dict.fromkeys(ALL_SECTIONS, False))  # type: ignore[arg-type]
    return {STUDENT: plain, BASE: plain} | ({TEACHER: conditions(samples, config)[TEACHER]} if has_teacher else {})


def _with_only(sample: Sample, sections: set[str], view: TeacherView, reach: float) -> Sample:
    whole, frames, prebuilt = sample.context, "temporal_video" in sections, "prebuilt" in sections
    context = Context(
        whole.frames if frames else (),
        whole.answer if "answer" in sections else "",
        whole.moments if "temporal_text" in sections else "",
        whole.reasoning if "reasoning" in sections else "",
        whole.prebuilt if prebuilt else (),
    )
    spans, turns = sample.key_spans if frames else (), sample.teacher_turns if prebuilt else ()
    only = replace(sample, context=context, key_spans=spans, teacher_turns=turns, view=view, reach=reach)
    return only if only.has_view else replace(only, view=None)
