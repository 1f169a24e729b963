"""Times as people write them: `00:20-00:48`, `1:06`, `12 s onwards`, `[00:26 – End]`."""

import contextlib
import functools
import math
import re
import unicodedata

_NUMBER = r"\d+(?:\.\d+)?"
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d{1,2}(?:[.,]\d+)?)\s*(?:s|secs?|seconds?|mins?)?")
_UNITS = re.compile(
    rf"(?:({_NUMBER})\s*(?:hours?|hrs?|h|小时)\s*)?"
    rf"(?:({_NUMBER})\s*(?:minutes?|mins?|m|分钟?)\s*)?"
    rf"(?:({_NUMBER})\s*(?:seconds?|secs?|s|秒)?)?"
)
_BRACKETS = re.compile(r"[\[\](){}<>【】〔〕]")
_LEAD_IN = re.compile(r"^(?:(?:from|between|at|around|about|从|~)\s*)+")
_JOIN = re.compile(r"-+>?|[‐‑‒–—―−~〜→至到]+|(?<![a-z])(?:to|until|till|through|and)(?![a-z])")
_ONWARDS = re.compile(r"(?:(?:and )?onwards?|on|\+|以后|之后)$")
_START = {"start", "the start", "beginning", "the beginning", "开始"}
_END = re.compile(r"(?:the )?end(?: of (?:the )?(?:video|clip))?|结束|结尾|")
_LONGEST = 100
_UNIT = r"[ -]?(?:seconds?|secs?|s|minutes?|mins?|秒|分钟?)(?![a-z])"
_PLAIN = r"\d{1,5}(?:\.\d{1,3})?"
_TIME = rf"(?:(?:\d\d?:)?\d\d?:\d\d(?:\.\d{{1,3}})?(?![\d:])|{_PLAIN}{_UNIT})"
_CITED = re.compile(
    rf"(?P<between>between )?(?<![\d:.])(?<![a-z])"
    rf"(?:(?P<first>{_TIME}|{_PLAIN})(?P<join> ?[-–—~至到] ?| (?:to|until|and) ))?"
    rf"(?P<last>{_TIME})(?: onwards?| to the end| ?[-–] ?end\b)?",
    re.I,
)


def parse_timestamp(text: str | float) -> tuple[float, float]:
    """Return `(start, end)` in seconds. A point has both equal; an open end is infinity."""
    try:
        start, end = _span(str(text))
    except ValueError:
        raise ValueError(f"{text!r} is not a time or a time range") from None
    if end < start:
        raise ValueError(f"{text!r} ends before it starts")
    return start, end


@functools.lru_cache(2**16)
def _span(text: str) -> tuple[float, float]:
    if len(text) > _LONGEST:
        raise ValueError
    text = unicodedata.normalize("NFKC", text).lower().replace("->", "-")
    text = " ".join(_BRACKETS.sub(" ", text).split()).rstrip(".:;,。 ")
    text = _ONWARDS.sub("-", _LEAD_IN.sub("", text))
    sides = [side.strip() for side in _JOIN.split(text)]
    if len(sides) == 1:
        point = _seconds(sides[0])
        return point, point
    first, last, *rest = sides
    if any(rest):
        raise ValueError
    if _END.fullmatch(last):
        return _seconds(first), math.inf
    shared_unit = re.fullmatch(rf"{_NUMBER}\s*([^\d:]+)", last)
    if shared_unit and re.fullmatch(_NUMBER, first):  # "1-2 min"
        first += shared_unit[1]
    return _seconds(first), _seconds(last)


def _seconds(text: str) -> float:
    if text in _START:
        return 0.0
    match = _CLOCK.fullmatch(text) or _UNITS.fullmatch(text)
    if not text or not match:
        raise ValueError
    hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in match.groups())
    if ":" in text and (seconds > 60 or (match[1] and minutes > 60)):
        raise ValueError
    return hours * 3600 + minutes * 60 + seconds


def cited_times(text: str) -> list[tuple[float, float]]:
    """The times and ranges that running text names. A number counts only as a clock time or with a unit."""
    spans = []
    for match in _CITED.finditer(unicodedata.normalize("NFKC", text)):
        # "and" joins a range only after "between": otherwise it lists two moments.
        listed = match["join"] and match["join"].strip().lower() == "and" and not match["between"]
        for part in (match["first"], match["last"]) if listed else [match[0]]:
            with contextlib.suppress(ValueError):
                spans.append(parse_timestamp(re.sub(r"(?<=\d)-(?=[sm])", " ", part)))
    return spans
