"""An option together with the span that shows it, scored as NExT-GQA does."""

import re

from open_r1_video.tasks.choice import Choice
from open_r1_video.tasks.grounding import (
    RANGE_TAG,
    best_iou,
    duration_sentence,
    format_spans,
    intersection,
    predicted_span,
)
from open_r1_video.tasks.task import Grade, Problem, Span

_THRESHOLDS = (0.3, 0.5)


class GroundedChoice(Choice):
    """The score is the option's. The span adds metrics."""

    name = "grounded_choice"

    def applies(self, problem: Problem) -> bool:
        return bool(problem.spans) and super().applies(problem)

    def grade(self, reply: str, problem: Problem) -> Grade:
        letter, score = super().grade(RANGE_TAG.sub("", reply), problem)[:2]
        span = predicted_span(reply) or predicted_span(re.sub(r"(?i)</?answer>", "\n", reply))
        iou = best_iou(span, problem.spans)
        iop = max(intersection_over_prediction(span, truth) for truth in problem.spans) if span else 0.0
        metrics = {"acc@gqa": float(score == 1 and iop >= 0.5), "miop": iop, "miou": iou}
        metrics |= {f"iop@{threshold}": float(iop >= threshold) for threshold in _THRESHOLDS}
        metrics |= {f"recall@{threshold}": float(iou >= threshold) for threshold in (*_THRESHOLDS, 0.7)}
        return Grade(letter, score, metrics)

    def question(self, problem: Problem) -> str:
        return (
            f"{problem.question}\n{duration_sentence(problem)}Just before your final answer, give the part of the "
            "video that shows it, in seconds, as <time_range>start, end</time_range>."
        )

    def teacher_answer(self, problem: Problem) -> str:
        return f"{problem.answer} (shown from {format_spans(problem.spans)} seconds)"


def intersection_over_prediction(span: Span, truth: Span) -> float:
    """A single moment counts in full if it lies within the truth."""
    start, end = span
    return round(intersection(span, truth) / (end - start), 10) if end > start else float(truth[0] <= start <= truth[1])
