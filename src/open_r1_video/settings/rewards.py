"""Learning from rewards: which ones, the policy loss, and how a teacher enters it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from open_r1_video.errors import UserError, require_at_least, require_one_of, require_positive, require_share
from open_r1_video.settings.fields import Settings, setting

MODES = ("sum", "route", "reweight")


@dataclass
class RewardSettings(Settings):
    reward_funcs: list[str] = field(
        default_factory=lambda: ["accuracy", "format"],
        metadata={"help": "Names such as accuracy, format, iou and judge; file.py:function; or reward models."},
    )
    reward_weights: list[float] | None = setting(None, "One for each reward; by default 1.")

    def derive(self) -> dict[str, object]:
        given = self.reward_funcs if isinstance(self.reward_funcs, list | tuple) else [self.reward_funcs]
        return {
            "reward_funcs": [one for each in given for one in (each.split(",") if isinstance(each, str) else [each])]
        }


@dataclass
class ModeSettings(Settings):
    """A flag whose name begins with a mode's belongs to that mode."""

    distillation_mode: str = setting("sum", "How a teacher enters: sum, route or reweight. The last two turn it on.")
    distillation_weight: float = setting(0.0, "With sum: the weight of the self-distillation loss.")
    route_entropy_scale: float = setting(1.0, "A routed token weighs exp(-this x the teacher's entropy); 0 is even.")
    reweight_lambda: float = setting(0.5, "The teacher's share in the factor of each token's advantage, at first.")
    reweight_decay_steps: int = setting(60, "Steps over which that share falls to 0. At 0 it never falls.")
    reweight_clip: float = setting(0.2, "The teacher's ratio is clipped to 1 plus or minus this.")

    def check(self) -> None:
        mode = self.distillation_mode
        require_one_of(self, "distillation_mode", MODES)
        require_at_least(self, 0, "distillation_weight", "reweight_decay_steps")
        if self.route_entropy_scale:
            require_positive(self, "route_entropy_scale")
        require_positive(self, "reweight_clip")
        require_share(self, "reweight_clip")
        if not 0 < self.reweight_lambda <= 1:
            raise UserError(f"--reweight_lambda must be above 0 and at most 1, not {self.reweight_lambda}")
        if self.distillation_weight and mode != "sum":
            raise UserError(f"--distillation_weight is for --distillation_mode sum; {mode} turns the teacher on itself")
        for each in fields(ModeSettings):
            owner = each.name.partition("_")[0]
            if owner in MODES and owner != mode and getattr(self, each.name) != each.default:
                raise UserError(f"--{each.name} does nothing without --distillation_mode {owner}")

    @property
    def distills(self) -> bool:
        """Whether the run has a teacher."""
        return self.distillation_mode != "sum" or self.distillation_weight > 0

    def mix_at(self, step_number: int) -> float:
        """`reweight`'s lambda in a step, counted from 0."""
        elapsed = step_number / self.reweight_decay_steps if self.reweight_decay_steps else 0
        return self.reweight_lambda * max(1 - elapsed, 0)

    def distills_at(self, step_number: int) -> bool:
        """Once lambda is 0, `reweight` is plain GRPO and needs no pass of the teacher."""
        return self.mix_at(step_number) > 0 if self.distillation_mode == "reweight" else self.distills


@dataclass
class PolicySettings(ModeSettings):
    beta: float = setting(0.04, "The weight of the KL penalty. At 0 no reference is kept.")
    use_bias_correction_kl: bool = setting(
        True, "Weigh the KL estimate by the ratio, which makes its gradient unbiased."
    )
    epsilon: float = setting(0.2, "The ratio is clipped to 1 plus or minus this.")
    num_iterations: int = setting(1, "Steps on each batch of rollouts. Only from the second on can the ratio leave 1.")
    loss_reduction: str = setting("token", "The loss is a mean over a step's tokens, or with sequence its completions.")
    epsilon_high: float | None = setting(None, "The ratio's upper clip is 1 plus this; by default --epsilon.")

    def check(self) -> None:
        require_at_least(self, 1, "num_iterations")
        require_at_least(self, 0, "beta")
        require_positive(self, "epsilon")
        if self.epsilon_high is not None:
            require_positive(self, "epsilon_high")
        require_one_of(self, "loss_reduction", ("token", "sequence"))


def was_plain_grpo(recorded: Mapping[str, object]) -> bool:
    """Whether a run's recorded settings are those of GRPO without a teacher. Other methods record no such weight."""
    return recorded.get("distillation_weight") == 0 and recorded.get("distillation_mode", "sum") == "sum"
