"""Numbers."""

import re
from fractions import Fraction

from open_r1_video.tasks.replies import LEAD_IN, final_answer
from open_r1_video.tasks.task import Grade, Problem, Task

_NUMBER = re.compile(
    r"(?<![\w.])(-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e-?\d{1,2}\b)?|-?\.\d+)(?:/(\d+))?", re.A
)
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_WORD_VALUES = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())}


class Number(Task):
    name = "number"

    def applies(self, problem: Problem) -> bool:
        kind = problem.problem_type
        is_number = kind in ("numerical", "regression") or (not kind and _NUMBER.fullmatch(problem.answer))
        return bool(is_number) and len(_numbers(problem.answer)) == 1

    def grade(self, reply: str, problem: Problem) -> Grade:
        truth = _numbers(problem.answer)[0]
        return Grade(*_grade_number(final_answer(reply), truth, problem.problem_type == "regression"))


def mean_relative_accuracy(found: Fraction, truth: Fraction) -> float:
    """VSI-Bench's: the share of the tolerances 5%, 10%, ..., 50% that the relative error does not exceed."""
    if not truth:
        return float(found == truth)
    return sum(abs((found - truth) / truth) <= Fraction(step, 20) for step in range(1, 11)) / 10


def _numbers(text: str) -> list[Fraction]:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\u2212", "-"))
    if not re.search(r"\d", text):
        text = " ".join(_WORD_VALUES.get(word, "") for word in re.findall(r"[a-z-]+", text.lower()))
    found = _NUMBER.findall(text)
    return [Fraction(top.replace(",", "")) / (int(under or 1) or 1) for top, under in found if len(top + under) < 60]


def _grade_number(said: str, truth: Fraction, is_regression: bool) -> tuple[str | None, float]:
    *before, committed = LEAD_IN.split(said)
    if before:
        committed = re.split(r"(?i)\n|[.,;]\s|\s(?:because|since|as)\s|\(", committed.strip())[0]
    committed = committed.rpartition("=")[2]
    found = set(_numbers(committed))
    if len(found) > 1:  # one number may still stand out, in bold or on the last line
        found = set(_numbers(" ".join(re.findall(r"\*\*([^*]+)\*\*", committed)) or committed.rpartition("\n")[2]))
    if len(found) != 1:
        return None, 0
    [number] = found
    # Two decimals, as Video-R1 compares, unless that would take a small truth for 0.
    close = number == truth or (round(number, 2) == round(truth, 2) and (round(truth, 2) != 0 or truth == 0))
    return f"{float(number):.12g}", mean_relative_accuracy(number, truth) if is_regression else int(close)
