"""The forms that rows come in. Each is recognised by its content, and gives one or more questions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from open_r1_video.data import text
from open_r1_video.data.formats.options import as_text, read_options, readings
from open_r1_video.data.formats.tables import unpack
from open_r1_video.data.media.locator import Locator, is_picture
from open_r1_video.data.messages import Kind, Media, media_fields, parse_content, parse_media
from open_r1_video.errors import MissingField, RowError
from open_r1_video.tasks.timestamps import parse_timestamp

MARK = re.compile(r"<(video|image)>")


@dataclass(slots=True)
class Question:
    form: str
    text: str  # as it is asked, with its options
    media: list[Media]
    options: Mapping[str, str] = field(default_factory=dict)
    answer: str = ""
    reasoning: str = ""
    system: str = ""
    readings: Mapping[str, str] = field(default_factory=dict)  # what `answer` may mean, if there are options
    reply: str | None = ""  # a conversation's own words; None if they were in tags


def read_questions(row: Mapping[str, Any], locate: Locator) -> list[Question]:
    """`row` has our field names. A prebuilt row gives one question, with no text."""
    media = _media(row, locate)
    for name in ("conversations", "messages"):
        if turns := unpack(row.get(name)):
            return _conversation(name, turns, row, media, locate)
    if "question" in row or (isinstance(row.get("prompt"), str) and row.get("options")):
        return [_plain(row, media)]
    if not row.get("prompt"):
        raise MissingField("no `question`, `problem`, `conversations`, `messages` or `prompt`")
    return [Question("prebuilt prompt", "", media)]


def _plain(row: Mapping[str, Any], media: list[Media]) -> Question:
    asked = text.clean_question(
        as_text(row.get("question", row.get("prompt")), "`question`"), keep_marks=len(media) > 1
    )
    if not asked:
        raise RowError("its question is empty")
    if options := read_options(row):
        if options["A"] in asked or "A" in asked[1:]:
            stem, listed = text.extract_question_and_options(asked)
            asked = stem if _same_options(listed, options) else asked
        asked += "".join([f"\n{letter}. {option}" for letter, option in options.items()])
    else:
        options = text.extract_question_and_options(asked)[1]
    given = row.get("answer", "")
    if isinstance(given, list) and len(given) == 1:
        given = given[0]
    thought, answer = text.split_reply(as_text(given, "its answer"))
    if "reasoning" in row:
        process = as_text(row["reasoning"], "its reasoning")
        thought = text.split_reply(process, thinking=True).reasoning or thought
    found = readings(answer, options) if options and answer else {}
    if options and answer and not found:
        raise RowError(f"its answer {answer[:80]!r} is none of its options, by letter, text or index")
    form = "plain"
    if "path" in row and ("data_type" in row or "problem_type" in row):
        form = "Video-R1"
    elif "video_id" in row and "a0" in row:
        form = "NExT-QA"
    elif isinstance(given, str) and given != answer and "options" not in row:
        form = "Open-R1-Video"
    return Question(form, asked, media, options, answer, thought, as_text(row.get("system", ""), "`system`"), found)


def _same_options(listed: Mapping[str, str], options: Mapping[str, str]) -> bool:
    return len(listed) == len(options) and all(
        text.normalize(options[at]) in text.normalize(listed[at]) for at in listed
    )


def _conversation(name: str, turns: Any, row: Mapping[str, Any], media: list[Media], locate: Locator) -> list[Question]:
    """Each question with its reply. A turn's marks take the next media; a turn without any is about all so far."""
    said = text.read_turns(turns, name)
    asking = [at for at, (role, _) in enumerate(said) if role == "user"]
    if not asking:
        if row.get("prompt"):
            said, asking = [("user", ""), *said], [0]
        else:
            raise RowError(f"no question in `{name}`")
    waiting, shown = list(media), []
    system = next((_words(content, locate) for role, content in said if role == "system"), "")
    marked = sum(len(MARK.findall(c)) for _, c in said if isinstance(c, str)) if len(media) > 1 else 0
    questions = []
    for at in asking:
        parts = parse_content(said[at][1], locate, waiting)
        words = "\n".join(part for part in parts if isinstance(part, str))
        own = [part for part in parts if isinstance(part, Media)]
        if marked == len(media) > 1:
            own += [_take(waiting, kind) for kind in MARK.findall(words) if waiting]
        elif at == asking[0] and not own:
            own, waiting = waiting, []
        shown += own
        if not shown and text.has_media_mark(words) and not row.get("prompt"):
            raise MissingField("the question is about a video, but the row has no `video`")
        asked = text.clean_question(words, keep_marks=len(own) > 1)
        if not asked and not row.get("prompt"):
            raise RowError(f"no question in turn {at + 1} of `{name}`")
        replied = at + 1 < len(said) and said[at + 1][0] == "assistant"
        reply = _words(said[at + 1][1], locate) if replied else as_text(row.get("answer", ""), "its answer")
        thought, answer = text.split_reply(reply if replied or at == asking[-1] else "")
        options = text.extract_question_and_options(asked)[1]
        found = readings(answer, options, with_indexes=False) if options and answer else {}
        annotated = thought or "temporal_grounding" in row
        form = "messages" if name == "messages" else "Video-R2" if annotated else "LLaVA-Video"
        system = system or as_text(row.get("system", ""), "`system`")
        questions.append(Question(form, asked, own or list(shown), options, answer, thought, system, found))
        questions[-1].reply = answer if answer == reply.strip() else None
    return questions


def _words(content: Any, locate: Locator) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part for part in parse_content(content, locate) if isinstance(part, str))


def _take(waiting: list[Media], kind: str) -> Media:
    """LLaVA marks a video with <image>, so a mark of another kind will do."""
    return waiting.pop(next((at for at, media in enumerate(waiting) if media.kind == kind), 0))


def _media(row: Mapping[str, Any], locate: Locator) -> list[Media]:
    bounds = _bounds(row) if "start" in row or "end" in row else None
    if type(path := row.get("video")) is str and not (bounds or path.startswith(("[", "{")) or "image" in row):
        return [Media("video", locate(path, True), {} if locate.frames_fps == 1 else {"sample_fps": locate.frames_fps})]
    if found := media_fields(row, locate, bounds):
        return found
    if "path" in row:
        declared = str(row.get("data_type", "")).strip().lower()
        kind: Kind = "image" if declared == "image" or (not declared and is_picture(row["path"])) else "video"
        return media_fields({kind: row["path"]}, locate, bounds)
    if "video_id" in row:
        return [parse_media("video", locate.by_id(as_text(row["video_id"], "`video_id`")), locate, bounds)]
    return []


def _bounds(row: Mapping[str, Any]) -> dict[str, float]:
    bounds = {}
    for name in ("start", "end"):
        written = str(row.get(name, "")).strip()
        if written.lower() not in ("", "nan", "none", "null"):
            try:
                is_number = re.fullmatch(r"\d+(?:[.,]\d\d?|\.\d+)?(?:[eE][-+]?\d\d?)?", written)
                bounds[f"video_{name}"] = float(written.replace(",", ".")) if is_number else parse_timestamp(written)[0]
            except ValueError:
                raise RowError(f"`{name}` must be a time in seconds, not {written!r}") from None
    if bounds.get("video_start", 0) >= bounds.get("video_end", float("inf")):
        raise RowError(f"its `end`, {row['end']}, is not after its `start`")
    return bounds
