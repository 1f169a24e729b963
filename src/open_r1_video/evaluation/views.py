"""The ways in which one sample is put to the model: as the student, as the teacher, and with one section alone."""

from dataclasses import replace
from typing import Any

from open_r1_video.data.context import Context
from open_r1_video.data.samples import Sample
from open_r1_video.settings.context import TeacherContextConfig

STUDENT, TEACHER = "student", "teacher"
EVERYTHING: dict[str, Any] = dict.fromkeys(
    ("include_answer", "include_temporal_text", "include_temporal_video", "include_reasoning"), True
)


def views(samples: list[Sample], config: TeacherContextConfig) -> dict[str, list[Sample]]:
    """For samples that were read with every section on. A section's view has only the rows that have it."""
    wanted = {name.removeprefix("include_") for name in EVERYTHING if getattr(config, name)}
    found = {STUDENT: [sample.without_context() for sample in samples]}
    found[TEACHER] = [_keeping(sample, wanted | {"prebuilt"}) for sample in samples]
    for section in ("answer", "temporal_text", "temporal_video", "reasoning"):
        found[section] = [each for sample in samples if (each := _keeping(sample, {section})).has_context]
    return {name: chosen for name, chosen in found.items() if chosen}


def _keeping(sample: Sample, sections: set[str]) -> Sample:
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
