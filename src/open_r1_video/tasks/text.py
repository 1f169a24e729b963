"""Any other text: a short answer must match, and a longer one is scored by ROUGE-L."""

import re

from open_r1_video.tasks.replies import LEAD_IN, final_answer, normalize, stated_answer
from open_r1_video.tasks.task import Grade, Problem, Task
from open_r1_video.tasks.words import essential_tokens, is_word, tokens

ROUGE_L = "rouge_l"  # stands for the task's name in a grade that rests on it
_SHORT_ANSWER = 3  # words
_FIRST_STATEMENT = re.compile(r"\n|(?<=[.!])\s|。")


class Text(Task):
    name = "text"

    def applies(self, problem: Problem) -> bool:
        return True

    def grade(self, reply: str, problem: Problem) -> Grade:
        grade = self._grade(reply, problem)
        # Whatever the reply, or an accuracy would be left with this row's perfect replies alone.
        return grade._replace(task=ROUGE_L) if self.gives_partial_scores(problem) else grade

    def _grade(self, reply: str, problem: Problem) -> Grade:
        answer, is_free_form = final_answer(reply), problem.problem_type == "free-form"
        announced = LEAD_IN.split(stated_answer(reply))[-1]
        if not (prediction := normalize(answer if is_free_form else announced)):
            return Grade(None, 0)
        truth = essential_tokens(problem.answer)
        is_same = truth and truth in (essential_tokens(announced), essential_tokens(answer))
        if is_same or prediction == normalize(problem.answer):
            return Grade(prediction, 1)
        if not self.gives_partial_scores(problem):  # a short answer, after which a model may ramble on
            first = _FIRST_STATEMENT.split(announced.strip(), maxsplit=1)[0]
            return Grade(normalize(first), 1) if truth and essential_tokens(first) == truth else Grade(prediction, 0)
        return Grade(prediction, rouge_l(tokens(prediction), tokens(problem.answer)))

    def gives_partial_scores(self, problem: Problem) -> bool:
        """A short answer or a formula with one word or sign wrong is wrong, however much of it is right."""
        truth = essential_tokens(problem.answer)
        is_sentence = sum(map(is_word, truth)) > _SHORT_ANSWER and set(truth).isdisjoint("=<>≤≥≠")
        return is_sentence or problem.problem_type == "free-form"


def rouge_l(found: list[str], wanted: list[str]) -> float:
    """The F1 of the longest common subsequence."""
    from rapidfuzz.distance import LCSseq

    return 2 * LCSseq.similarity(found, wanted) / (len(found) + len(wanted)) if found and wanted else 0
