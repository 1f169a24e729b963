"""Rewards for a right answer, for tidy tags, and for citing the right moments."""

import math
import re
from collections.abc import Iterable, Sequence

from open_r1_video.data.context import read_moments
from open_r1_video.rewards.multi_tag_format import Conversation, completion_text
from open_r1_video.rewards.rows import Prompts, attempts, row_at
from open_r1_video.tasks.grader import Grader
from open_r1_video.tasks.replies import split_reply
from open_r1_video.tasks.task import Span
from open_r1_video.tasks.timestamps import cited_times

_TAGS = re.compile(r"(</?(?:think|answer)>)")
_POINT_REACH = 1.0  # seconds on either side, as for key frames


def accuracy_reward(
    prompts: Prompts = None,
    completions: Sequence[Conversation] = (),
    run_grader: Grader | None = None,
    **row_fields: object,
) -> list[float | None]:
    grades = ((run_grader or Grader()).grade(*attempt) for attempt in attempts(prompts, completions, row_fields))
    return [float(grade.score) if grade else None for grade in grades]


def format_reward(
    prompts: Prompts = None,
    completions: Sequence[Conversation] = (),
    thought_opened: bool | None = None,
    thought_skipped: bool = False,
    **row_fields: object,
) -> list[float]:
    """Where `thought_opened` does not say whether the template wrote `<think>`, a reply may leave it out.

    With `thought_skipped`, the template wrote an empty thought, and an answer alone is tidy too.
    """
    scores = []
    for text in map(completion_text, completions):
        if thought_skipped and text.lstrip().startswith("<answer>"):
            text = f"<think>skipped</think>{text}"
        parts = _TAGS.split(with_opening_tag(text, thought_opened))
        filled = [bool(part.strip()) for part in parts[::2]]
        in_order = parts[1::2] == ["<think>", "</think>", "<answer>", "</answer>"]
        scores.append(float(in_order and filled == [False, True, False, True, False]))
    return scores


def with_opening_tag(text: str, thought_opened: bool | None) -> str:
    return text if text.lstrip().startswith("<think>") or thought_opened is False else f"<think>{text}"


def temporal_reward(
    prompts: Prompts = None, completions: Sequence[Conversation] = (), **row_fields: object
) -> list[float | None]:
    scores: list[float | None] = []
    for at, completion in enumerate(completions):
        row = row_at(row_fields, at)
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
