"""The judge's part in a benchmark's rule."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

from open_r1_video.data.dataset import Skip
from open_r1_video.evaluation.benchmarks.entry import CAPTION, Benchmark
from open_r1_video.evaluation.statistics import Line
from open_r1_video.tasks.grader import Grader
from open_r1_video.tasks.judge import Case, Failure, Judge, Verdict
from open_r1_video.tasks.replies import final_answer, finished_reply
from open_r1_video.tasks.task import JUDGE, Grade, Problem


def apply_judge(
    benchmark: Benchmark, grader: Grader, results: Sequence[Line | Skip], problems: Mapping[str, Problem]
) -> list[Line | Skip]:
    """As `Grader.rescore`, on the rows that the benchmark gives to a judge."""
    if not benchmark.judge_rows or not grader.judge:
        return list(results)
    own = copy.copy(grader)
    own.settings = replace(grader.settings, judge_rows=benchmark.judge_rows)
    lines = {at: line for at, line in enumerate(results) if not isinstance(line, Skip)}
    captions = {at: line for at, line in lines.items() if problems[str(line["id"])].problem_type == CAPTION}
    others = {at: line for at, line in lines.items() if at not in captions}
    judged: dict[int, Line | Skip] = dict(zip(others, own.rescore([*others.values()], problems), strict=True))
    judged.update(zip(captions, _judge_captions(grader.judge, [*captions.values()], problems), strict=True))
    return [judged.get(at, line) for at, line in enumerate(results)]


def _judge_captions(judge: Judge, lines: Sequence[Line], problems: Mapping[str, Problem]) -> list[Line]:
    """TempCompass's rule: a caption must lead to the right option of a question that the model never saw.

    The judge is asked about each option in turn, so it is not told which is right.
    """
    captions = [final_answer(finished_reply(line["response"], line["prompt_opened_thought"])) for line in lines]
    own_problems = [problems[str(line["id"])] for line in lines]
    cases = [
        {letter: Case(str(problem.row["mc_question"]), (text,), caption) for letter, text in problem.options.items()}
        if caption
        else {}
        for caption, problem in zip(captions, own_problems, strict=True)
    ]
    asked = [case for each in cases for case in each.values()]
    verdicts = dict(zip(asked, judge.verdicts(asked), strict=True))
    judged = []
    for line, caption, problem, each in zip(lines, captions, own_problems, cases, strict=True):
        said = {letter: verdicts[case] for letter, case in each.items()}
        error = next((verdict.reason for verdict in said.values() if isinstance(verdict, Failure)), "")
        chosen = [letter for letter, verdict in said.items() if isinstance(verdict, Verdict) and verdict.correct]
        is_right = not error and chosen == [problem.answer]
        judged.append(line | Grade(caption or None, int(is_right), {}, JUDGE, is_right, error).fields())
    return judged
