"""An option together with the span that shows it, scored as NExT-GQA does."""

import re

from open_r1_video.tasks.choice import Choice
from open_r1_video.tasks.grounding import (
    RANGE_TAG,
    best_iou,
    duration_sentence,
    format_spans,
    intersection,
    span_beside_answer,
)
from open_r1_video.tasks.replies import final_answer
from open_r1_video.tasks.task import Grade, Problem, Span

# Inside the answer's tags, as the `format` reward allows nothing beside them.
ASK_FOR_SPAN = (
    "In your final answer, follow the letter with the part of the video that shows it, in seconds, "
    "as <time_range>start, end</time_range>."
)
_THRESHOLDS = (0.3, 0.5)
_LETTER_AND_SPAN = re.compile(r"([A-Z]) +(?:from |at |\[)?\d")


class GroundedChoice(Choice):
    """The score is the option's. The span adds metrics."""

    name = "grounded_choice"

    def applies(self, problem: Problem) -> bool:
        return bool(problem.spans) and super().applies(problem)

    def grade(self, reply: str, problem: Problem) -> Grade:
        untimed = RANGE_TAG.sub("", reply)
        letter, score = super().grade(untimed, problem)[:2]
        if letter is None and (bare := _LETTER_AND_SPAN.match(final_answer(untimed))):
            letter, score = super().grade(bare[1], problem)[:2]
        span = span_beside_answer(reply)
        iou = best_iou(span, problem.spans)
        iop = max(intersection_over_prediction(span, truth) for truth in problem.spans) if span else 0.0
        metrics = {"acc@gqa": float(score == 1 and iop >= 0.5), "miop": iop, "miou": iou}
        metrics |= {f"iop@{threshold}": float(iop >= threshold) for threshold in _THRESHOLDS}
        metrics |= {f"recall@{threshold}": float(iou >= threshold) for threshold in (*_THRESHOLDS, 0.7)}
        return Grade(letter, score, metrics)

    def question(self, problem: Problem, template: str = "") -> str:
        how = "" if RANGE_TAG.search(template) else ASK_FOR_SPAN
        return f"{problem.question}\n{duration_sentence(problem, template)}{how}".rstrip()

    def teacher_answer(self, problem: Problem) -> str:
        return f"{super().teacher_answer(problem)} (shown from {format_spans(problem.spans)} seconds)"


def intersection_over_prediction(span: Span, truth: Span) -> float:
    """A single moment counts in full if it lies within the truth."""
    start, end = span
    return round(intersection(span, truth) / (end - start), 10) if end > start else float(truth[0] <= start <= truth[1])
