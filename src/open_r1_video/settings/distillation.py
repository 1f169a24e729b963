"""Learning from a teacher: its weights, what it is shown, and the divergence from it."""

from dataclasses import dataclass, field

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_positive
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.fields import Settings, setting, several

DIVERGENCES = ("jsd", "forward_kl", "reverse_kl")
METHODS = ("full", "top_k", "sampled", "top_k_sampled")
TEACHERS = ("live", "ema", "frozen", "periodic")
WITH_A_VIEW: dict[str, object] = {"teacher_temperature": 0.3}  # SDPO's defaults for a teacher that has a better view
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


@dataclass
class Objective(Settings):
    divergence: str = setting("jsd", "jsd, forward_kl = KL(teacher, student), or reverse_kl = KL(student, teacher).")
    jsd_beta: float = setting(0.5, "The teacher's weight in the JSD and in its mixture.")
    divergence_method: str = setting("full", "full, top_k, sampled, top_k_sampled, or self_eval's k3.")
    divergence_top_k: int = setting(20, "The likeliest tokens that the top_k methods sum exactly.")
    divergence_clip: float | None = setting(None, "Scale a position whose divergence is above this down to it.")
    divergence_top_k_of: str = setting("student", "Whose likeliest tokens those are: student or teacher.")
    teacher_temperature: float = setting(1.0, "Divides the teacher's logits alone. In SDPO with a better view, 0.3.")

    def check(self) -> None:
        require_one_of(self, "divergence", DIVERGENCES)
        require_one_of(self, "divergence_method", (*METHODS, "k3"))
        require_one_of(self, "divergence_top_k_of", ("student", "teacher"))
        if self.divergence_method == "k3" and self.divergence != "forward_kl":
            raise UserError(
                "--divergence_method k3 has the gradient of forward KL, so it needs --divergence forward_kl. "
                f"For {self.divergence} from the sampled token, use --divergence_method sampled"
            )
        require_at_least(self, 1, "divergence_top_k")
        require_positive(self, "teacher_temperature")
        if not 0 < self.jsd_beta < 1:
            raise UserError(f"--jsd_beta must lie between 0 and 1, not {self.jsd_beta}; for the ends use --divergence")
        if self.divergence_clip is not None:
            require_positive(self, "divergence_clip")
            if self.divergence_method not in ("full", "top_k"):
                raise UserError(
                    f"--divergence_clip would bias --divergence_method {self.divergence_method}: use full or top_k"
                )

    @property
    def is_plain_jsd(self) -> bool:
        is_exact = self.divergence_method == "full" and self.teacher_temperature == 1
        return is_exact and self.divergence == "jsd" and self.jsd_beta == 0.5


@dataclass
class TeacherSettings(Settings):
    teacher: str = setting(
        "frozen", "The teacher's weights: frozen at the start, ema, periodic, or live (the student's)."
    )
    teacher_ema_rate: float = setting(0.05, "The student's share in each update of an EMA teacher.")
    teacher_model_path: str | None = setting(None, "Another checkpoint as a frozen teacher.")
    sibling_context: str = setting(
        "missing", "Use a right rollout as reference reasoning: missing (if the row has none), always or never."
    )
    feedback_func: str | None = setting(None, "file.py:function, from (completion, row) to text for the teacher.")
    context_sections: list[str] | None = several("Your own context sections, as file.py:name; in Python, objects.")
    leak_phrases: list[str] = field(
        default_factory=lambda: list(LEAK_PHRASES), metadata={"help": "Phrases that count in context_leak_rate."}
    )
    teacher_renewal_steps: int = setting(20, "A periodic teacher takes the student's weights every this many steps.")

    def check(self) -> None:
        require_one_of(self, "teacher", TEACHERS)
        require_one_of(self, "sibling_context", ("missing", "always", "never"))
        if self.teacher_model_path and self.teacher == "ema":
            raise UserError("--teacher_model_path is a frozen teacher, and cannot be an EMA: add --teacher frozen")
        if self.teacher_model_path and self.teacher == "periodic":
            raise UserError("--teacher_model_path is a frozen teacher, and cannot be renewed: add --teacher frozen")
        require_at_least(self, 1, "teacher_renewal_steps")
        if self.teacher != "periodic" and self.teacher_renewal_steps != TeacherSettings.teacher_renewal_steps:
            raise UserError("--teacher_renewal_steps does nothing without --teacher periodic")
        if not 0 < self.teacher_ema_rate <= 1:
            raise UserError(f"--teacher_ema_rate must be above 0 and at most 1, not {self.teacher_ema_rate}")

    def derive(self) -> dict[str, object]:
        phrases = [self.leak_phrases] if isinstance(self.leak_phrases, str) else self.leak_phrases
        return {
            "teacher": "frozen" if self.teacher_model_path else str(self.teacher),
            "leak_phrases": [phrase for phrase in phrases if phrase.strip()],
        }


@dataclass
class DistillationSettings(Objective, TeacherSettings, TeacherContextConfig):
    steps_per_generation: int = setting(1, "Draw this many steps' rollouts at once. Above 1 it is slightly off-policy.")
    distillation_skip_tokens: int = setting(0, "Leave this many of each reply's first tokens out of the distillation.")

    def check(self) -> None:
        require_at_least(self, 1, "steps_per_generation")
        require_at_least(self, 0, "distillation_skip_tokens")

    def require_tokens_to_distill(self, max_completion_length: int) -> None:
        if 0 < max_completion_length <= self.distillation_skip_tokens:
            raise UserError(
                f"--distillation_skip_tokens {self.distillation_skip_tokens} leaves nothing to learn from, "
                f"as --max_completion_length is {max_completion_length}"
            )

    def teacher_headlines(self) -> dict[str, object]:
        """For the banner at the start of a run."""
        sharpened = f", teacher at temperature {self.teacher_temperature:g}" if self.teacher_temperature != 1 else ""
        view = " ".join(f"--{name} {getattr(self, name)}" for name in self.view_flags())
        return {
            "Teacher's view": view or "the student's",
            "Teacher's weights": self.teacher_model_path or self.teacher,
            "Divergence": f"{self.divergence}, {self.divergence_method}" + sharpened,
        }
