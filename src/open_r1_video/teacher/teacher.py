"""The teacher of a run: its weights, its hindsight, and its pass over the student's replies."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from open_r1_video.engine.periodic_copy import PeriodicCopy
from open_r1_video.engine.step import KeyValueCache, Step
from open_r1_video.generation.rollout import Rollout, by_row, for_each_token
from open_r1_video.losses.terms import DivergenceTerm, Scores
from open_r1_video.runs.rollout_results import TOP_TOKENS
from open_r1_video.settings.distillation import DistillationSettings, Objective
from open_r1_video.teacher.external import external_family
from open_r1_video.teacher.prompts import TeacherExampleBuilder
from open_r1_video.teacher.view_checks import ViewWarnings

TEACHER = "teacher"  # the name of its set of weights


class Teacher:
    def __init__(self, step: Step, builder: TeacherExampleBuilder, settings: DistillationSettings) -> None:
        self.step, self.builder, self.objective = step, builder, settings.group(Objective)
        self.is_live = settings.teacher == "live"
        self.skip_tokens, self.renewal_steps = settings.distillation_skip_tokens, settings.teacher_renewal_steps
        self.temperature = step.args.loss_temperature * settings.teacher_temperature
        self._view_warnings = ViewWarnings()
        if family := external_family(builder.family, settings.teacher_model_path):
            step.weights.add_model(TEACHER, str(settings.teacher_model_path), family)
        elif self.is_live:
            step.weights.add_alias(TEACHER)
        elif settings.teacher == "periodic":
            step.weights.copies[TEACHER] = PeriodicCopy(step.weights.model, TEACHER, step.args)
        else:
            step.weights.add_copy(TEACHER, settings.teacher_ema_rate if settings.teacher == "ema" else None)

    def renew_if_due(self, step_number: int) -> None:
        """Before its pass in a step. The schedule goes by the step's number alone, so a resumed run keeps it."""
        weights = self.step.weights.copies.get(TEACHER)
        if isinstance(weights, PeriodicCopy) and step_number % self.renewal_steps == 0:
            with self.step.timed(TEACHER):
                weights.renew()
            self.step.weights.invalidate()

    def add_hindsight(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Give each rollout the context that exists only now, such as a sibling's right reply or feedback."""
        self._view_warnings.add(rollout.example for rollout in rollouts)
        with self.step.timed(TEACHER):
            return [
                replace(rollout, example=self.builder.add_hindsight(rollout, group))
                if rollout.teacher_states is None
                else rollout
                for group in by_row(rollouts)
                for rollout in group
            ]

    def score(self, rollouts: Sequence[Rollout], cache: KeyValueCache) -> Scores:
        """Its distribution at each of the student's tokens, after its own prompt."""
        unscored = [rollout for rollout in rollouts if rollout.teacher_states is None]
        if len(unscored) == len(rollouts):
            return self.step.score(rollouts, TEACHER, with_context=True, cache=cache)
        lengths, device = [len(rollout.completion) for rollout in unscored], self.step.args.device
        new = iter(self.step.score(unscored, TEACHER, True, cache).hidden.split(lengths) if unscored else ())
        states = [next(new) if each.teacher_states is None else each.teacher_states.to(device) for each in rollouts]
        return Scores(torch.cat(states), self.step.weights.output_layer(TEACHER))

    def divergence(self, rollouts: Sequence[Rollout], scores: Scores, weight: Tensor | float = 1.0) -> DivergenceTerm:
        top_tokens = TOP_TOKENS if any(rollout.logged for rollout in rollouts) else 0
        return DivergenceTerm(scores, self.objective, weight, top_tokens)

    def knows_more(self, rollout: Rollout) -> bool:
        """Whether it has context for this rollout, or is another model."""
        return rollout.example.teacher.turns != rollout.example.student.turns or self.builder.context.other_model

    def loss_weights(self, rollouts: Sequence[Rollout], reduction: str) -> Tensor:
        """`[tokens]`, for a mean over the tokens that are not skipped. Divide by `loss_count`."""
        weights: list[float | list[float]] = []
        for rollout, kept in zip(rollouts, self._kept(rollouts), strict=True):
            each = 1.0 if reduction == "token" else 1 / max(kept, 1)
            weights.append([0.0] * (len(rollout.completion) - kept) + [each] * kept)
        return for_each_token(rollouts, weights, self.step.args.device)

    def loss_count(self, rollouts: Sequence[Rollout], reduction: str) -> int:
        """The tokens that are not skipped, or with `sequence` the replies that have any."""
        return sum(kept if reduction == "token" else kept > 0 for kept in self._kept(rollouts))

    def skip_metrics(self, rollouts: Sequence[Rollout]) -> dict[str, list[float]]:
        wholly_skipped = [float(not kept) for kept in self._kept(rollouts)]
        return {"wholly_skipped_rate": wholly_skipped} if self.skip_tokens and rollouts else {}

    def _kept(self, rollouts: Sequence[Rollout]) -> list[int]:
        return [max(len(rollout.completion) - self.skip_tokens, 0) for rollout in rollouts]
