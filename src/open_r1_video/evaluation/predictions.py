"""Files of predictions, ours or another tool's."""

from pathlib import Path

from open_r1_video.data.dataset import SKIPPED_FILE, SampleSet, Skip, UniqueIds
from open_r1_video.data.formats.fields import plain_name
from open_r1_video.data.formats.files import read_lines, read_rows
from open_r1_video.errors import UserError, notify
from open_r1_video.generation.answering import result_of
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.tasks.grader import Line
from open_r1_video.tasks.replies import is_unfinished, starts_inside_thought

PREDICTIONS_FILE = "predictions.jsonl"
_OPENED = "prompt_opened_thought"


def read_predictions(place: str, needed: str) -> list[Line]:
    """From a file or a run's folder. Repeated ids are numbered as the data's are."""
    path, unique, lines = _file_of(place), UniqueIds(), []
    for row in read_rows(path):
        if not isinstance(row.value, dict):
            raise UserError(
                f"{path}, line {row.line}: {row.value if isinstance(row.value, Exception) else 'not an object'}"
            )
        line = {plain_name(name): value for name, value in row.value.items()}
        if line.get("id") is None or needed not in line:
            raise UserError(f"{path}, line {row.line} needs `id` and `{needed}`; its fields are {', '.join(line)}")
        if needed == "score":
            try:
                line["score"] = float(line["score"])
            except (TypeError, ValueError):
                raise UserError(f"{path}, line {row.line}: the score {line['score']!r} is not a number") from None
        elif isinstance(line[needed], list | dict):
            raise UserError(f"{path}, line {row.line}: `{needed}` must be text")
        lines.append({**line, "id": unique(line["id"])})
    return lines


def regrade(place: str, data: SampleSet, is_subset: bool, opened_thought: bool | None = None) -> list[Line | Skip]:
    """Each sample's line. `opened_thought` says whether the replies start inside `<think>`, where the user knows.

    A row without a prediction is unanswered, as leaving it out would raise the accuracy. One that the evaluation behind
    these predictions could not ask stays skipped.
    """
    given = {str(line["id"]): line for line in read_predictions(place, "response")}
    ids, skipped = [str(sample.origin.id) for sample in data.samples], _skipped_beside(_file_of(place))
    missing = [name for name in ids if name not in given and name not in skipped]
    unknown = sorted(given.keys() - set(ids))
    if given.keys().isdisjoint(ids):
        example = f", such as {unknown[0]!r}," if unknown else ""
        raise UserError(f"no id in {place}{example} is among the data's, such as {ids[0]!r}")
    if missing:
        notify(f"Warning: {len(missing)} rows, such as {missing[0]}, have no prediction and count as unanswered.")
    if unknown and not is_subset:
        notify(f"Warning: {len(unknown)} predictions, such as {unknown[0]}, match no usable row.")

    is_stated = opened_thought is not None
    if opened_thought is None:
        opened_thought = _prompt_opened_thought(
            [line for line in given.values() if _flag(line, _OPENED) is None], place
        )
    results: list[Line | Skip] = []
    for name, sample in zip(ids, data.samples, strict=True):
        if name in skipped and name not in given:
            results.append(Skip(sample.origin, skipped[name]))
            continue
        line = given.get(name, {})
        recorded = None if is_stated else _flag(line, _OPENED)
        opened = opened_thought if recorded is None else recorded
        result = result_of(sample, _response(line), bool(_flag(line, "truncated")), opened)
        results.append({**result, "forced": bool(_flag(line, "forced"))})
    return results


def _prompt_opened_thought(lines: list[Line], place: str) -> bool:
    """Another tool's lines do not say. If it did, a reply without `</think>` was cut off, and has no answer."""
    replies = [reply for reply in map(_response, lines) if reply.strip()]
    closing = sum(map(starts_inside_thought, replies))
    opened = 0 < closing >= len(replies) / 2
    seen = f"{closing} of {len(replies)} replies in {place} close a thought that they never open"
    if opened:
        unfinished = sum(is_unfinished(reply, True) for reply in replies)
        notify(
            f"{seen}, so the prompt is taken to have opened one, and the {unfinished} that never close it have no "
            "answer. --prompt_opened_thought false grades them as they stand."
        )
    elif closing:
        notify(
            f"Only {seen}, so the others are graded as they stand. If they are unfinished thoughts, give "
            "--prompt_opened_thought true."
        )
    return opened


def _skipped_beside(predictions: Path) -> dict[str, str]:
    """The reason for each row that our own evaluation skipped. A training run's skipped.jsonl is about other rows."""
    is_training_run = predictions.with_name(CONFIG_FILE).exists()
    file = predictions.with_name(f"eval_{SKIPPED_FILE}" if is_training_run else SKIPPED_FILE)
    if not (predictions.name.startswith("predictions") and file.is_file()):
        return {}
    return {str(line["id"]): str(line["reason"]) for line in read_lines(file) if {"id", "reason"} <= line.keys()}


def _file_of(place: str) -> Path:
    return Path(place, PREDICTIONS_FILE) if Path(place).is_dir() else Path(place)


def _response(line: Line) -> str:
    return "" if line.get("response") is None else str(line["response"])


def _flag(line: Line, name: str) -> bool | None:
    """A spreadsheet writes TRUE and FALSE as text."""
    return {"true": True, "false": False}.get(str(line.get(name)).strip().lower())
