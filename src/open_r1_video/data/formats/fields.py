"""The names under which files keep each part of a row."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from open_r1_video.errors import RowError, UserError

# Our name for each part, then its other names. Where a row has several, the earliest wins.
NAMES = {
    "id": ("problem_id", "question_id", "uid", "qid"),
    "question": ("problem", "query"),
    "options": ("candidates", "choices"),
    "answer": ("solution", "correct_answer", "ground_truth", "answer_index", "answer_idx", "label", "response"),
    "reasoning": ("process", "rationale", "explanation"),
    "video": ("videos", "video_path", "video_file", "video_filename"),
    "image": ("images", "image_path"),
    "path": (),
    "data_type": (),
    "video_id": ("video_name", "videoid"),
    "start": ("video_start", "start_time"),
    "end": ("video_end", "end_time"),
    "problem_type": (),
    "category": ("task_type", "question_type", "original_question_type", "task", "type", "subject", "data_source"),
    "temporal_grounding": (),
    "conversations": (),
    "messages": (),
    "system": (),
    "prompt": (),
    "teacher_prompt": (),
    "teacher_context": (),
}
OPTION_COLUMN = re.compile(
    r"(?:(?:option|choice|opt|candidate)_?)?([a-z])|(?:a|(?:option|choice|opt|candidate)_?)(\d\d?)"
)
_KNOWN = {name: (ours, rank) for ours, others in NAMES.items() for rank, name in enumerate((ours, *others))}


def plain_name(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip("\ufeff \t\u00a0").lower())


def parse_field_map(given: Any) -> dict[str, str]:
    """Their name to ours, from `question=query,video=clip`, a list of such pairs, JSON text or a dict."""
    if isinstance(given, list | tuple):
        given = ",".join(given)
    try:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        if isinstance(given, str):
            given = dict(re.split("[=:]", pair, maxsplit=1) for pair in given.split(",") if pair.strip())
    except ValueError:
        raise UserError(f"--field_map must look like question=my_question,video=my_clip, not {given!r}") from None
    renames = {}
    for pair in (given or {}).items():
        ours, theirs = map(plain_name, pair)
        if ours not in NAMES and theirs in NAMES:  # written the other way round
            ours, theirs = theirs, ours
        if ours not in NAMES and not OPTION_COLUMN.fullmatch(ours):
            raise UserError(f"--field_map names {ours}, which is none of {', '.join(NAMES)}")
        renames[theirs] = ours
    return renames


class Fields:
    """Gives a row's values under our names, without the nulls that a table pads it with."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        self._known = {**_KNOWN, **{theirs: (ours, -1) for theirs, ours in renames.items()}}
        self._plan = functools.lru_cache(4096)(self._make_plan)

    def __call__(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        plan, twins = self._plan(tuple(row))
        for first, second in twins:
            if None not in (row[first], row[second]) and row[first] != row[second]:
                raise RowError(f"the fields `{first}` and `{second}` have the same name and differ")
        return {ours: row[theirs] for theirs, ours in plan if row[theirs] is not None}

    def knows(self, name: str) -> bool:
        return plain_name(name) in self._known

    def _make_plan(self, keys: tuple[Any, ...]) -> tuple[list[tuple[Any, str]], list[tuple[Any, Any]]]:
        found = {key: self._known.get(plain_name(key), (plain_name(key), 0)) for key in keys}
        first: dict[tuple[str, int], Any] = {}
        twins = [(first[found[key]], key) for key in keys if first.setdefault(found[key], key) != key]
        return [(key, found[key][0]) for key in sorted(keys, key=lambda key: -found[key][1])], twins
