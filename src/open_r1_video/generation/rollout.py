"""A sampled reply, and what can be read from its text."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from open_r1_video.data.clips import grouped
from open_r1_video.data.samples import Sample
from open_r1_video.generation.answering import Graded
from open_r1_video.models.example_builder import Example
from open_r1_video.models.hidden import Features, Tokens
from open_r1_video.tasks.replies import leaves_thought, opens_thought

RolloutKey = tuple[int, int]  # the row's number, and the generation


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    example: Example
    generation: int  # its place among the rollouts of its row
    prompt: Tokens  # the student's
    features: Features  # of the prompt's media, from the student's vision encoder
    completion: list[int]
    reply: Graded
    thought_opened: bool  # whether the prompt ends inside `<think>`
    logged: bool = False  # whether it is written to rollouts.jsonl
    first_log_probs: list[float] | None = None  # the student's, if it has already taken a step on this rollout
    teacher_states: torch.Tensor | None = None  # `[tokens, hidden]`, if the teacher wrote this reply

    @property
    def key(self) -> RolloutKey:
        return self.sample.origin.number, self.generation

    def leaks(self, phrases: Sequence[str]) -> bool:
        """Whether it speaks of context that only the teacher had. A phrase from its own prompt is no leak."""
        asked = _plain(" ".join(part for turn in self.sample.turns for part in turn.parts if isinstance(part, str)))
        said = _plain(self.reply.response)
        return any(phrase in said and phrase not in asked for phrase in map(_plain, phrases))

    def thinking_tokens(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """How many of its first tokens are thought, the closing tag included."""
        if not self.thought_opened and not opens_thought(self.reply.response):
            return 0

        def ended(count: int) -> bool:
            # The dot keeps a tag that is still being spelt from passing for an untidy one.
            return leaves_thought(f"{tokenizer.decode(self.completion[:count])}.")

        return bisect.bisect_left(range(len(self.completion)), True, key=ended)


def by_row(rollouts: Sequence[Rollout]) -> list[list[Rollout]]:
    """The groups of rollouts that answer the same row."""
    return grouped(rollouts, lambda rollout: rollout.key[0])


def count_tokens(rollouts: Sequence[Rollout]) -> int:
    return sum(len(rollout.completion) for rollout in rollouts)


def sampled_ids(rollouts: Sequence[Rollout], device: torch.device) -> torch.Tensor:
    """`[tokens]`: the completions, one after another. Every per-token tensor is in this order."""
    return torch.tensor([token for each in rollouts for token in each.completion], dtype=torch.long, device=device)


def for_each_token(
    rollouts: Sequence[Rollout], values: Sequence[float | list[float]], device: torch.device
) -> torch.Tensor:
    """`[tokens]`, from each rollout's values: a list with one for each token, or one number for all of them."""
    pairs = zip(rollouts, values, strict=True)
    lists = (own if isinstance(own, list) else [own] * len(rollout.completion) for rollout, own in pairs)
    return torch.tensor([value for own in lists for value in own], dtype=torch.float32, device=device)


def loss_weights(rollouts: Sequence[Rollout], reduction: str, device: torch.device) -> torch.Tensor:
    """`[tokens]`, for a mean over tokens, or with `sequence` over each completion first. Divide by `loss_count`."""
    return for_each_token(rollouts, [1.0 if reduction == "token" else 1 / len(r.completion) for r in rollouts], device)


def loss_count(rollouts: Sequence[Rollout], reduction: str) -> int:
    return count_tokens(rollouts) if reduction == "token" else len(rollouts)


def _plain(words: str) -> str:
    return " ".join(words.casefold().split())
