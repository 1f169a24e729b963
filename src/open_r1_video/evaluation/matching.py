"""Which saved line is about which row. An id may be only a row's place, so the question and the video come first."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable

from open_r1_video.data.media.locator import without_extension
from open_r1_video.scores.records import Record, Records

Pairs = dict[str, Record]  # each row's line, by the row's `key`
Key = Callable[[Record], Hashable]


def match(lines: Records, rows: Records) -> Pairs:
    """Each side has an id at most once. A line is never paired with a row whose question or video is another."""
    both = [*lines, *rows]
    has_question = any(line.question for line in lines) and any(row.question for row in rows)
    has_video = any(line.video for line in lines) and any(row.video for row in rows)
    has_media = all(record.media is not None for record in both)
    if not has_question and not has_video:
        return _by(lambda record: record.key, lines, rows)

    def video(record: Record) -> tuple[str, ...]:
        return _path(record)[-1:] if has_video else ()

    def content(record: Record) -> Hashable:
        return _text(record.question) if has_question else "", video(record), record.media if has_media else ""

    pairs: Pairs = {}
    for same_lines, same_rows in _buckets(content, lines, rows):
        for own_lines, own_rows in _by_folder(same_lines, same_rows) if has_video else [(same_lines, same_rows)]:
            pairs |= _among_equals(own_lines, own_rows, has_media)

    # Another tool may give a question without its options, or inside a prompt.
    foreign = [line for line in lines if not (line.is_ours and line.question)]
    for key in (lambda record: (_words(record.question)[:1], video(record)), lambda record: record.key):
        taken = {line.key for line in pairs.values()}
        rest = [line for line in foreign if line.key not in taken], [row for row in rows if row.key not in pairs]
        found = _by(key, *rest)
        pairs |= {row.key: found[row.key] for row in rows if row.key in found and _may_be_same(found[row.key], row)}
    return pairs


def _buckets(key: Key, lines: Records, rows: Records) -> list[tuple[list[Record], list[Record]]]:
    buckets = defaultdict[Hashable, tuple[list[Record], list[Record]]](lambda: ([], []))
    for side, records in enumerate((lines, rows)):
        for record in records:
            buckets[key(record)][side].append(record)
    return [bucket for bucket in buckets.values() if all(bucket)]


def _by(key: Key, lines: Records, rows: Records) -> Pairs:
    """The pairs for which no other line or row has the same key."""
    return {own[0].key: found[0] for found, own in _buckets(key, lines, rows) if len(found) == len(own) == 1}


def _by_folder(lines: Records, rows: Records) -> list[tuple[list[Record], list[Record]]]:
    """Videos of one name differ by as few of their folders as will do, since the whole tree may have moved."""
    depth = 1
    for paths in ({_path(record) for record in records} for records in (lines, rows)):
        while len({path[-depth:] for path in paths}) < len(paths):
            depth += 1
    return _buckets(lambda record: _path(record)[-depth:], lines, rows)


def _among_equals(lines: Records, rows: Records, same_media: bool) -> Pairs:
    """For one question about one video. Without `same_media`, the rows may still be about different clips of it."""
    if len(lines) == len(rows) == 1:
        return {rows[0].key: lines[0]}
    pairs = _by(lambda record: record.key, lines, rows)
    if same_media:  # the model was asked the same, so any pairing is right
        taken = {line.key for line in pairs.values()}
        rest = [row.key for row in rows if row.key not in pairs], [line for line in lines if line.key not in taken]
        return pairs | dict(zip(*rest, strict=False))
    # A number may be a place, and then another answer is the only sign that the rows were sorted.
    own = [(pairs[row.key], row) for row in rows if row.key in pairs and row.key.isdigit()]
    return {} if any(line.is_ours and line.answer not in (None, row.answer) for line, row in own) else pairs


def _may_be_same(line: Record, row: Record) -> bool:
    if line.video and row.video and _path(line)[-1] != _path(row)[-1]:
        return False
    one, other = _words(line.question), _words(row.question)
    return _is_within(one, other) or _is_within(other, one)


def _is_within(parts: tuple[str, ...], whole: tuple[str, ...]) -> bool:
    text, start = f" {' '.join(whole)} ", 0
    for part in parts:
        if (found := text.find(f" {part} ", start)) < 0:
            return False
        start = found + len(part) + 1
    return True


def _text(question: str) -> str:
    """A CSV file may guard a leading = with an apostrophe."""
    return " ".join(question.split()).lstrip("'")


def _words(question: str) -> tuple[str, ...]:
    """Each line's words, without case or punctuation."""
    lines = (
        " ".join(re.findall(r"\w+", line)) for line in re.sub("<video>|<image>", "", question).casefold().split("\n")
    )
    return tuple(filter(None, lines))


def _path(record: Record) -> tuple[str, ...]:
    """The parts of its video's path, or its first frame's. A row may name its video without the extension."""
    path = record.video if isinstance(record.video, str) else str(next(iter(record.video or ()), ""))
    return tuple(re.split(r"[/\\]+", without_extension(path).rstrip("/\\")))
