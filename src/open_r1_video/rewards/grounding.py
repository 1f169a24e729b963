"""Rewards for the span of time that a reply gives."""

import re
from collections.abc import Sequence

from open_r1_video.rewards.multi_tag_format import Conversation
from open_r1_video.rewards.rows import Prompts, attempts
from open_r1_video.rewards.rules import with_opening_tag
from open_r1_video.tasks.grading import task_of
from open_r1_video.tasks.grounding import (
    Grounding,
    best_iou,
    predicted_span,
    span_beside_answer,
    tagged_spans,
    true_spans,
)
from open_r1_video.tasks.replies import finished_reply


def iou_reward(
    prompts: Prompts = None, completions: Sequence[Conversation] = (), **row_fields: object
) -> list[float | None]:
    """The reply's first span against the best of the true ones: what `miou` averages."""
    scores: list[float | None] = []
    for response, problem, thinking in attempts(prompts, completions, row_fields):
        read = predicted_span if isinstance(task_of(problem), Grounding) else span_beside_answer
        truths = true_spans(problem)
        scores.append(best_iou(read(finished_reply(response, thinking)), truths) if truths else None)
    return scores


def time_range_iou_reward(
    prompts: Prompts = None, completions: Sequence[Conversation] = (), **row_fields: object
) -> list[float | None]:
    """self_eval's: the best of all the `<time_range>`s, in the thought too. Nothing is lost by listing many."""
    scores: list[float | None] = []
    for response, problem, _ in attempts(prompts, completions, row_fields):
        truths = true_spans(problem)
        scores.append(max((best_iou(span, truths) for span in tagged_spans(response)), default=0.0) if truths else None)
    return scores


def time_range_format_reward(
    prompts: Prompts = None,
    completions: Sequence[Conversation] = (),
    thought_opened: bool | None = None,
    **row_fields: object,
) -> list[float]:
    """self_eval's: 0.3 for a thought, 0.3 for a range, and 0.4 for an answer (with options, a bare letter)."""
    scores = []
    for response, problem, _ in attempts(prompts, completions, row_fields):
        _, _, after_opening = with_opening_tag(response, thought_opened).partition("<think>")
        answer = rf"<answer>{'[A-Z]' if problem.options else '[^<]+'}</answer>"
        tenths = 3 * ("</think>" in after_opening) + 4 * bool(re.search(answer, response, re.I))
        tenths += 3 * bool(re.search(r"<time_range>\s*[\d.]+\s*,\s*[\d.]+\s*</time_range>", response, re.I))
        scores.append(tenths / 10)
    return scores
