"""A reward's arguments as problems to grade.

Our trainer passes `samples`, the rows as it has read them. Other trainers pass the rows' fields, a list for each.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from open_r1_video.data.formats.answers import GROUNDING, reference_texts
from open_r1_video.data.formats.options import read_options, readings
from open_r1_video.data.formats.spans import read_spans, spans_as_answer
from open_r1_video.data.text import extract_question_and_options, first_exchange
from open_r1_video.rewards.multi_tag_format import Conversation, completion_text
from open_r1_video.tasks.grounding import format_spans
from open_r1_video.tasks.replies import is_thinking, split_reply
from open_r1_video.tasks.task import Problem

Prompts = Sequence[Conversation] | None


class Attempt(NamedTuple):
    response: str
    problem: Problem
    thinking: bool  # whether the prompt opened `<think>` and the response does not repeat it


def attempts(prompts: Prompts, completions: Sequence[Conversation], columns: Mapping[str, object]) -> list[Attempt]:
    found = []
    for at, completion in enumerate(completions):
        row = row_at(columns, at)
        asked = completion_text(prompts[at]) if prompts and at < len(prompts) and prompts[at] else ""
        problem = row["samples"].problem if "samples" in row else _problem_of(row, asked)
        found.append(Attempt(completion_text(completion), problem, is_thinking(asked[-20:])))
    return found


def row_at(columns: Mapping[str, object], at: int) -> dict[str, Any]:
    lists = {name: values for name, values in columns.items() if isinstance(values, list | tuple) and at < len(values)}
    return {name: values[at] for name, values in lists.items() if values[at] is not None}


def _problem_of(row: Mapping[str, Any], asked: str) -> Problem:
    exchange = first_exchange(row.get("conversations"))
    question = str(row.get("question") or row.get("problem") or exchange.question or asked)
    options = read_options(row) or extract_question_and_options(question)[1]
    given = next((row[name] for name in ("answer", "solution", "answers") if name in row), exchange.reply)
    kind = str(row.get("problem_type", "")).lower()
    spans = read_spans(row.get("relevant_windows", row.get("timestamp")))
    if not options and not (kind and isinstance(given, str) and given):  # a typed row's text is its task's to read
        plain = split_reply(given).answer if isinstance(given, str) else given
        if truths := (spans if plain == "" else spans_as_answer(plain, question)):
            return Problem(format_spans(truths), {}, GROUNDING, (), truths, question, row=row)
    texts = filter(None, (split_reply(each).answer for each in reference_texts(given)))
    references = tuple(next(iter(readings(text, options).values()), text) if options else text for text in texts)
    return Problem(next(iter(references), ""), options, kind, references, spans, question, row=row)
