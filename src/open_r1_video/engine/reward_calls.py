"""Calling reward functions as TRL does, and refusing what they must not return."""

import asyncio
import contextlib
import copy
import functools
import inspect
import json
import math
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from open_r1_video.data.messages import content_items
from open_r1_video.errors import UserError, one_line
from open_r1_video.generation.rollout import Rollout

Values = Sequence[float | None]
RewardFunction = Callable[..., Values | Awaitable[Values]]


class Reward(NamedTuple):
    name: str
    function: RewardFunction
    weight: float


@dataclass
class RewardLog:
    """What the functions log of one batch. The methods are arguments of theirs."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[object]] = field(default_factory=dict)  # a value for each rollout

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        as_json = json.dumps(list(values), default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))
        self.columns.setdefault(str(column), []).extend(json.loads(as_json))


def call_rewards(
    rewards: Sequence[Reward], rollouts: Sequence[Rollout], columns: Collection[str], extras: Mapping[str, object]
) -> tuple[dict[str, list[float | None]], RewardLog]:
    """Each reward's value for each rollout. `async` ones run together, and meanwhile the others run."""
    log, pending, by_name = RewardLog(), dict[str, Values | Future[Values]](), {}
    extras = {**extras, "log_metric": log.log_metric, "log_extra": log.log_extra}
    for reward in sorted(rewards, key=lambda each: not inspect.iscoroutinefunction(each.function)):
        arguments = {**_arguments(rollouts, columns, bool(extras["thought_opened"])), **extras}
        with _blaming(reward, rollouts):
            pending[reward.name] = _start(reward.function, arguments)
    for reward in rewards:
        with _blaming(reward, rollouts):
            returned = pending[reward.name]
            returned = returned.result() if isinstance(returned, Future) else returned
            values = by_name[reward.name] = [None if value is None else float(value) for value in returned]
        if len(values) != len(rollouts):
            raise UserError(f"{_where(reward, rollouts)} returned {len(values)} values for {len(rollouts)} completions")
        if bad := [value for value in values if value is not None and not math.isfinite(value)]:
            raise UserError(f"{_where(reward, rollouts)} returned {bad[0]}; None is how to say that it does not apply")
    for column, logged in log.columns.items():
        if len(logged) != len(rollouts):
            raise UserError(f"log_extra was given {len(logged)} values of {column!r} for {len(rollouts)} completions")
    return by_name, log


def _start(function: RewardFunction, arguments: Mapping[str, object]) -> Values | Future[Values]:
    taken = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        arguments = {name: value for name, value in arguments.items() if name in taken}
    returned = function(**arguments)
    if not isinstance(returned, Awaitable):
        return returned
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(returned, None), _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, as an async client is tied to its first loop. A notebook's own thread has a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


def _arguments(rollouts: Sequence[Rollout], columns: Collection[str], thought_opened: bool) -> dict[str, object]:
    samples = [rollout.sample for rollout in rollouts]
    texts = ["<think>\n" * thought_opened + rollout.reply.response for rollout in rollouts]
    # As in TRL, prompts and completions are strings where the row's prompt is one, and messages otherwise.
    plain = [isinstance(sample.row.get("prompt"), str) for sample in samples]
    return {
        "answer": [sample.answer or None for sample in samples],
        "solution": [f"<answer>{sample.answer}</answer>" if sample.answer else None for sample in samples],
        **{name: [copy.deepcopy(sample.row.get(name)) for sample in samples] for name in columns},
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


@contextlib.contextmanager
def _blaming(reward: Reward, rollouts: Sequence[Rollout]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UserError(f"{_where(reward, rollouts)} raised {type(error).__name__}: {one_line(error)}") from error


def _where(reward: Reward, rollouts: Sequence[Rollout]) -> str:
    first = rollouts[0].sample.origin
    return f"the reward {reward.name}, given {first}{'' if rollouts[-1].sample.origin == first else ' and other rows'},"
