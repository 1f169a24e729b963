"""Reading a file of predictions, ours or another tool's."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from open_r1_video.data.dataset import UniqueIds
from open_r1_video.data.formats.fields import NAMES, plain_name
from open_r1_video.data.formats.files import read_rows, read_text
from open_r1_video.errors import UserError
from open_r1_video.scores.records import Json, Record

# The names that tools give each field. The first that a line has is taken.
_NAMES = {
    "id": ("id", *NAMES["id"]),
    "response": ("response", "filtered_resps", "resps", "completion", "model_output", "output", "pred", "prediction"),
    "question": ("question", *NAMES["question"]),
    "video": ("video", "video_path"),
    "score": ("score",),
}


class Place(int):
    """Stands for the id of a line that has none: the place of its row in the data, from 0."""


def read_predictions(path: Path, needed: str) -> list[Record]:
    """Every line must have the field `needed`. Within each `repeat`, ids that recur are numbered as the data's are."""
    unique, counts = defaultdict[int | None, UniqueIds](UniqueIds), defaultdict[int | None, int](int)
    records, places = [], set()
    for where, line in _lines(path, needed):
        line |= {ours: line[theirs] for ours in _NAMES if (theirs := _name_in(line, ours))}
        repeat = line["repeat"] = _whole_number(line, "repeat", where)
        if line.get("id") is not None:
            line["id"] = unique[repeat](line["id"])
        elif (place := _whole_number(line, "doc_id", where)) is not None:  # lmms-eval's log
            line |= {"id": Place(place), "answer": line.get("target"), "question": _logged_question(line)}
        else:
            line["id"] = Place(counts[repeat])
        if isinstance(line["id"], Place):
            if (repeat, line["id"]) in places:
                raise UserError(f"{where} is a second line for row {line['id']}; give one task's log at a time")
            places.add((repeat, line["id"]))
        counts[repeat] += 1
        line["score"] = (
            None if needed == "response" or (line.get("score") is None and needed == "id") else _score(line, where)
        )
        line["response"] = _response(line.get("response"), where) if needed == "response" else line.get("response")
        records.append(Record.parse(line))
    if len(counts) > 1 and None in counts:
        raise UserError(f"some lines of {path} have a `repeat`, and some do not")
    return records


def _lines(path: Path, needed: str) -> Iterator[tuple[str, Json]]:
    rows = read_rows(path)
    if len(rows) == 1 and isinstance(rows[0].value, Exception):  # a file that is one object may be longer than a row
        with contextlib.suppress(ValueError, RecursionError):
            rows = [rows[0]._replace(value=json.loads(read_text(path)))]
    for row in rows:
        where = f"{path}, line {row.line}"
        if not isinstance(row.value, dict):
            raise UserError(f"{where}: {row.value if isinstance(row.value, Exception) else 'not an object'}")
        line = _named(row.value)
        lists = {name: each for name, each in line.items() if _holds_lines(each, needed)}
        if _name_in(line, needed) and not lists:
            yield where, line
        elif len(lists) == 1:  # beside a summary, or a video's questions
            [(name, inner)] = lists.items()
            video = {each: line[each] for each in _NAMES["video"] if each in line}
            for at, each in enumerate(inner, 1):
                yield f"{where}, item {at} of `{name}`", video | _named(each)
        elif lists:
            raise UserError(f"{where} has several lists of predictions: {', '.join(lists)}. Give a file with one")
        else:
            raise UserError(f"{where} needs `{needed}`; its fields are {', '.join(line)}")


def _holds_lines(value: object, needed: str) -> bool:
    is_table = isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
    return bool(is_table and any(_name_in(_named(each), needed) for each in value))  # type: ignore[attr-defined]


def _named(line: Mapping[str, Any]) -> Json:
    return {plain_name(name): value for name, value in line.items()}


def _name_in(line: Json, ours: str) -> str | None:
    return next((name for name in _NAMES[ours] if name in line), None)


def _logged_question(line: Json) -> object:
    """lmms-eval logs the prompt as `input`. Its earlier releases logged the whole row as `doc`."""
    doc = line["doc"] if isinstance(line.get("doc"), dict) else {}
    return line.get("question") or doc.get("question") or (line["input"] if isinstance(line.get("input"), str) else "")


def _response(value: object, where: str) -> object:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise UserError(f"{where}: the response must be one text")
    return value


def _score(line: Json, where: str) -> float | None:
    score = line.get("score")
    if score is None and (line.get("judge_error") or ("answer" in line and not line["answer"])):
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= (number := float(score)) <= 1:  # type: ignore[arg-type]
            return number
    raise UserError(f"{where}: the score {score!r} is not a number from 0 to 1")


def _whole_number(line: Json, name: str, where: str) -> int | None:
    if (value := line.get(name)) is None:
        return None
    with contextlib.suppress(ValueError):
        if (number := float(str(value))).is_integer():
            return int(number)
    raise UserError(f"{where}: `{name}` must be a whole number, not {value!r}")
