"""What SDPO and GRPO share: sampling a step's rollouts, and the student's pass over them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.media.visuals import Visual
from open_r1_video.generation.answering import read_reply
from open_r1_video.generation.cache import values_per_token
from open_r1_video.generation.prefix import Prefix
from open_r1_video.generation.sampler import roll_out
from open_r1_video.generation.sampling import rollout_draws
from open_r1_video.models.devices import free_bytes
from open_r1_video.models.examples import Example
from open_r1_video.models.family import Family
from open_r1_video.models.hidden import Features, Tokens, completion_states, encode_frozen, encode_with_gradient
from open_r1_video.trainer import rollout_log
from open_r1_video.trainer.base import VideoTrainer
from open_r1_video.trainer.chunked_loss import DivergenceTerm, Positions, Term
from open_r1_video.trainer.distillation import Teacher
from open_r1_video.trainer.external_teacher import check_teacher
from open_r1_video.trainer.hindsight import load_feedback
from open_r1_video.trainer.method_configs import SDPOConfig
from open_r1_video.trainer.rollouts import Rollout
from open_r1_video.trainer.step_log import RowResult

_CACHE_SHARE = 0.7  # of free memory; the rest is for the prefill and the teacher


class OnPolicyTrainer(VideoTrainer):
    args: SDPOConfig

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.teacher: Teacher | None = None
        if self.args.distills:
            self.teacher = Teacher(self.model, self.replica, self.builder, self.args, self.tower_trains)
        self._logged: list[tuple[int, int]] = []
        self._prefixes: dict[tuple[int, int], Prefix] = {}

    @classmethod
    def check(cls, args: Any, family: Family) -> None:
        super().check(args, family)
        check_teacher(family, args)
        load_feedback(args.feedback_func)

    def encode(self, examples: Sequence[Example], known: Features | None = None) -> dict[Visual, torch.Tensor]:
        """The features of each row's media, computed once. The replica must hold the student."""
        features = dict(known or {})
        with self.step_log.timing("encode"):
            for example in examples:
                missing = [visual for visual in example.student.visuals if visual not in features]
                features.update(encode_frozen(self.replica.model, self.family, missing, example.pixels))
        return features

    def load_student(self) -> None:
        with self.step_log.timing("encode"):
            self.replica.load()

    def sample(self, steps: Sequence[Sequence[Example]], features: Features) -> dict[int, list[list[int]]]:
        """The completions of each row, by its number, for this step and any after it."""
        args, limit, now = self.args, self.args.max_completion_length, self.state.global_step
        keys, prompts, draws = [], [], []
        for step, examples in enumerate(steps, now):
            for example in examples:
                prompt = Tokens.of(example.student, self.replica.model, self.family)
                for generation in range(args.num_generations):
                    keys.append((example.origin.number, generation))
                    prompts.append(prompt)
                    draws.append(rollout_draws(args.seed, step, *keys[-1], limit))
        size, completions = args.rollout_batch_size or self._rollouts_that_fit(prompts), []
        # Several batches mean that memory is short, so their caches are not kept.
        kept: list[Prefix] | None = [] if args.distills and args.teacher == "live" and size >= len(keys) else None
        with self.step_log.timing("rollout"):
            for start in range(0, len(keys), size):
                completions += roll_out(
                    self.replica.model,
                    self.family,
                    prompts[start : start + size],
                    features,
                    max_new_tokens=limit,
                    stop_ids=self.stop_ids,
                    draws=draws[start : start + size],
                    temperature=args.temperature,
                    prefixes=kept,
                )
        self._prefixes = dict(zip(keys, kept or (), strict=False))
        found: dict[int, list[list[int]]] = {}
        for (number, _), completion in zip(keys, completions, strict=True):
            found.setdefault(number, []).append(completion)
        return found

    def _rollouts_that_fit(self, prompts: Sequence[Tokens]) -> int:
        """As few batches as free memory allows, and of like sizes."""
        tokens = max(map(len, prompts), default=0) + self.args.max_completion_length
        each = tokens * values_per_token(self.family.config.get_text_config()) * self.replica.dtype.itemsize
        most = max(int(_CACHE_SHARE * free_bytes(self.args.device) // each), 1)
        return math.ceil(len(prompts) / math.ceil(len(prompts) / most)) if prompts else 1

    def group(self, example: Example, completions: Sequence[list[int]]) -> list[Rollout]:
        sample, prompt = (
            self.samples[example.origin.number],
            Tokens.of(example.student, self.replica.model, self.family),
        )
        replies = (read_reply(ids, sample, self.builder.encode, self.stop_ids) for ids in completions)
        group = [Rollout(sample, example, at, prompt, completions[at], reply) for at, reply in enumerate(replies)]
        return self.teacher.hindsight(group) if self.teacher else group

    def split(self, groups: Sequence[Sequence[Rollout]], count: int) -> list[list[Rollout]]:
        """Into micro-batches of like lengths, to save padding. The step's gradient is a sum, so it is unchanged."""
        rollouts = [rollout for group in groups for rollout in group]
        self._logged = sorted(rollout.key for rollout in rollouts)[: self.args.log_rollouts]
        rollouts.sort(key=lambda rollout: -len(rollout.prompt) - len(rollout.completion))
        size = self.args.per_device_train_batch_size * self.args.num_generations
        return [rollouts[at * size : (at + 1) * size] for at in range(count)]

    def ask_teacher(self, parts: Sequence[Sequence[Rollout]], features: Features) -> list[DivergenceTerm]:
        """For each micro-batch. After it the rollouts' cache is free."""
        assert self.teacher
        prefixes, self._prefixes = self._prefixes, {}
        logged = [any(rollout.key in self._logged for rollout in part) for part in parts]
        return [
            self.teacher.read(part, features, rollout_log.ALTERNATIVES * is_logged, prefixes)
            for part, is_logged in zip(parts, logged, strict=True)
        ]

    def student_loss(
        self, rollouts: Sequence[Rollout], features: Features, terms: Sequence[tuple[Term, Any]]
    ) -> torch.Tensor:
        """The weighted sum of `terms` over the rollouts' tokens."""
        prompts = [rollout.prompt for rollout in rollouts]
        with self.autocast():
            if self.tower_trains:
                pixels = {v: p for rollout in rollouts for v, p in rollout.example.pixels.items()}
                features = encode_with_gradient(
                    self.student, self.family, (v for p in prompts for v in p.visuals), pixels
                )
            hidden = completion_states(
                self.student, self.family, prompts, [each.completion for each in rollouts], features
            )
        return self.output_loss(hidden, terms, self.args.temperature, self.family.placeholder_ids)

    def record(
        self,
        rollouts: Sequence[Rollout],
        divergence: DivergenceTerm | None,
        add: Callable[[int, RowResult], None] | None = None,
    ) -> None:
        """Report scored rollouts to the step's log. `add` may put more into the result at each index."""
        found: Sequence[Positions | None] = [None] * len(rollouts)
        if divergence:
            found = divergence.positions().split([len(rollout.completion) for rollout in rollouts])
        for at, (rollout, own) in enumerate(zip(rollouts, found, strict=True)):
            result = rollout_log.measure(rollout, own, self.builder.encode, self.args.leak_phrases)
            if rollout.key in self._logged:
                result.sample = rollout_log.describe(rollout, own, self.builder.encode)
            if add:
                add(at, result)
            self.step_log.rows.append(result)

    def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
        return {**super().evaluation_metrics(data), **(self.teacher.evaluate(data) if self.teacher else {})}

    def after_update(self) -> None:
        if self.teacher:
            self.teacher.update()

    def save_state(self, folder: Path) -> None:
        if self.teacher:
            self.teacher.save(folder)

    def load_state(self, folder: Path) -> None:
        if self.teacher:
            self.teacher.restore(folder)
