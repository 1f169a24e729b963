"""Rewards for a right answer, for tidy tags, and for citing the right moments.

Our trainer passes `samples`, the rows as it has read them, and `thought_opened`. Other trainers pass the rows' fields.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from open_r1_video.data.context import Span, read_moments
from open_r1_video.data.formats.options import read_options, readings
from open_r1_video.data.text import extract_question_and_options, first_exchange
from open_r1_video.rewards.multi_tag_format import completion_text
from open_r1_video.tasks.grading import grade
from open_r1_video.tasks.replies import is_thinking, split_reply
from open_r1_video.tasks.timestamps import cited_times

_TAGS = re.compile(r"(</?(?:think|answer)>)")
_POINT_REACH = 1.0  # seconds on either side, as for key frames


def accuracy_reward(prompts: Any = None, completions: Sequence[Any] = (), **row_fields: Any) -> list[float | None]:
    scores: list[float | None] = []
    for at, completion in enumerate(completions):
        row, asked = _row(row_fields, at), _asked(prompts, at)
        if sample := row.get("samples"):
            answer, options, kind = sample.answer, sample.options, sample.problem_type
        else:
            answer, options, kind = *_answer_and_options(row, asked), str(row.get("problem_type", "")).lower()
        thinking = is_thinking(asked[-20:])
        scores.append(
            float(grade(completion_text(completion), answer, options, thinking=thinking, problem_type=kind)[1])
            if answer
            else None
        )
    return scores


def format_reward(
    prompts: Any = None, completions: Sequence[Any] = (), thought_opened: bool | None = None, **row_fields: Any
) -> list[float]:
    """Where `thought_opened` does not say whether the template wrote `<think>`, a reply may leave it out."""
    scores = []
    for text in map(completion_text, completions):
        parts = _TAGS.split(
            text if text.lstrip().startswith("<think>") or thought_opened is False else f"<think>{text}"
        )
        filled = [bool(part.strip()) for part in parts[::2]]
        in_order = parts[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]
        scores.append(float(in_order and filled == [False, True, False, True, False]))
    return scores


def temporal_reward(prompts: Any = None, completions: Sequence[Any] = (), **row_fields: Any) -> list[float | None]:
    scores: list[float | None] = []
    for at, completion in enumerate(completions):
        row = _row(row_fields, at)
        moments = row["samples"].moments if "samples" in row else read_moments(row.get("temporal_grounding"))
        truth = [moment.span for moment in moments if moment.span]
        reasoning = split_reply(completion_text(completion), thinking=True).reasoning
        scores.append(overlap(cited_times(reasoning), truth) if truth else None)
    return scores


def overlap(cited: Sequence[Span], truth: Sequence[Span]) -> float:
    """Intersection over union, in seconds. The video's length is unknown, so an open end is the latest time named."""
    last = max(time for span in (*cited, *truth) for time in span if time < math.inf) + _POINT_REACH

    def covered(spans: Iterable[Span]) -> float:
        widened = ((max(a - _POINT_REACH, 0), b + _POINT_REACH) if a == b else (a, min(b, last)) for a, b in spans)
        total = reached = 0.0
        for start, end in sorted(widened):
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        return total

    union = covered([*cited, *truth])
    return min(max((covered(cited) + covered(truth) - union) / union, 0), 1) if union else 0.0


def _row(fields: Mapping[str, Any], at: int) -> dict[str, Any]:
    columns = {name: values for name, values in fields.items() if isinstance(values, list | tuple) and at < len(values)}
    return {name: values[at] for name, values in columns.items() if values[at] is not None}


def _asked(prompts: Any, at: int) -> str:
    return completion_text(prompts[at]) if prompts and at < len(prompts) and prompts[at] else ""


def _answer_and_options(row: Mapping[str, Any], asked: str) -> tuple[str, Mapping[str, str]]:
    exchange = first_exchange(row.get("conversations"))
    answer = split_reply(str(row.get("answer", row.get("solution", exchange.reply)))).answer
    question = str(row.get("question") or row.get("problem") or exchange.question or asked)
    options = read_options(row) or extract_question_and_options(question)[1]
    return next(iter(readings(answer, options).values()), answer), options
