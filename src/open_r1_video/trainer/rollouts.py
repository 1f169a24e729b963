"""A sampled reply, and what can be read from its text."""

import bisect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from open_r1_video.data import text
from open_r1_video.data.samples import Sample
from open_r1_video.generation.answering import Graded
from open_r1_video.models.examples import Example
from open_r1_video.models.hidden import Tokens


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    example: Example
    generation: int
    prompt: Tokens
    completion: list[int]
    reply: Graded

    @property
    def key(self) -> tuple[int, int]:
        return self.sample.origin.number, self.generation

    def leaks(self, phrases: Sequence[str]) -> bool:
        """Whether it speaks of context that only the teacher had. A phrase from its own prompt is no leak."""
        asked = _plain(" ".join(part for turn in self.sample.turns for part in turn.parts if isinstance(part, str)))
        said = _plain(self.reply.response)
        return any(phrase in said and phrase not in asked for phrase in map(_plain, phrases))

    def thinking_tokens(self, tokenizer: Any, opened: bool) -> int:
        """How many of its first tokens are thought, the closing tag included. `opened` is the prompt's `<think>`."""
        if not opened and not text.opens_thought(self.reply.response):
            return 0

        def ended(count: int) -> bool:
            # The dot keeps a tag that is still being spelt from passing for an untidy one.
            return text.leaves_thought(tokenizer.decode(self.completion[:count]) + ".")

        return bisect.bisect_left(range(len(self.completion)), True, key=ended)


def sampled_ids(rollouts: Sequence[Rollout], device: torch.device) -> torch.Tensor:
    return torch.tensor([token for each in rollouts for token in each.completion], dtype=torch.long, device=device)


def save_by_row(folder: Path, rank: int, rows: Mapping[int, Any]) -> None:
    """Rollouts that steps after a checkpoint will use."""
    (folder / f"rollouts-{rank}.json").write_text(json.dumps(rows), encoding="utf-8")


def load_by_row(folder: Path) -> dict[int, Any]:
    """Every rank's, so that the rows may be dealt otherwise."""
    files = (json.loads(file.read_bytes()) for file in folder.glob("rollouts-*.json"))
    return {int(number): kept for rows in files for number, kept in rows.items()}


def _plain(words: str) -> str:
    return " ".join(words.casefold().split())
