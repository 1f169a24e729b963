"""The conditions that --teacher_gap compares: no context, the teacher's whole context, and each section alone."""

from dataclasses import replace
from typing import Any

from open_r1_video.data.context import Context
from open_r1_video.data.samples import Sample
from open_r1_video.settings.context import TeacherContextConfig

STUDENT, TEACHER = "student", "teacher"
ALL_SECTIONS: dict[str, Any] = dict.fromkeys(
    ("include_answer", "include_temporal_text", "include_temporal_video", "include_reasoning"), True
)


def conditions(samples: list[Sample], config: TeacherContextConfig) -> dict[str, list[Sample]]:
    """Each condition's samples, from ones read with `ALL_SECTIONS`. A section is tried on the rows that have it."""
    wanted = {name.removeprefix("include_") for name in ALL_SECTIONS if getattr(config, name)}
    found = {STUDENT: [sample.without_context() for sample in samples]}
    found[TEACHER] = [_with_only(sample, wanted | {"prebuilt"}) for sample in samples]
    for section in ("answer", "temporal_text", "temporal_video", "reasoning"):
        found[section] = [each for sample in samples if (each := _with_only(sample, {section})).has_context]
    return {name: chosen for name, chosen in found.items() if chosen}


def _with_only(sample: Sample, sections: set[str]) -> Sample:
    whole, frames, prebuilt = sample.context, "temporal_video" in sections, "prebuilt" in sections
    context = Context(
        whole.frames if frames else (),
        whole.answer if "answer" in sections else "",
        whole.moments if "temporal_text" in sections else "",
        whole.reasoning if "reasoning" in sections else "",
        whole.prebuilt if prebuilt else (),
    )
    spans, turns = sample.key_spans if frames else (), sample.teacher_turns if prebuilt else ()
    return replace(sample, context=context, key_spans=spans, teacher_turns=turns)
