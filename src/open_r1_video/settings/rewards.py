"""Learning from rewards: which ones, and the policy loss."""

from dataclasses import dataclass, field

from open_r1_video.errors import require_at_least, require_one_of, require_positive
from open_r1_video.settings.fields import Settings, setting


@dataclass
class RewardSettings(Settings):
    reward_funcs: list[str] = field(
        default_factory=lambda: ["accuracy", "format"],
        metadata={"help": "Built-in names, module:function, file.py:function or reward models."},
    )
    reward_weights: list[float] | None = setting(None, "One for each reward; by default 1.")

    def derive(self) -> dict[str, object]:
        given = self.reward_funcs if isinstance(self.reward_funcs, list | tuple) else [self.reward_funcs]
        return {
            "reward_funcs": [one for each in given for one in (each.split(",") if isinstance(each, str) else [each])]
        }


@dataclass
class PolicySettings(Settings):
    beta: float = setting(0.04, "The weight of the KL penalty. At 0 no reference is kept.")
    use_bias_correction_kl: bool = setting(
        True, "Weigh the KL estimate by the ratio, which makes its gradient unbiased."
    )
    epsilon: float = setting(0.2, "The ratio is clipped to 1 plus or minus this.")
    num_iterations: int = setting(1, "Steps on each batch of rollouts. Only from the second on can the ratio leave 1.")
    loss_reduction: str = setting("token", "The loss is a mean over a step's tokens, or with sequence its completions.")

    def check(self) -> None:
        require_at_least(self, 1, "num_iterations")
        require_at_least(self, 0, "beta")
        require_positive(self, "epsilon")
        require_one_of(self, "loss_reduction", ("token", "sequence"))
