"""Grading a reply by its problem's task, and summing grades up. docs/tasks.md states the rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

from open_r1_video.tasks.choice import Choice
from open_r1_video.tasks.grounded_choice import GroundedChoice
from open_r1_video.tasks.grounding import Grounding
from open_r1_video.tasks.number import Number
from open_r1_video.tasks.replies import after_thought, is_unfinished
from open_r1_video.tasks.task import Grade, Problem, Task
from open_r1_video.tasks.text import Text

# The first that applies is used, and the last applies to everything.
TASKS: list[Task] = [GroundedChoice(), Choice(), Grounding(), Number(), Text()]


def task_of(problem: Problem) -> Task:
    return next(task for task in TASKS if task.applies(problem))


def grade_reply(response: str, problem: Problem, *, thinking: bool = False) -> Grade:
    """The best grade that any accepted answer gives. `thinking` says that the prompt opened `<think>`."""
    reply = "" if is_unfinished(response, thinking) else after_thought(response)
    grades = []
    for reference in problem.references or (problem.answer,):
        single = problem._replace(answer=reference)
        task = task_of(single)
        grades.append(task.grade(reply, single)._replace(task=task.name))
    return max(grades, key=lambda each: (each.score, each.prediction is not None))


def grade(
    response: str, answer: str, options: Mapping[str, str], *, thinking: bool = False, problem_type: str = ""
) -> tuple[str | None, float]:
    """What the model answered (None if nothing) and its score."""
    return grade_reply(response, Problem(answer, options, problem_type), thinking=thinking)[:2]


def summarize(results: Iterable[Mapping[str, object]]) -> dict[str, float]:
    """The mean of each metric over the lines of predictions.jsonl that have it, such as `miou`."""
    values: dict[str, list[float]] = defaultdict(list)
    for result in results:
        if isinstance(metrics := result.get("metrics"), Mapping):
            for name, value in metrics.items():
                values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
