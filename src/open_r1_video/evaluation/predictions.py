"""Files of predictions, ours or another tool's."""

from pathlib import Path
from typing import Any

from open_r1_video.data.dataset import SampleSet, UniqueIds
from open_r1_video.data.formats.fields import plain_name
from open_r1_video.data.formats.files import read_rows
from open_r1_video.errors import UserError, notify
from open_r1_video.generation.answering import result_of

PREDICTIONS_FILE = "predictions.jsonl"


def read_predictions(place: str, needed: str) -> list[dict[str, Any]]:
    """From a file or a run's folder. Repeated ids are numbered as the data's are."""
    path = Path(place, PREDICTIONS_FILE) if Path(place).is_dir() else Path(place)
    unique, lines = UniqueIds(), []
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


def regrade(place: str, data: SampleSet, is_subset: bool) -> list[dict[str, Any]]:
    """A row without a prediction is unanswered: leaving it out would raise the accuracy."""
    given = {str(line["id"]): line for line in read_predictions(place, "response")}
    ids = [str(sample.origin.id) for sample in data.samples]
    missing, unknown = [name for name in ids if name not in given], sorted(given.keys() - set(ids))
    if len(missing) == len(ids):
        raise UserError(f"no id in {place}, such as {unknown[0]!r}, is among the data's, such as {ids[0]!r}")
    if missing:
        notify(f"Warning: {len(missing)} rows, such as {missing[0]}, have no prediction and count as unanswered.")
    if unknown and not is_subset:
        notify(f"Warning: {len(unknown)} predictions, such as {unknown[0]}, match no usable row.")
    results = []
    for name, sample in zip(ids, data.samples, strict=True):
        line = given.get(name, {})
        response = "" if line.get("response") is None else str(line["response"])
        result = result_of(sample, response, line.get("truncated") is True, line.get("prompt_opened_thought") is True)
        results.append({**result, "forced": line.get("forced") is True})
    return results
