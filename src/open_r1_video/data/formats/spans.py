"""Spans of time as rows give them for temporal grounding: `[2, 7.5]`, `"10.0-20.0"`, or a list of either."""

import re
from collections.abc import Mapping, Sequence

from open_r1_video.data.formats.tables import unpack
from open_r1_video.errors import RowError
from open_r1_video.tasks.grounding import format_spans
from open_r1_video.tasks.task import Span
from open_r1_video.tasks.timestamps import parse_timestamp

_TIME = r"-?\d+(?::\d\d){0,2}(?:\.\d+)?(?:\s*(?:s|secs?|seconds?)\b)?"
_RANGE = rf"(?:from\s+)?[\[(]?\s*({_TIME})\s*(?:[-–—~]|to)\s*({_TIME})\s*[\])]?"
_PAIR = rf"[\[(]\s*({_TIME})(?:\s*,\s*|\s+)({_TIME})\s*[\])]"
_BETWEEN = rf"between\s+({_TIME})\s+and\s+({_TIME})"
_SPAN = re.compile(f"{_RANGE}|{_PAIR}|{_BETWEEN}", re.I)
_SEPARATORS = re.compile(r"(?:[\s,;.\[\]]|and)*", re.I)
_SPREADSHEET_NUMBER = re.compile(r"\d+(?:\.\d+)?[eE][-+]?\d+|\d+,(?!\d{3}\Z)\d+|\d{1,3}(?:,\d{3})+\.\d+")
_LONGEST = 2000  # characters
_ASKS_AMOUNT = re.compile(
    r"\bhow (?:many|much|long|old|far|tall|fast)\b|\b(?:year|score|age|coordinates?)s?\b.*\?", re.I
)
_ASKS_TIME = re.compile(r"\b(?:when|time\w*|moments?|seconds?|spans?|intervals?|segments?|period|part|start)\b", re.I)


def read_spans(value: object) -> tuple[Span, ...]:
    """The spans that `value` consists of, or none if it is anything else."""
    value = unpack(value)
    if isinstance(value, str):
        pairs = _pairs_in_text(value)
    elif isinstance(value, list | tuple) and not _is_pair(value):
        pairs = [pair for each in value for pair in _pairs(each) or [(None, None)]]
    else:
        pairs = _pairs(value)
    try:
        # Annotations start a little before 0 now and then. Adding 0.0 turns -0.0 into 0.0.
        return tuple((max(_seconds(start), 0.0) + 0.0, _seconds(end)) for start, end in pairs)
    except ValueError:
        return ()


def require_spans(value: object, what: str) -> tuple[Span, ...]:
    """For a value that can only mean spans, so that `["2", "7.5"]` and `2, 7.5` are one too."""
    value = unpack(value)
    if isinstance(value, str) and (pair := re.fullmatch(rf"\s*({_TIME})(?:\s*,\s*|\s+)({_TIME})\s*", value)):
        value = pair.groups()
    if not (spans := read_spans(value) or read_spans([value])):
        raise RowError(f"{what} must be [start, end] in seconds, or a list of such spans, not {str(value)[:60]!r}")
    return require_ordered(spans)


def require_ordered(spans: tuple[Span, ...]) -> tuple[Span, ...]:
    for start, end in spans:
        if end <= start:
            raise RowError(f"its span {format_spans([(start, end)])} does not end after it starts")
    return spans


def spans_as_answer(value: object, question: str) -> tuple[Span, ...]:
    """The spans of an answer whose row does not say its type. "3-5" is no span where the question asks how many."""
    spans = read_spans(value)
    if not spans or not isinstance(value, str):
        return spans and require_ordered(spans)
    is_bare = not re.search(r"\d[.:]\d|\d\s*s|\[", value, re.I)
    asks_something_else = is_bare and "?" in question and not _ASKS_TIME.search(question)
    if asks_something_else or _ASKS_AMOUNT.search(question) or any(end <= start for start, end in spans):
        return ()
    return spans


def read_duration(value: object) -> float | None:
    """Seconds, or None for anything else: Video-MME's `duration` is "short", "medium" or "long"."""
    if isinstance(value, str) and not value[:1].isdecimal():
        return None
    try:
        if isinstance(value, str) and _SPREADSHEET_NUMBER.fullmatch(value):
            value = float(value.replace(",", "" if "." in value else "."))
        return seconds if (seconds := _seconds(value)) > 0 else None
    except ValueError:
        return None


def _is_pair(value: Sequence[object]) -> bool:
    return len(value) == 2 and all(type(each) in (int, float) for each in value)


def _pairs(value: object) -> list[tuple[object, object]]:
    if isinstance(value, str):
        return _pairs_in_text(value)
    if isinstance(value, Mapping):
        return [(value.get("start", value.get("start_time")), value.get("end", value.get("end_time")))]
    return [(value[0], value[1])] if isinstance(value, list | tuple) and len(value) == 2 else []


def _pairs_in_text(text: str) -> list[tuple[object, object]]:
    if len(text) > _LONGEST or not _SEPARATORS.fullmatch(_SPAN.sub("", text)):
        return []
    times = [time for groups in _SPAN.findall(text) for time in groups if time]
    return list(zip(times[::2], times[1::2], strict=True))


def _seconds(value: object) -> float:
    if isinstance(value, str):
        start, end = parse_timestamp(value.strip().removeprefix("-"))
        if start == end:
            return -start if value.strip().startswith("-") else start
    elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e9:
        return float(value)
    raise ValueError(value)
