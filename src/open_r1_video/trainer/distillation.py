"""The teacher's side of self-distillation: its weights, its prompts, and its reading of the student's tokens."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from open_r1_video.data.dataset import SampleSet
from open_r1_video.generation.prefix import Prefix, completion_states_after
from open_r1_video.models.examples import ExampleBuilder
from open_r1_video.models.family import Family
from open_r1_video.models.hidden import Features, Tokens, completion_states, encode_frozen
from open_r1_video.trainer.chunked_loss import DivergenceTerm
from open_r1_video.trainer.evaluation import measure_accuracy
from open_r1_video.trainer.external_teacher import check_teacher, load_teacher
from open_r1_video.trainer.hindsight import Hindsight, load_feedback
from open_r1_video.trainer.method_configs import SDPOConfig
from open_r1_video.trainer.replica import Replica
from open_r1_video.trainer.rollouts import Rollout, sampled_ids
from open_r1_video.trainer.teachers import TeacherWeights


class Teacher:
    def __init__(
        self, model: Any, replica: Replica, builder: ExampleBuilder, args: SDPOConfig, tower_trains: bool
    ) -> None:
        self.replica, self.args = replica, args
        self.hindsight = Hindsight(builder, args.sibling_context, load_feedback(args.feedback_func))
        self.weights: TeacherWeights | None = None
        self.model, self.builder = replica.model, builder
        if family := check_teacher(builder.family, args):
            self.model = load_teacher(args, replica.model.config._attn_implementation)
            self.builder = copy.copy(builder)
            self.builder.family = family
        elif args.teacher != "live":
            rate = args.teacher_ema_rate if args.teacher == "ema" else None
            self.weights = TeacherWeights(model, args, rate, args.compute_dtype)
        self._has_own_tower = bool(family or (self.weights and tower_trains))

    @property
    def family(self) -> Family:
        return self.builder.family

    def load(self, replica_is_student: bool = True) -> None:
        """Until the next step, `self.model` is the teacher. All ranks must call this."""
        if self.weights:
            self.replica.load(self.weights)
        elif self.model is self.replica.model and not replica_is_student:
            self.replica.load()

    def read(
        self,
        rollouts: Sequence[Rollout],
        features: Features,
        alternatives: int,
        prefixes: Mapping[tuple[int, int], Prefix],
    ) -> DivergenceTerm:
        """The divergence from the teacher on these rollouts. `features` and `prefixes` are the student's."""
        seen = {} if self._has_own_tower else dict(features)  # key frames' features are dropped with this copy
        for example in (rollout.example for rollout in rollouts):
            missing = [visual for visual in example.teacher.visuals if visual not in seen]
            seen.update(encode_frozen(self.model, self.family, missing, example.pixels))
        prompts = [Tokens.of(rollout.example.teacher, self.model, self.family) for rollout in rollouts]
        # A teacher with nothing more to see takes the student's very path, so that their divergence is exactly 0.
        if rollouts and all(each.key in prefixes and each.example.teacher != each.example.student for each in rollouts):
            states = torch.cat(
                [
                    completion_states_after(self.model, self.family, prefixes[each.key], prompt, each.completion, seen)
                    for each, prompt in zip(rollouts, prompts, strict=True)
                ]
            )
        else:
            states = completion_states(self.model, self.family, prompts, [each.completion for each in rollouts], seen)
        head = self.model.get_output_embeddings().weight
        return DivergenceTerm(states, head, sampled_ids(rollouts, states.device), self.args, alternatives)

    @torch.no_grad()
    def evaluate(self, data: SampleSet) -> dict[str, float]:
        """Call it while the replica holds the student."""
        if self.model is self.replica.model and not any(sample.has_context for sample in data.samples):
            return {}
        self.load()
        found = measure_accuracy(self.model, self.builder, data, self.args, with_context=True)
        return {f"teacher_{name}": found[name] for name in ("accuracy", "truncated_rate")}

    def update(self) -> None:
        if self.weights:
            self.weights.update()

    def save(self, folder: Path) -> None:
        if self.weights and not self.args.save_only_model:
            self.weights.save(folder)

    def restore(self, folder: Path) -> None:
        if self.weights:
            self.weights.load(folder)
