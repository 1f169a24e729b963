"""A run's rewards: finding them by name, calling them as TRL does, and refusing what they must not return."""

import copy
import inspect
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerState

from open_r1_video.data.messages import content_items
from open_r1_video.data.samples import Sample
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.reward_model import RewardModel
from open_r1_video.engine.step import KeyValueCache
from open_r1_video.errors import UserError, one_line
from open_r1_video.generation.rollout import Rollout, RolloutKey, by_row
from open_r1_video.losses.policy import advantages
from open_r1_video.rewards import REWARDS
from open_r1_video.settings.rewards import RewardSettings
from open_r1_video.user_code import load_function, name_of

RewardFunction = Callable[..., Sequence[float | None]]
Tokenizers = PreTrainedTokenizerBase | list[PreTrainedTokenizerBase | None] | None


class Reward(NamedTuple):
    name: str
    function: RewardFunction
    weight: float


class RewardValues(NamedTuple):
    total: list[float | None]  # None where no reward applies
    by_name: dict[str, list[float | None]]
    logged: dict[str, list[float]]  # what the functions passed to `log_metric`


@dataclass(frozen=True)
class Outcome:
    """How one rollout did."""

    advantage: float
    metrics: dict[str, float]
    log_probs: list[float] | None = None  # under the weights that sampled it, once those are no longer the student's


class Experience(NamedTuple):
    """A step's rollouts, rewarded."""

    rollouts: list[Rollout]
    cache: KeyValueCache
    outcomes: dict[RolloutKey, Outcome]
    logged: dict[str, list[float]]  # what the reward functions passed to `log_metric`


def load_rewards(args: RunConfig, settings: RewardSettings, tokenizers: Tokenizers = None) -> list[Reward]:
    """No weights are read. Each of `reward_funcs` is a name, a function, or a model."""
    given = settings.reward_funcs
    tokenizers = list(tokenizers) if isinstance(tokenizers, list | tuple) else [tokenizers] * len(given)
    weights = settings.reward_weights or [1.0] * len(given)
    for name, values in (("--reward_weights", weights), ("reward_processing_classes", tokenizers)):
        if len(values) != len(given):
            raise UserError(f"{name} has {len(values)} values for {len(given)} rewards")
    if not given or not all(map(math.isfinite, weights)):
        raise UserError("--reward_funcs must name at least one reward, and --reward_weights must be finite")
    rewards: list[Reward] = []
    for each, tokenizer, weight in zip(given, tokenizers, weights, strict=True):
        function = _resolve(each, tokenizer, args)
        name = next((name for name, known in REWARDS.items() if known is function), name_of(function))
        taken = any(reward.name == name for reward in rewards)
        rewards.append(Reward(f"{name}_{len(rewards) + 1}" if taken else name, function, weight))
    return rewards


class Scorer:
    def __init__(self, rewards: list[Reward], samples: Sequence[Sample], thought_opened: bool) -> None:
        self.rewards, self.thought_opened = rewards, thought_opened
        # Those of the whole data, so that a function's arguments do not depend on the batch.
        self.columns = {str(name) for sample in samples for name in sample.row} - {"prompt"}

    def __call__(self, groups: Sequence[Sequence[Rollout]], state: TrainerState) -> RewardValues:
        rollouts = [rollout for group in groups for rollout in group]
        logged: dict[str, list[float]] = {}
        extras: dict[str, object] = {
            "trainer_state": state,
            "thought_opened": self.thought_opened,
            "log_metric": lambda name, value: logged.setdefault(name, []).append(float(value)),
        }
        by_name = {}
        for reward in self.rewards if rollouts else ():
            try:
                by_name[reward.name] = self._call(reward, rollouts, extras)
            except UserError:
                for group in groups:  # to name the row
                    self._call(reward, group, extras)
                raise
        total = []
        for at in range(len(rollouts)):
            parts = [r.weight * value for r in self.rewards if (value := by_name[r.name][at]) is not None]
            total.append(sum(parts) if parts else None)
        return RewardValues(total, by_name, logged)

    def outcomes(
        self, rollouts: Sequence[Rollout], state: TrainerState
    ) -> tuple[dict[RolloutKey, Outcome], dict[str, list[float]]]:
        """Each rollout's advantage over the others of its row, and what the functions logged."""
        groups = by_row(rollouts)
        values, outcomes = self(groups, state), dict[RolloutKey, Outcome]()
        for group in groups:
            start = len(outcomes)
            own, spread = advantages(values.total[start : start + len(group)])
            for at, (rollout, advantage) in enumerate(zip(group, own, strict=True), start):
                metrics = {
                    **dict.fromkeys(("reward", "reward_mean"), values.total[at]),
                    **{f"rewards/{name}": each[at] for name, each in values.by_name.items()},
                    "reward_std": spread,
                    "frac_reward_zero_std": float(not spread),
                    "advantages": advantage,
                    "advantages_abs": abs(advantage),
                }
                outcomes[rollout.key] = Outcome(advantage, {k: v for k, v in metrics.items() if v is not None})
        return outcomes, values.logged

    def _call(self, reward: Reward, rollouts: Sequence[Rollout], extras: dict[str, object]) -> list[float | None]:
        first = rollouts[0].sample.origin
        others = "" if rollouts[-1].sample.origin == first else " and other rows"
        where = f"the reward {reward.name}, given {first}{others},"
        arguments = {**self._arguments(rollouts), **extras}
        try:
            taken = inspect.signature(reward.function).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
                arguments = {name: value for name, value in arguments.items() if name in taken}
            values = [None if value is None else float(value) for value in reward.function(**arguments)]
        except Exception as error:
            raise UserError(f"{where} raised {type(error).__name__}: {one_line(error)}") from error
        if len(values) != len(rollouts):
            raise UserError(f"{where} returned {len(values)} values for {len(rollouts)} completions")
        if bad := [value for value in values if value is not None and not math.isfinite(value)]:
            raise UserError(f"{where} returned {bad[0]}; None is how to say that it does not apply")
        return values

    def _arguments(self, rollouts: Sequence[Rollout]) -> dict[str, object]:
        samples = [rollout.sample for rollout in rollouts]
        texts = ["<think>\n" * self.thought_opened + rollout.reply.response for rollout in rollouts]
        # As in TRL, they are strings where the row's prompt is one, and messages otherwise.
        plain = [isinstance(sample.row.get("prompt"), str) for sample in samples]
        return {
            "answer": [sample.answer or None for sample in samples],
            "solution": [f"<answer>{sample.answer}</answer>" if sample.answer else None for sample in samples],
            **{name: [copy.deepcopy(sample.row.get(name)) for sample in samples] for name in self.columns},
            "prompts": [
                sample.row["prompt"]
                if is_plain
                else [{"role": t.role, "content": content_items(t.parts)} for t in sample.turns]
                for sample, is_plain in zip(samples, plain, strict=True)
            ],
            "completions": [
                text if is_plain else [{"role": "assistant", "content": text}]
                for text, is_plain in zip(texts, plain, strict=True)
            ],
            "completion_ids": [list(rollout.completion) for rollout in rollouts],
            "samples": samples,
        }


def _resolve(given: str | RewardFunction, tokenizer: PreTrainedTokenizerBase | None, args: RunConfig) -> RewardFunction:
    if isinstance(given, PreTrainedModel):
        return RewardModel(given, tokenizer, args)
    if callable(given):
        return given
    name = os.fspath(given)
    if name in REWARDS:
        return cast(RewardFunction, REWARDS[name])
    if ":" in name:
        return load_function(name, "--reward_funcs")
    if "/" in name or os.path.isdir(name):
        return RewardModel(name, tokenizer, args)
    raise UserError(
        f"--reward_funcs {name} is unknown. The known ones are {', '.join(REWARDS)}; or give module:function, "
        "file.py:function or a reward model"
    )
