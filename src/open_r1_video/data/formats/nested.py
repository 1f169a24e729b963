"""Files that group their questions by video, as Perception Test, TempCompass and ActivityNet Captions do."""

from collections.abc import Mapping
from typing import Any

from open_r1_video.data.formats.fields import VIDEO_PARTS, Fields, plain_name
from open_r1_video.errors import RowError

_PLAIN_LISTS = ("questions", "mc_question", "qa", "qas", "qa_pairs", "annotations", "data", "items")


def inner_rows(row: Mapping[str, Any], fields: Fields) -> list[dict[str, Any]]:
    """A row for each question inside `row`, with the fields that they share. Empty if it holds none."""
    values = {plain_name(name): value for name, value in row.items() if value is not None}
    lists = {name: value for name, value in values.items() if _holds_questions(value, fields)}
    if isinstance(sentences := values.pop("sentences", None), list):
        spans = values.pop("timestamps", None)
        if not isinstance(spans, list) or len(spans) != len(sentences):
            raise RowError(f"it has {len(sentences)} `sentences`, and not as many `timestamps`")
        lists = {"questions": [{"sentence": s, "timestamp": t} for s, t in zip(sentences, spans, strict=True)]}
    shared = {name: value for name, value in values.items() if name not in lists}
    if isinstance(metadata := shared.get("metadata"), Mapping):
        shared = {**metadata, **shared}
    if "mc_question" in lists:  # Perception Test's other questions are answered with boxes
        lists = {"mc_question": lists["mc_question"]}

    group = shared.pop("id", None)
    rows: list[dict[str, Any]] = []
    for name, questions in lists.items():
        for question in questions:
            own = {plain_name(key): value for key, value in question.items() if value is not None}
            parts = set(map(fields.part, own))
            inner = {**{key: value for key, value in shared.items() if fields.part(key) not in parts}, **own}
            parts = set(map(fields.part, inner))
            if group is not None and parts.isdisjoint((*VIDEO_PARTS, "image")):
                inner["video_id"] = group
            if group is not None and ("id" in own or "id" not in parts):  # inner ids count from 0 in each video
                inner["id"] = f"{group}_{own.get('id', len(rows))}"
            if name not in _PLAIN_LISTS and "category" not in parts:
                inner["category"] = name
            rows.append(inner)
    return rows


def _holds_questions(value: object, fields: Fields) -> bool:
    if not (isinstance(value, list) and value and all(isinstance(each, Mapping) for each in value)):
        return False
    return any(fields.part(name) in ("question", "sentence") for name in value[0])
