"""Which of a file's fields holds each part of a row. That is decided once for each set of fields."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from open_r1_video.data.formats.known_forms import FORMS, Form
from open_r1_video.data.formats.tables import unpack
from open_r1_video.errors import RowError, UserError

INDEX_FIELDS = ("answer_index", "answer_idx", "correct_choice", "answer_id")  # a number here is no option's text
_OPTION_FIELDS = ("right_answer", "correct_option", "gt_option", "answer_letter")
# Our name for each part, then its other names. Where a row has several, its form decides, or else the earliest wins.
NAMES = {
    "id": ("problem_id", "question_id", "uid", "qid"),
    "question": ("problem", "query"),
    "options": ("candidates", "choices", "option"),
    "answer": (
        *("solution", "correct_answer", "ground_truth", *INDEX_FIELDS[:2], "label", "response"),
        *(*INDEX_FIELDS[2:], *_OPTION_FIELDS, "gt_answer"),
    ),
    "answers": (),
    "spans": ("relevant_windows",),
    "duration": (),
    "num_frames": ("n_frames", "frame_count", "total_frames"),
    "reasoning": ("process", "rationale", "explanation"),
    "video": ("videos", "video_path", "video_file", "video_filename", "vid_path", "clip_path"),
    "image": ("images", "image_path"),
    "path": (),
    "data_type": (),
    "video_id": ("video_name", "videoid", "vid", "video_idx", "q_uid", "vid_name", "vid_id"),
    "start": ("video_start", "start_time"),
    "end": ("video_end", "end_time"),
    "asked_at": ("time_stamp", "realtime", "ask_time", "question_time", "query_time"),
    "fps": (),
    "problem_type": (),
    "category": (
        *("task_type", "question_type", "original_question_type", "question_category", "task", "type", "subject"),
        *("data_source", "dim"),
    ),
    "group": (),
    "temporal_grounding": (),
    "evidence_box": (),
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
VIDEO_PARTS = ("video", "path", "video_id")  # three ways to name one thing, in order of precedence
_KNOWN = {name: (ours, rank) for ours, others in NAMES.items() for rank, name in enumerate((ours, *others))}
_FORM_FIELDS = {name.partition(".")[0] for form in FORMS for name in form.fields.values() if len(name) > 1}
_MAPPED, _BY_FORM = -2, -1  # ranks that beat every name in NAMES


def plain_name(name: object) -> str:
    return _plain_name(str(name))


@functools.lru_cache(4096)
def _plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff \t\u00a0").lower())


def is_known_field(name: str) -> bool:
    return plain_name(name) in _KNOWN or bool(OPTION_COLUMN.fullmatch(plain_name(name)))


def parse_field_map(given: str | Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    """Their name to ours, from `question=query,video=clip`, a list of such pairs, JSON text or a dict."""
    if not isinstance(given, Mapping):
        written = given if isinstance(given, str) else ",".join(given or ())
        pairs = (re.split("[=:]", pair, maxsplit=1) for pair in written.split(",") if pair.strip())
        try:
            given = dict(json.loads(written) if written.lstrip().startswith("{") else pairs)
        except ValueError:
            raise UserError(f"--field_map must look like question=my_question,video=my_clip, not {written!r}") from None
    renames = {}
    for pair in given.items():
        ours, theirs = map(plain_name, pair)
        if ours not in NAMES and theirs in NAMES:  # written the other way round
            ours, theirs = theirs, ours
        if ours not in NAMES and not OPTION_COLUMN.fullmatch(ours):
            raise UserError(f"--field_map names {ours}, which is none of {', '.join(NAMES)}")
        renames[theirs] = ours
    return renames


class Conflict(NamedTuple):
    """Two fields that could hold the same part."""

    part: str  # question, answer or video
    taken: str
    ignored: str
    ignored_as: str  # our name under which --field_map would take the other


@dataclass(frozen=True, eq=False)
class Layout:
    """How the rows with one set of fields are read."""

    form: Form | None
    columns: Mapping[str, str]  # our name (or an unknown field's plain name) -> the row's field
    nested: Mapping[str, tuple[str, ...]]  # our name -> the keys that lead to it inside that field
    mapped: frozenset[str]  # the parts that --field_map chose
    conflicts: tuple[Conflict, ...]
    duplicates: tuple[tuple[str, str], ...]  # fields whose names differ only in case or spacing
    answer_field: str  # its plain name
    has_question: bool  # otherwise the row may hold a list of questions

    def describe(self) -> str:
        """As `--field_map` would say it."""
        parts = (ours for ours in NAMES if ours in self.columns)
        return " ".join(f"{ours}={'.'.join((str(self.columns[ours]), *self.nested.get(ours, ())))}" for ours in parts)


class NamedRow(dict[str, Any]):
    """A row's values under our names."""

    __slots__ = ("layout",)
    layout: Layout


class Fields:
    """Gives a row's values under our names, without the nulls that a table pads it with."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        # The field that names a row's group keeps its other meaning, as in `--field_map group=video_id`.
        self._renames = {theirs: ours for theirs, ours in renames.items() if ours != "group"}
        self._group_fields = renames.keys() - self._renames.keys()
        self._layout = functools.lru_cache(4096)(self._make_layout)

    def __call__(self, row: Mapping[str, Any]) -> NamedRow:
        for value in row.values():
            if value is None:
                layout = self._layout(tuple([name for name, value in row.items() if value is not None]))
                break
        else:
            layout = self._layout(tuple(row))
        for first, second in layout.duplicates:
            if row[first] != row[second]:
                raise RowError(f"the fields `{first}` and `{second}` have the same name and differ")
        named = NamedRow()
        named.layout = layout
        for ours, theirs in layout.columns.items():
            named[ours] = row[theirs]
        for ours, keys in layout.nested.items():
            if (value := _look_inside(named.pop(ours), keys)) is not None:
                named[ours] = value
        if layout.form and layout.form.adjust:
            layout.form.adjust(named)
        return named

    def knows(self, name: str) -> bool:
        name = plain_name(name)
        return name in _KNOWN or name in _FORM_FIELDS or name in self._renames or name in self._group_fields

    def part(self, name: str) -> str:
        """Our name for a field, whatever the row's form."""
        name = plain_name(name)
        return self._renames.get(name) or _KNOWN.get(name, (name,))[0]

    def _make_layout(self, keys: tuple[str, ...]) -> Layout:
        fields: dict[str, str] = {}
        duplicates = [(fields[plain_name(key)], key) for key in keys if fields.setdefault(plain_name(key), key) != key]
        unmapped = fields.keys() - self._renames.keys()
        parts = set(map(self.part, fields))
        # A field that --field_map gives another meaning is no sign of a form.
        signs = {name for name in fields if name in unmapped or self.part(name) == _KNOWN.get(name, ("",))[0]}
        form = next((form for form in FORMS if form.fits(signs | (parts - fields.keys()) & {"question"}, parts)), None)

        claims = [(_MAPPED, ours, theirs) for theirs, ours in self._renames.items()]
        claims += [(_MAPPED, "group", theirs) for theirs in self._group_fields]
        by_form = form.fields.items() if form else ()
        claims += [(_BY_FORM, ours, theirs) for ours, theirs in by_form if theirs not in self._renames]
        for name in (name for name in fields if name in unmapped):
            ours, rank = _KNOWN.get(name, (name, 0))
            claims.append((rank, ours, name))
        claims = [claim for claim in claims if claim[2] in fields or claim[2].partition(".")[0] in fields]
        claims.sort(
            key=lambda claim: (min(claim[0], 0), claim[1] in VIDEO_PARTS and VIDEO_PARTS.index(claim[1]), claim)
        )

        columns, nested, conflicts = {}, {}, []
        winners: dict[str, tuple[int, str]] = {}
        for rank, ours, theirs in claims:
            name, *inside = [theirs] if theirs in fields else theirs.split(".")
            part = "video" if ours in VIDEO_PARTS else ours
            if part not in winners:
                winners[part], columns[ours] = (rank, fields[name]), fields[name]
                nested.update({ours: tuple(inside)} if inside else {})
            elif part in ("question", "answer", "video") and not inside:
                won_by, taken = winners[part]
                if won_by != _MAPPED and taken != fields[name] and taken not in (columns[each] for each in nested):
                    conflicts.append(Conflict(part, taken, fields[name], ours))
                    if name in (*INDEX_FIELDS, *_OPTION_FIELDS):
                        columns.setdefault("answer_index", fields[name])
        mapped = frozenset(part for part, (rank, _) in winners.items() if rank == _MAPPED)
        answer_field = plain_name(columns.get("answer", ""))
        has_question = not {"question", "conversations", "messages", "prompt"}.isdisjoint(columns)
        return Layout(form, columns, nested, mapped, tuple(conflicts), tuple(duplicates), answer_field, has_question)


def _look_inside(value: object, keys: Sequence[str]) -> object:
    for key in keys:
        inner = unpack(value)
        value = {plain_name(name): each for name, each in inner.items()}.get(key) if isinstance(inner, dict) else None
    return value
