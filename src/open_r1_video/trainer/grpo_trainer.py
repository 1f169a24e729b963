"""Group relative policy optimisation, with or without a teacher on the same rollouts (`teacher/modes.py`).

It departs from the paper as TRL does: the loss is a mean over tokens, and the KL estimate is weighed by the ratio.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from peft import LoraConfig
from transformers import ProcessorMixin, TrainerCallback

from open_r1_video.data.dataset import SampleSet
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.model_setup import ModelSource
from open_r1_video.engine.plan import Workload
from open_r1_video.engine.reuse import Replay
from open_r1_video.engine.rewards import (
    Experience,
    Outcome,
    RewardFunction,
    Scorer,
    Tokenizers,
    check_rewards,
    load_rewards,
)
from open_r1_video.engine.run_data import GivenRows, eval_data, run_data
from open_r1_video.engine.trainer import CheckedModel, Optimizers, Prepared, VideoTrainer
from open_r1_video.errors import UserError, require_at_least
from open_r1_video.generation.rollout import Rollout, for_each_token, loss_count, loss_weights
from open_r1_video.losses.chunked import Loss
from open_r1_video.losses.policy import PolicyInputs, policy_term
from open_r1_video.models.example_builder import Example, ExampleBuilder
from open_r1_video.models.family import Family
from open_r1_video.rewards import judge_reward
from open_r1_video.runs.rollout_results import rollout_results
from open_r1_video.runs.step_log import RowResult
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.distillation import DistillationSettings, Objective
from open_r1_video.settings.fields import setting
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.settings.rewards import PolicySettings, RewardSettings
from open_r1_video.teacher.context import TeacherContext
from open_r1_video.teacher.evaluation import TeacherEvaluation
from open_r1_video.teacher.external import external_family
from open_r1_video.teacher.modes import Guidance, check_routable, guide
from open_r1_video.teacher.prompts import TeacherExampleBuilder
from open_r1_video.teacher.teacher import Teacher

REFERENCE = "reference"  # the weights that the run began with


@dataclass(repr=False)
class GRPOConfig(PolicySettings, RewardSettings, DistillationSettings, RunConfig):
    """The teacher's settings apply with a `distillation_weight` above 0, or another `distillation_mode`."""

    method: ClassVar[str] = "GRPO"
    lora_learning_rate: ClassVar[float] = 3e-5

    num_generations: int = setting(8, "Rollouts for each row. Batch sizes count rows.")
    per_device_train_batch_size: int = setting(1, "Rows in one micro-batch on one device.")
    learning_rate: float = setting(1e-6, "The peak learning rate. With --use_peft, the default is 3e-5.")

    def check(self) -> None:
        require_at_least(self, 2, "num_generations")
        self.require_tokens_to_distill(self.max_completion_length)
        if self.steps_per_generation > 1:
            raise UserError("--steps_per_generation is for SDPO; with GRPO, raise --rows_per_step")
        has_weights = self.teacher_model_path or not (self.is_default("teacher") or self.teacher == "live")
        has_teacher = has_weights or self.feedback_func or self.context_sections or self.teacher_temperature != 1
        if (has_teacher or self.view_flags() or self.distillation_skip_tokens) and not self.distills:
            raise UserError("a teacher's settings do nothing without --distillation_weight or --distillation_mode")
        if self.distillation_mode == "reweight" and self.group(Objective) != Objective(
            teacher_temperature=self.teacher_temperature
        ):
            raise UserError("--distillation_mode reweight has no divergence in its loss: drop the divergence flags")

    @property
    def workload(self) -> Workload:
        context, teacher = (self.group(TeacherContextConfig), self.teacher) if self.distills else (None, "")
        return Workload(context, teacher, self.teacher_model_path, self.beta > 0, self.num_iterations)

    def headlines(self) -> dict[str, object]:
        mode = "distillation_weight" if self.distillation_mode == "sum" else "distillation_mode"
        own = {name: getattr(self, name) for name in ("num_generations", "beta", mode)}
        teacher = self.teacher_headlines() if self.distills else {}
        return {"Rewards": ", ".join(self.reward_funcs), **own, **teacher}

    def teacher_context(self) -> TeacherContext | None:
        settings = self.group(DistillationSettings)
        return TeacherContext.of(settings, self.num_generations, bool(self.score_func)) if self.distills else None


class MicroBatch(NamedTuple):
    rollouts: list[Rollout]
    outcomes: list[Outcome]
    reference_log_p: torch.Tensor | None  # [tokens]
    guidance: Guidance | None  # the teacher's


class GRPOTrainer(VideoTrainer[GRPOConfig, MicroBatch]):
    config_class = GRPOConfig

    def collect(self, examples: Sequence[Example], step_number: int) -> Experience:
        """Sample a group of rollouts for each row, and compare their rewards within the group."""
        keep_cache = bool(self.teacher and self.teacher.is_live) and self.args.distills_at(step_number)
        rollouts, cache = self.step.sample(examples, step_number, keep_cache)
        with self.step.timed("reward"):
            return Experience(rollouts, cache, *self.scorer.outcomes(rollouts, self.state))

    def prepare_step(self, examples: list[Example], micro_batches: int) -> Prepared[MicroBatch]:
        step_number = self.state.global_step
        rollouts, cache, outcomes, logged = (self.replay or self).collect(examples, step_number)
        if teacher := self.teacher if self.args.distills_at(step_number) else None:
            teacher.renew_if_due(step_number)
            rollouts, logged = teacher.add_hindsight(rollouts), logged | teacher.skip_metrics(rollouts)
        parts = self.step.split(rollouts, micro_batches)
        # One set of weights at a time, so that each is loaded once.
        guidance = guide(teacher, self.args, parts, cache, step_number) if teacher else [None] * len(parts)
        references = [self.step.log_probs(part, REFERENCE) if self.args.beta else None for part in parts]
        batches = [
            MicroBatch(part, [outcomes[rollout.key] for rollout in part], reference, own)
            for part, reference, own in zip(parts, references, guidance, strict=True)
        ]
        return Prepared(batches, loss_count(rollouts, self.args.loss_reduction), logged)

    def micro_batch_loss(self, batch: MicroBatch) -> Loss:
        args, rollouts = self.args, batch.rollouts
        advantage = for_each_token(rollouts, [outcome.advantage for outcome in batch.outcomes], args.device)
        sampled_log_p = for_each_token(rollouts, [each.log_probs or math.nan for each in batch.outcomes], args.device)
        weight = loss_weights(rollouts, args.loss_reduction, args.device)

        inputs = PolicyInputs(advantage, sampled_log_p, batch.reference_log_p)
        if guidance := batch.guidance:
            inputs = inputs._replace(routed=guidance.routed, teacher_log_p=guidance.teacher_log_p, mix=guidance.mix)
        policy = policy_term(inputs, args.group(PolicySettings), weight)
        return self.step.student_loss(rollouts, [policy, guidance.divergence] if guidance else [policy])

    def after_micro_batch(self, batch: MicroBatch, loss: Loss) -> None:
        if self.replay:
            self.replay.remember(batch.rollouts, batch.outcomes, loss.metrics["log_prob"])

    def report(self, batch: MicroBatch, loss: Loss) -> list[RowResult]:
        results = rollout_results(batch.rollouts, loss.metrics, self.builder.encode, self.args.leak_phrases)
        for result, outcome in zip(results, batch.outcomes, strict=True):
            result.row_values.update(outcome.metrics)
            if result.sample:
                result.sample.update(reward=outcome.metrics.get("reward"), advantage=outcome.advantage)
                result.sample.update({"extra": outcome.extra} if outcome.extra else {})
        return results

    def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
        if self.teacher:
            return self.teacher_evaluation.metrics(data, self.args.distills_at(self.state.global_step))
        return super().evaluation_metrics(data)

    def __init__(
        self,
        model: ModelSource,
        reward_funcs: str | RewardFunction | Sequence[str | RewardFunction] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: GivenRows | None = None,
        eval_dataset: GivenRows | None = None,
        processing_class: ProcessorMixin | None = None,
        reward_processing_classes: Tokenizers = None,
        *,
        peft_config: LoraConfig | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        teacher_context_config: TeacherContextConfig | None = None,
        checked: CheckedModel | None = None,
        **settings: object,
    ) -> None:
        """The arguments are in TRL's order."""
        args = self.config_class.with_keywords(args, {**settings, "reward_funcs": reward_funcs})
        rewards = load_rewards(args, args.group(RewardSettings), reward_processing_classes)
        self.judges_rollouts = any(reward.function is judge_reward for reward in rewards)
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            peft_config,
            callbacks,
            optimizers,
            teacher_context_config,
            checked,
        )
        samples, encode = self.train_dataset.samples, self.builder.encode
        self.scorer = Scorer(rewards, samples, encode.opens_thought, self.grader, encode.skips_thought)

    def setup(self) -> None:
        self.teacher: Teacher | None = None
        self.replay: Replay | None = None
        if isinstance(self.builder, TeacherExampleBuilder):
            self.teacher = Teacher(self.step, self.builder, self.args.group(DistillationSettings))
            self.teacher_evaluation = TeacherEvaluation(self, self.teacher)
        if self.args.beta:
            self.weights.add_copy(REFERENCE)
        if self.args.num_iterations > 1:
            self.replay = Replay(self.step, self.args.num_iterations, self.collect)
            self.checkpointer.include(self.replay)

    @classmethod
    def load_data(
        cls, args: GRPOConfig, train: GivenRows | None = None, held_out: GivenRows | None = None
    ) -> tuple[SampleSet, SampleSet | None]:
        rows, held_out = run_data(args, train, held_out, teacher=args.teacher_context())
        has_divergence = args.distills and args.distillation_mode != "reweight"
        warnings = check_rewards(args.reward_funcs, rows.samples, args, has_other_loss=has_divergence)
        if args.distillation_mode == "route" and not args.score_func:
            warnings += check_routable(rows.samples)
        rows.warnings += [warning for warning in warnings if warning not in rows.warnings]
        return rows, held_out

    def held_out_data(self, dataset: GivenRows) -> SampleSet:
        return eval_data(self.args, dataset, self.args.teacher_context())

    @classmethod
    def make_builder(cls, args: GRPOConfig, family: Family) -> ExampleBuilder:
        prompts, context = args.group(PromptConfig), args.teacher_context()
        return TeacherExampleBuilder(family, prompts, context) if context else ExampleBuilder(family, prompts)

    @classmethod
    def check(cls, args: GRPOConfig, family: Family) -> None:
        super().check(args, family)
        external_family(family, args.teacher_model_path, needs_weights=not args.dry_run)
        if all(isinstance(reward, str) for reward in args.reward_funcs):
            load_rewards(args, args.group(RewardSettings))


Qwen2VLGRPOTrainer = GRPOTrainer  # Open-R1-Video's name; it trains every supported family
