"""Grading for `evaluate`, where a benchmark has its own rule and a submission has no answers."""

import copy
from collections.abc import Mapping
from dataclasses import replace

from open_r1_video.evaluation.benchmarks.entry import CAPTION, Benchmark
from open_r1_video.evaluation.benchmarks.judging import judge_captions
from open_r1_video.scores.grading import grade, reply_to, ungraded, with_grade
from open_r1_video.scores.records import Records
from open_r1_video.tasks.grader import Grader
from open_r1_video.tasks.task import Problem


def grade_for(
    benchmark: Benchmark | None, records: Records, problems: Mapping[str, Problem], grader: Grader | None
) -> Records:
    """Without a grader, as for a submission, a record gets only what its reply commits to."""
    if grader is None:
        return [ungraded(record, problems[record.key]) for record in records]
    if not benchmark:
        return grade(records, problems, grader)
    grader = copy.copy(grader)
    if not (benchmark.judge_rows and grader.judge):
        grader.judge = None
        return grade(records, problems, grader)
    grader.settings = replace(grader.settings, judge_rows=benchmark.judge_rows)
    is_caption = [problems[record.key].problem_type == CAPTION for record in records]
    captions = [record for record, flag in zip(records, is_caption, strict=True) if flag]
    judged = map(with_grade, captions, judge_captions(grader.judge, [reply_to(each, problems) for each in captions]))
    others = iter(grade([each for each, flag in zip(records, is_caption, strict=True) if not flag], problems, grader))
    return [next(judged if flag else others) for flag in is_caption]
