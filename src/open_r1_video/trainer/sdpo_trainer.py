"""On-policy self-distillation: the student samples, and learns from a copy of itself that was shown more.

The loss is the mean, over the sampled tokens, of the divergence between the two next-token distributions. No gradient
flows through the teacher or the sampling. It departs from Hübotter et al. (2026) in where the teacher's context comes
from: the row's annotations first, and only then feedback or a sibling's right reply.
"""

from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple

from open_r1_video.data.dataset import SampleSet
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.plan import Workload
from open_r1_video.engine.reuse import SampleAhead
from open_r1_video.engine.run_data import GivenRows, eval_data, run_data
from open_r1_video.engine.step import Step
from open_r1_video.engine.trainer import Prepared, VideoTrainer
from open_r1_video.errors import UserError, require_one_of
from open_r1_video.generation.rollout import Rollout
from open_r1_video.losses.chunked import Loss
from open_r1_video.losses.terms import Scores
from open_r1_video.models.example_builder import Example, ExampleBuilder
from open_r1_video.models.family import Family
from open_r1_video.runs.rollout_results import rollout_results
from open_r1_video.runs.step_log import RowResult
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.distillation import WITH_A_VIEW, DistillationSettings, Objective
from open_r1_video.settings.fields import setting
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.settings.self_eval import SelfEvalFlags
from open_r1_video.teacher.advantage import require_advantage
from open_r1_video.teacher.context import TeacherContext
from open_r1_video.teacher.evaluation import TeacherEvaluation
from open_r1_video.teacher.external import external_family
from open_r1_video.teacher.prompts import TeacherExampleBuilder
from open_r1_video.teacher.replies import TeacherReplies
from open_r1_video.teacher.teacher import Teacher


@dataclass(repr=False)
class SDPOConfig(DistillationSettings, RunConfig):
    """A run's settings, with the teacher's, its context's and the divergence's."""

    method: ClassVar[str] = "SDPO"
    other_flags: ClassVar[type] = SelfEvalFlags

    loss_reduction: str = setting("token", "The loss is a mean over a step's tokens, or with sequence its completions.")
    lmbda: float = setting(1.0, "The share of rows that the student answers. The rest get the teacher's greedy reply.")

    def check(self) -> None:
        if not 0 <= self.lmbda <= 1:
            raise UserError(f"--lmbda must be between 0 and 1, not {self.lmbda}")
        if self.lmbda < 1 and self.steps_per_generation > 1:
            raise UserError("--steps_per_generation needs --lmbda 1")
        if (self.lmbda < 1 or not self.temperature) and (flag := self.needs_sampled_tokens):
            raise UserError(f"{flag} needs tokens that the student sampled: --lmbda 1, and a --temperature above 0")
        require_one_of(self, "loss_reduction", ("token", "sequence"))
        self.require_tokens_to_distill(self.max_completion_length)

    def derived_defaults(self) -> dict[str, object]:
        """A frozen teacher with a better view is sharpened, unless the user has chosen a loss.

        One that follows the student would be sharpened again at every step.
        """
        loss = (each.name for each in fields(Objective) if each.name != "teacher_temperature")
        is_sharp = self.view_flags() and self.teacher == "frozen" and all(map(self.is_default, loss))
        plain = {name: getattr(Objective, name) for name in WITH_A_VIEW}
        return super().derived_defaults() | (WITH_A_VIEW if is_sharp else plain)

    @property
    def needs_sampled_tokens(self) -> str:
        """The setting, if any, that is unbiased only for tokens drawn from the student's distribution."""
        if self.divergence_method not in ("full", "top_k"):
            return f"--divergence_method {self.divergence_method}"
        return "--vllm_importance_sampling_correction" if self.vllm_importance_sampling_correction else ""

    @property
    def workload(self) -> Workload:
        context = self.group(TeacherContextConfig)
        return Workload(context, self.teacher, self.teacher_model_path, rollout_steps=self.steps_per_generation)

    def headlines(self) -> dict[str, object]:
        return self.teacher_headlines()

    def teacher_context(self) -> TeacherContext:
        return TeacherContext.of(self.group(DistillationSettings), self.num_generations, bool(self.score_func))


class MicroBatch(NamedTuple):
    rollouts: list[Rollout]
    teacher_scores: Scores


class SDPOTrainer(VideoTrainer[SDPOConfig, MicroBatch]):
    config_class = SDPOConfig
    builder: TeacherExampleBuilder

    def prepare_step(self, examples: list[Example], micro_batches: int) -> Prepared[MicroBatch]:
        self.teacher.renew_if_due(self.state.global_step)
        students, teachers = self.teacher_replies.divide(examples, self.state.global_step)
        # The student answers from its own prompt. A live teacher shares its weights, and so can reuse its cache.
        rollouts, cache = self.sampler.sample(students, self.state.global_step, keep_cache=self.teacher.is_live)
        # With --lmbda below 1, the teacher answers the other rows. A frozen one does so once for all epochs.
        keep = self.args.teacher == "frozen" and self.state.num_train_epochs > 1
        written = self.teacher_replies.rollouts(teachers, keep)
        # The teacher reads the student's tokens, after a prompt that shows it more.
        rollouts = self.teacher.add_hindsight(rollouts + written)
        batches = [
            MicroBatch(part, self.teacher.score(part, cache)) for part in self.step.split(rollouts, micro_batches)
        ]
        count = self.teacher.loss_count(rollouts, self.args.loss_reduction)
        return Prepared(batches, count, self.teacher.skip_metrics(rollouts))

    def micro_batch_loss(self, batch: MicroBatch) -> Loss:
        # The student reads them again, with gradient, and moves towards the teacher at every token.
        weight = self.teacher.loss_weights(batch.rollouts, self.args.loss_reduction)
        divergence = self.teacher.divergence(batch.rollouts, batch.teacher_scores, weight)
        return self.step.student_loss(batch.rollouts, [divergence])

    def report(self, batch: MicroBatch, loss: Loss) -> list[RowResult]:
        return rollout_results(batch.rollouts, loss.metrics, self.builder.encode, self.args.leak_phrases)

    def evaluation_metrics(self, data: SampleSet) -> dict[str, float]:
        return self.teacher_evaluation.metrics(data)

    def setup(self) -> None:
        self.teacher = Teacher(self.step, self.builder, self.args.group(DistillationSettings))
        self.teacher_replies = TeacherReplies(self.step, self.args.lmbda)
        self.teacher_evaluation = TeacherEvaluation(self, self.teacher)
        self.sampler: Step | SampleAhead = self.step
        if self.args.steps_per_generation > 1:
            self.sampler = SampleAhead(self.step, self.args.steps_per_generation, self.upcoming_examples)
            self.checkpointer.include(self.sampler)

    @classmethod
    def load_data(
        cls, args: SDPOConfig, train: GivenRows | None = None, held_out: GivenRows | None = None
    ) -> tuple[SampleSet, SampleSet | None]:
        return run_data(args, train, held_out, teacher=args.teacher_context())

    def held_out_data(self, dataset: GivenRows) -> SampleSet:
        return eval_data(self.args, dataset, self.args.teacher_context())

    @classmethod
    def make_builder(cls, args: SDPOConfig, family: Family) -> TeacherExampleBuilder:
        return TeacherExampleBuilder(family, args.group(PromptConfig), args.teacher_context())

    @classmethod
    def check_rows(cls, args: SDPOConfig, builder: ExampleBuilder, rows: SampleSet) -> None:
        assert isinstance(builder, TeacherExampleBuilder)
        require_advantage(builder, rows.samples, str(args.model_name_or_path), args.teacher_model_path)

    @classmethod
    def check(cls, args: SDPOConfig, family: Family) -> None:
        super().check(args, family)
        external_family(family, args.teacher_model_path, needs_weights=not args.dry_run)


Qwen2VLSDPOTrainer = SDPOTrainer  # Open-R1-Video's name; it trains every supported family
