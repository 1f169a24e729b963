"""Grading a reply by its problem's task, and summing grades up. docs/evaluating.md states the rules."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

from open_r1_video.tasks.choice import Choice
from open_r1_video.tasks.grounded_choice import GroundedChoice
from open_r1_video.tasks.grounding import Grounding
from open_r1_video.tasks.number import Number
from open_r1_video.tasks.ocr import Ocr
from open_r1_video.tasks.replies import finished_reply, without_lead_in
from open_r1_video.tasks.task import JUDGE, Grade, Problem, Task
from open_r1_video.tasks.text import ROUGE_L, Text
from open_r1_video.tasks.yes_no import YesNo

# The first that applies is used, and the last applies to everything.
TASKS: list[Task] = [GroundedChoice(), Choice(), Ocr(), Grounding(), YesNo(), Number(), Text()]


def task_of(problem: Problem) -> Task:
    return next(task for task in TASKS if task.applies(problem))


def grade_reply(response: str, problem: Problem, *, thinking: bool = False) -> Grade:
    """The best grade that any accepted answer gives. `thinking` says that the prompt opened `<think>`."""
    reply, grades = finished_reply(response, thinking), []
    for reference in problem.references or (problem.answer,):
        single = problem._replace(answer=reference if problem.problem_type == "ocr" else without_lead_in(reference))
        task = task_of(single)
        own = task.grade(reply, single)
        grades.append(own._replace(task=own.task or task.name, is_right=task.is_right(own.score)))
    best = max(grades, key=lambda each: (each.score, each.prediction is not None))
    if any(each.task == ROUGE_L for each in grades):
        return best._replace(task=ROUGE_L, metrics={ROUGE_L: best.score})
    return best


def rests_on_rouge_l(problem: Problem) -> bool:
    """Whether ROUGE-L scores any reply but the answer itself."""
    return grade_reply("", problem).task == ROUGE_L


def grade(
    response: str, answer: str, options: Mapping[str, str], *, thinking: bool = False, problem_type: str = ""
) -> tuple[str | None, float]:
    """What the model answered (None if nothing) and its score."""
    return grade_reply(response, Problem(answer, options, problem_type), thinking=thinking)[:2]


def summarize(results: Iterable[Mapping[str, object]]) -> dict[str, float]:
    """Named metrics from lines of predictions.jsonl.

    Each of the tasks' own, such as `miou`, is a mean over the lines that have it. `rouge_l_rows` and `judge_failures`
    count the lines whose score is in doubt, where there are any such tasks; `caveats` puts them into words.
    """
    values: dict[str, list[float]] = defaultdict(list)
    counts: dict[str, int] = defaultdict(int)
    for result in results:
        if isinstance(metrics := result.get("metrics"), Mapping):
            for name, value in metrics.items():
                values[name].append(value)
        if result.get("task") == ROUGE_L:
            counts["rouge_l_rows"] += 1
        if result.get("task") == JUDGE:
            counts["judge_failures"] += "judge_error" in result
    return {name: fmean(each) for name, each in values.items()} | counts


def caveats(summary: Mapping[str, object], rows: int) -> list[str]:
    """What a reader must be told beside the accuracy of this many rows, given their `summarize`."""
    said = []
    if count := summary.get("rouge_l_rows"):
        said.append(
            f"{count} of {rows} answers are sentences, and count in rouge_l and not in accuracy. ROUGE-L counts "
            "shared words and not meaning; --judge_api_base has a model judge them."
        )
    if count := summary.get("judge_failures"):
        said.append(f"The judge gave no verdict on {count} of {rows} replies, so the score is partial.")
    return said
