"""What a kind of answer has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

Span = tuple[float, float]  # start and end, in seconds


class Problem(NamedTuple):
    """A question and its truth. `Sample.problem` gives one."""

    answer: str
    options: Mapping[str, str] = MappingProxyType({})
    problem_type: str = ""
    references: tuple[str, ...] = ()  # every accepted answer, where there is more than `answer`
    spans: tuple[Span, ...] = ()
    question: str = ""
    duration: float | None = None
    row: Mapping[str, object] = MappingProxyType({})  # as it stands in the file


class Grade(NamedTuple):
    prediction: str | None  # what the reply committed to; None if nothing
    score: float  # from 0 to 1
    metrics: Mapping[str, float] = MappingProxyType({})  # a summary gives each one's mean under the same name
    task: str = ""  # the name of the task that gave the score; `grade_reply` fills it in


class Task(ABC):
    name: str
    is_open = False  # a right answer may be worded in many ways, so a judge scores it better than a rule

    @abstractmethod
    def applies(self, problem: Problem) -> bool:
        """Whether the problem's answer is of this kind."""

    @abstractmethod
    def grade(self, reply: str, problem: Problem) -> Grade:
        """`reply` is what follows the thought. It is empty if the thought never ended."""

    def is_right(self, score: float) -> bool:
        return score >= 1

    def question(self, problem: Problem) -> str:
        """The question as the model is asked it."""
        return problem.question

    def teacher_answer(self, problem: Problem) -> str:
        """The answer as the teacher is shown it, and as a perfect reply would give it."""
        return problem.answer
