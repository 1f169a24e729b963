"""The judge as a reward."""

from collections.abc import Callable, Sequence

from open_r1_video.errors import UserError, notify
from open_r1_video.rewards.multi_tag_format import Conversation
from open_r1_video.rewards.rows import Prompts, attempts
from open_r1_video.tasks.grader import Grader
from open_r1_video.tasks.task import JUDGE


def judge_reward(
    prompts: Prompts = None,
    completions: Sequence[Conversation] = (),
    run_grader: Grader | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **row_fields: object,
) -> list[float | None]:
    """As `accuracy`, with the judge's verdict on open answers.

    Where a call fails, no rollout of that row gets this reward: a lone None would count against its rollout as 0 does.
    """
    if not run_grader or not run_grader.judge:
        raise UserError("the judge reward needs --judge_api_base")
    replies = attempts(prompts, completions, row_fields)
    grades = run_grader.grade_all(replies)
    rows = [(problem.origin, problem.question, problem.answer) for _, problem, _ in replies]
    failed = {row: grade.judge_error for row, grade in zip(rows, grades, strict=True) if grade and grade.judge_error}
    for grade in grades:
        if log_metric and grade and grade.task == JUDGE:
            log_metric("judge_failure_rate", bool(grade.judge_error))
    if failed:
        reason = next(iter(failed.values()))
        notify(f"Warning: the judge failed on {len(failed)} rows, which get no reward from it: {reason}", any_rank=True)
    return [
        float(grade.score) if grade and row not in failed else None for row, grade in zip(rows, grades, strict=True)
    ]
