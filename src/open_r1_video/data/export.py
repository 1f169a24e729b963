"""Samples in one plain form, which reads back as the same samples."""

import base64
import os
from collections.abc import Sequence
from typing import Any

from open_r1_video.data.media.locator import is_url
from open_r1_video.data.messages import Media, Turn, content_items, media_in
from open_r1_video.data.samples import Sample
from open_r1_video.data.text import extract_question_and_options


def plain_row(sample: Sample, folder: str | None, context_parts: Sequence[str | Media]) -> dict[str, Any]:
    """Paths inside `folder` are written relative to it. Fields beyond the first seven appear only where needed."""

    def source_of(media: Media) -> Any:
        source: Any = media.source
        if isinstance(source, bytes):
            return "data:image;base64," + base64.b64encode(source).decode()
        return [shortened(path) for path in source] if isinstance(source, tuple) else shortened(source)

    def shortened(path: str) -> str:
        inside = folder and not is_url(path) and path.startswith(os.path.join(os.path.abspath(folder), ""))
        return os.path.relpath(path, folder) if inside else path

    def sources(kind: str) -> Any:
        found = [source_of(media) for media in media_in(sample.turns) if media.kind == kind]
        return found[0] if len(found) == 1 else found or None

    def items(parts: Any) -> list[dict[str, Any]]:
        pairs = zip(parts, content_items(parts), strict=True)
        return [item if isinstance(part, str) else {**item, part.kind: source_of(part)} for part, item in pairs]

    def messages(turns: tuple[Turn[Media], ...]) -> list[dict[str, Any]]:
        return [{"role": turn.role, "content": items(turn.parts)} for turn in turns]

    asked = sample.question or "\n".join(part for part in sample.turns[-1].parts if isinstance(part, str))
    listed = "".join(f"\n{letter}. {option}" for letter, option in sample.options.items())
    if listed:
        asked = asked.removesuffix(listed) if asked.endswith(listed) else extract_question_and_options(asked)[0]
    bounds = sample.video.options if sample.video else {}
    context = sample.context
    is_given = context.prebuilt or context.frames or (sample.form == "prebuilt prompt" and not sample.moments)
    extras = {
        "image": sources("image"),
        "data_type": not any(media_in(sample.turns)) and "text",  # or the null video would pass for a lost one
        "start": bounds.get("video_start"),
        "end": bounds.get("video_end"),
        "problem_type": sample.problem_type,
        "category": sample.category if sample.category != sample.problem_type else None,
        "system": sample.question and sample.turns[0].role == "system" and sample.turns[0].parts[0],
        "prompt": not sample.question and messages(sample.turns),
        "teacher_prompt": messages(sample.teacher_turns),
    }
    return {
        "id": sample.origin.id,
        "video": sources("video"),
        "question": asked,
        "options": dict(sample.options),
        "answer": sample.answer,
        "reasoning": sample.reasoning,
        "temporal_grounding": {moment.label: moment.description for moment in sample.moments},
        **{name: value for name, value in extras.items() if value},
        **({"teacher_context": items(context_parts)} if is_given and not sample.teacher_turns else {}),
    }
