"""A sequence classifier as a reward."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError, one_line
from open_r1_video.rewards.multi_tag_format import Conversation, completion_text


class RewardModel:
    """A sequence-classification model with one output. It reads the text alone, and loads at its first call."""

    def __init__(
        self, model: str | PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, args: RunConfig
    ) -> None:
        self.model: Any = model
        self.args = args
        name = model if isinstance(model, str) else str(model.config.name_or_path)
        self.__name__ = os.path.basename(name.rstrip("/")) or "reward_model"
        try:
            config = AutoConfig.from_pretrained(name) if isinstance(model, str) else model.config
            self.tokenizer: Any = tokenizer or AutoTokenizer.from_pretrained(name)
        except Exception as error:
            raise UserError(f"cannot load the reward model {name!r}: {one_line(error)}") from error
        if config.num_labels != 1:
            raise UserError(
                f"the reward model {name} must be a sequence classifier with one output, not {config.num_labels}"
            )

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Conversation], completions: Sequence[Conversation], **row_fields: object
    ) -> list[float]:
        if isinstance(self.model, str):
            with zero.unsharded(self.args):
                self.model = AutoModelForSequenceClassification.from_pretrained(
                    self.model, dtype=self.args.compute_dtype
                )
        self.model.to(self.args.device).eval()
        # One at a time, as such models differ in how they want to be padded.
        return [self.model(**self._inputs(*pair)).logits.item() for pair in zip(prompts, completions, strict=True)]

    def _inputs(self, prompt: Conversation, completion: Conversation) -> BatchEncoding:
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = [{"role": turn["role"], "content": completion_text([turn])} for turn in given]
        turns.append({"role": "assistant", "content": completion_text(completion)})
        if self.tokenizer.chat_template:
            inputs = self.tokenizer.apply_chat_template(turns, return_dict=True, return_tensors="pt")
        else:
            inputs = self.tokenizer("\n".join(turn["content"] for turn in turns), return_tensors="pt")
        return inputs.to(self.args.device)
