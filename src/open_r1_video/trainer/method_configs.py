"""The settings that each method adds to a run's."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_positive
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.fields import setting
from open_r1_video.trainer.config import RunConfig
from open_r1_video.trainer.divergences import Objective

TEACHERS = ("live", "ema", "frozen")
LEAK_PHRASES = (
    "reference answer",
    "reference reasoning",
    "reference solution",
    "provided answer",
    "answer is provided",
    "answer provided",
    "for your reference",
    "key moment",
    "key temporal",
    "key frame",
    "the feedback",
)


@dataclass(repr=False)
class SDPOConfig(Objective, TeacherContextConfig, RunConfig):
    method: ClassVar[str] = "SDPO"

    teacher: str = setting("live", "The teacher's weights: live (those being trained), ema or frozen.")
    teacher_ema_rate: float = setting(0.05, "The student's share in each update of an EMA teacher.")
    teacher_model_path: str | None = setting(None, "Another checkpoint as a frozen teacher.")
    sibling_context: str = setting(
        "missing", "When a right rollout is a wrong sibling's reference reasoning: if that is missing, always or never."
    )
    feedback_func: str | None = setting(None, "file.py:function, from (completion, row) to text for the teacher.")
    steps_per_generation: int = setting(1, "Draw this many steps' rollouts at once. Above 1 it is slightly off-policy.")
    leak_phrases: list[str] = field(
        default_factory=lambda: list(LEAK_PHRASES), metadata={"help": "Words that betray the teacher's context."}
    )

    def __post_init__(self) -> None:
        RunConfig.__post_init__(self)

    def validate(self) -> None:
        super().validate()
        Objective.__post_init__(self)
        require_one_of(self, "teacher", TEACHERS)
        require_at_least(self, 1, "steps_per_generation")
        require_one_of(self, "sibling_context", ("missing", "always", "never"))
        if self.teacher_model_path:
            if self.teacher == "ema":
                raise UserError("--teacher_model_path is a frozen teacher, and cannot be an EMA: add --teacher frozen")
            self.teacher = "frozen"
        phrases = [self.leak_phrases] if isinstance(self.leak_phrases, str) else self.leak_phrases
        self.leak_phrases = [phrase for phrase in phrases if phrase.strip()]
        if not 0 < self.teacher_ema_rate <= 1:
            raise UserError(f"--teacher_ema_rate must be above 0 and at most 1, not {self.teacher_ema_rate}")

    @property
    def distills(self) -> bool:
        return True

    @property
    def teacher_kind(self) -> str:
        return self.teacher if self.distills else ""

    @property
    def context(self) -> TeacherContextConfig:
        return self

    @property
    def rollout_steps(self) -> int:
        return self.steps_per_generation

    def headlines(self) -> dict[str, Any]:
        sections = ("include_answer", "include_temporal_text", "include_temporal_video", "include_reasoning")
        return {
            "Teacher": self.teacher_model_path or self.teacher,
            "Divergence": f"{self.divergence}, {self.divergence_method}",
            **{name: getattr(self, name) for name in sections},
        }


@dataclass(repr=False)
class GRPOConfig(SDPOConfig):
    """SDPO's settings apply where `distillation_weight` is above 0."""

    method: ClassVar[str] = "GRPO"

    reward_funcs: list[str] = field(
        default_factory=lambda: ["accuracy", "format"],
        metadata={"help": "Built-in names, module:function, file.py:function or reward models."},
    )
    reward_weights: list[float] | None = setting(None, "One for each reward; by default 1.")
    beta: float = setting(0.04, "The weight of the KL penalty. At 0 no reference is kept.")
    use_bias_correction_kl: bool = setting(
        True, "Weigh the KL estimate by the ratio, which makes its gradient unbiased."
    )
    epsilon: float = setting(0.2, "The ratio is clipped to 1 plus or minus this.")
    num_iterations: int = setting(1, "Steps on each batch of rollouts. Only from the second on can the ratio leave 1.")
    loss_reduction: str = setting("token", "The loss is a mean over a step's tokens, or with sequence its completions.")
    distillation_weight: float = setting(0.0, "The weight of the self-distillation loss, on the same rollouts.")
    num_generations: int = setting(8, "Rollouts for each row. Batch sizes count rows.")
    per_device_train_batch_size: int = setting(1, "Rows in one micro-batch on one device.")
    learning_rate: float = setting(1e-6, "The peak learning rate.")

    def validate(self) -> None:
        super().validate()
        require_at_least(self, 2, "num_generations")
        require_at_least(self, 1, "num_iterations")
        require_at_least(self, 0, "beta", "distillation_weight")
        require_positive(self, "epsilon")
        require_one_of(self, "loss_reduction", ("token", "sequence"))
        given = self.reward_funcs if isinstance(self.reward_funcs, list | tuple) else [self.reward_funcs]
        self.reward_funcs = [part for each in given for part in (each.split(",") if isinstance(each, str) else [each])]
        if self.steps_per_generation > 1:
            raise UserError("--steps_per_generation is for SDPO; with GRPO, raise --rows_per_step")
        if not self.distills and (self.teacher != "live" or self.feedback_func):
            raise UserError("a teacher or feedback does nothing without --distillation_weight")

    @property
    def distills(self) -> bool:
        return self.distillation_weight > 0

    @property
    def has_reference(self) -> bool:
        return self.beta > 0

    @property
    def repeats(self) -> int:
        return self.num_iterations

    def headlines(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("num_generations", "beta", "distillation_weight")}
        return {"Rewards": ", ".join(self.reward_funcs), **own, **(super().headlines() if self.distills else {})}


@dataclass(repr=False)
class SFTConfig(RunConfig):
    method: ClassVar[str] = "SFT"

    include_reasoning: bool = setting(True, "Learn the rows' reasoning, and not only their answers.")
    max_completion_length: int = setting(4096, "Tokens in a reply. A row with a longer one is skipped.")
    learning_rate: float = setting(1e-5, "The peak learning rate.")
