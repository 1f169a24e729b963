"""The user's own `--score_func`."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from typing import SupportsFloat

from open_r1_video.errors import UserError, one_line
from open_r1_video.tasks.replies import final_answer, finished_reply, opens_thought
from open_r1_video.tasks.task import Grade, Problem
from open_r1_video.user_code import load_function, name_of

CUSTOM = "custom"  # stands for the task's name in its grades
# A summary has these already.
_TAKEN = {"accuracy", "interval", "rows", "skipped", "skipped_rows", "unanswered", "truncated", "forced", "settings"}
_TAKEN |= {"truncated_rate", "rouge_l_rows", "judge_failures", "teacher_accuracy"}


class ScoreFunction:
    def __init__(self, given: str | Callable[..., object]) -> None:
        self.function = load_function(given, "--score_func") if isinstance(given, str) else given
        self.name = name_of(self.function)
        try:
            signature = inspect.signature(self.function)
            self.keywords = {"final_answer", "reference"} & signature.parameters.keys()
            signature.bind("", {}, **dict.fromkeys(self.keywords))
        except (TypeError, ValueError):
            raise UserError(
                f"--score_func {self.name} must be a function of (completion, row), "
                "and may also take final_answer and reference"
            ) from None

    def __call__(self, response: str, problem: Problem, thinking: bool) -> Grade | None:
        """None leaves the row to the built-in rules."""
        where = f"the score function {self.name}, given {problem.origin or 'a row'},"
        completion = f"<think>\n{response}" if thinking and not opens_thought(response[:20]) else response
        answer = final_answer(finished_reply(response, thinking))
        known = {"final_answer": answer, "reference": problem.answer}
        try:
            returned = self.function(
                completion, copy.deepcopy(dict(problem.row)), **{name: known[name] for name in self.keywords}
            )
        except Exception as error:
            raise UserError(f"{where} raised {type(error).__name__}: {one_line(error)}") from error
        if returned is None:
            return None
        values = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
        prediction = values.pop("prediction", answer or None)
        metrics = {str(name): _finite(value, f"{where} returned a `{name}`") for name, value in values.items()}
        if not 0 <= (score := metrics.pop("score", -1)) <= 1:
            raise UserError(f"{where} returned {returned!r:.80}; it must give a `score` from 0 to 1")
        if taken := sorted(_TAKEN & metrics.keys()):
            raise UserError(f"{where} returned a metric called `{taken[0]}`, and a summary has its own; rename it")
        return Grade(None if prediction is None else str(prediction), score, metrics, CUSTOM, score == 1)


def _finite(value: object, blame: str) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise UserError(f"{blame} of {value!r:.60}, which is not a finite number")
    return float(value)
