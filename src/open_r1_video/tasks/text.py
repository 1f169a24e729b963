"""Text."""

import re
import unicodedata

from open_r1_video.tasks.replies import LEAD_IN, final_answer, normalize
from open_r1_video.tasks.task import Grade, Problem, Task

_WORDS = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_SHORT_ANSWER = 3  # words


class Text(Task):
    name = "text"
    is_open = True

    def applies(self, problem: Problem) -> bool:
        return True

    def grade(self, reply: str, problem: Problem) -> Grade:
        said = final_answer(reply)
        if problem.problem_type not in ("ocr", "free-form"):
            said = LEAD_IN.split(said)[-1]
        if not (said := normalize(said)):
            return Grade(None, 0)
        return Grade(said, _grade_text(said, normalize(problem.answer), problem.problem_type))


def _grade_text(said: str, truth: str, problem_type: str) -> float:
    found, wanted = (_WORDS.findall(unicodedata.normalize("NFKC", text)) for text in (said, truth))
    if said == truth or (found and found == wanted):
        return 1
    if not found or not wanted:
        return 0
    if problem_type not in ("ocr", "free-form") and len(wanted) <= _SHORT_ANSWER:
        return int(truth in ("yes", "no") and bool(re.match(rf"{truth}\b[,.!]", said)))
    from rapidfuzz.distance import LCSseq, Levenshtein

    if problem_type == "ocr":
        return max(0, 1 - Levenshtein.distance(found, wanted) / len(wanted))
    return 2 * LCSseq.similarity(found, wanted) / (len(found) + len(wanted))
