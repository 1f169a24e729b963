"""A format reward for replies that reason in <CoT> blocks and give editing instructions in <Re_edit> blocks.

verl and EasyR1 load this file by its path, so it imports nothing of the package.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

Conversation = str | Sequence[Mapping[str, Any]]  # text or chat messages, as TRL passes them
REWARD_NAME, REWARD_TYPE = "multi_tag_format", "batch"  # EasyR1 reads these
METRICS = ("format_score", "cot_count", "re_edit_count", "re_edit_content_length")
_TAG = re.compile(r"<(/?)(CoT|Re_edit)>")
_TAG_IN_ANY_CASE = re.compile(_TAG.pattern, re.I)
_BEST = 5.0
_PENALTIES = ((50, 0.0), (100, 0.5), (150, 1.5), (float("inf"), 2.5))  # up to this mean length
# Characters that look like nothing, and would pass for the content of an empty block.
_INVISIBLE = re.compile("[\\s\x00-\x1f\x7f\xad\u115f\u1160\u200b-\u200f\u2060-\u2064\u2800\u3164\ufe00-\ufe0f\ufeff]*")


class _Blocks:
    """One pass over the tags: a pattern for whole blocks would take quadratic time on unclosed ones."""

    def __init__(self, text: str, tag: re.Pattern[str] = _TAG) -> None:
        self.thoughts: list[str] = []
        self.edits: list[str] = []
        self.has_outside, self.is_sound = False, True
        opened, position = "", 0
        for match in tag.finditer(text):
            closes, name, between = match[1], match[2].lower(), text[position : match.start()].strip()
            if closes and name == opened:
                (self.thoughts if name == "cot" else self.edits).append(between)
                # The extractor ignores case, so a tag in another case would hide a block inside this one.
                self.is_sound &= not _INVISIBLE.fullmatch(between) and not _TAG_IN_ANY_CASE.search(between)
            elif closes or opened:
                self.is_sound = False
            self.has_outside |= not opened and bool(between or closes)
            opened, position = "" if closes else name, match.end()
        self.has_outside |= bool(opened or text[position:].strip())

    @property
    def passes(self) -> bool:
        return bool(self.thoughts and self.edits and self.is_sound and not self.has_outside)


def score_format(text: str) -> dict[str, float]:
    blocks = _Blocks(text)
    length = fmean(map(len, blocks.edits)) if blocks.edits else 0.0
    score = _BEST - next(penalty for limit, penalty in _PENALTIES if length <= limit) if blocks.passes else 0.0
    return dict(zip(METRICS, (score, len(blocks.thoughts), len(blocks.edits), length), strict=True))


class InstructionExtractorEnhanced:
    def extract(self, text: str) -> str:
        """All editing instructions, joined by "; ", or "" if there is none."""
        return "; ".join(" ".join(edit.split()) for edit in _Blocks(text, _TAG_IN_ANY_CASE).edits if edit)


class RuleBasedFormatRewardManager:
    def __call__(self, texts: Iterable[str]) -> tuple[list[float], dict[str, float]]:
        """Each text's score, and the mean of each metric."""
        found = [score_format(text) for text in texts]
        means = {name: fmean(each[name] for each in found) if found else 0.0 for name in METRICS}
        return [each["format_score"] for each in found], means

    @staticmethod
    def has_required_tags(text: str) -> bool:
        blocks = _Blocks(text)
        return bool(blocks.thoughts and blocks.edits)

    @staticmethod
    def check_no_external_content(text: str) -> bool:
        return not _Blocks(text).has_outside

    @staticmethod
    def check_hard_requirements(text: str) -> bool:
        return _Blocks(text).passes


def completion_text(completion: Conversation) -> str:
    """TRL gives a string, or for a conversation a list with the assistant's message."""
    content = completion if isinstance(completion, str) else completion[-1]["content"]
    return content if isinstance(content, str) else "".join(item.get("text") or "" for item in content)


def multi_tag_format_reward(
    prompts: object = None,
    completions: Sequence[Conversation] = (),
    log_metric: Callable[[str, float], None] | None = None,
    **row_fields: object,
) -> list[float]:
    found = [score_format(completion_text(completion)) for completion in completions]
    if log_metric:
        for name, value in (item for each in found for item in each.items()):
            log_metric(name, value)
    return [each["format_score"] for each in found]


def compute_score(
    data_source: object, solution_str: str, ground_truth: object, extra_info: object = None, **settings: object
) -> dict[str, float]:
    """verl's entry point."""
    found = score_format(solution_str)
    return {"score": found["format_score"], **found}


def compute_score_batch(reward_inputs: Sequence[Mapping[str, Any]], **settings: object) -> list[dict[str, float]]:
    """EasyR1's entry point."""
    return [
        {"overall": found["format_score"], **found}
        for found in (score_format(each["response"]) for each in reward_inputs)
    ]
