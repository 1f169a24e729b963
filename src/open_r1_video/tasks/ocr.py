"""Text that is read from the picture, scored as 1 less the word error rate."""

from open_r1_video.tasks.replies import final_answer, normalize
from open_r1_video.tasks.task import Grade, Problem, Task
from open_r1_video.tasks.words import tokens


class Ocr(Task):
    name = "ocr"

    def applies(self, problem: Problem) -> bool:
        return problem.problem_type == "ocr"

    def grade(self, reply: str, problem: Problem) -> Grade:
        from rapidfuzz.distance import Levenshtein

        said, wanted = normalize(final_answer(reply)), tokens(problem.answer)
        if not said or not wanted:
            return Grade(said or None, int(bool(said) and said == normalize(problem.answer)))
        return Grade(said, max(0, 1 - Levenshtein.distance(tokens(said), wanted) / len(wanted)))
