"""A new method, rejection-sampling SFT: sample several replies to each row, and learn the right ones.

    python examples/rejection_sampling.py --model_name_or_path MODEL --jsonl_path rows.json --output_dir output/rft

It has every flag of a run, and with them DeepSpeed, LoRA, evaluation, checkpoints and preemption.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from open_r1_video import cli
from open_r1_video.engine import command
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.trainer import Prepared, VideoTrainer
from open_r1_video.generation.rollout import Rollout, count_tokens
from open_r1_video.losses.chunked import Loss
from open_r1_video.losses.terms import cross_entropy
from open_r1_video.models.example_builder import Example
from open_r1_video.settings.fields import setting


@dataclass(repr=False)
class RejectionConfig(RunConfig):
    method: ClassVar[str] = "Rejection sampling"

    num_generations: int = setting(8, "Replies sampled for each row.")
    min_score: float = setting(1.0, "Learn the replies that score at least this.")


class RejectionTrainer(VideoTrainer[RejectionConfig, list[Rollout]]):
    config_class = RejectionConfig

    def prepare_step(self, examples: list[Example], micro_batches: int) -> Prepared[list[Rollout]]:
        rollouts, _ = self.step.sample(examples, self.state.global_step)
        is_kept = [(rollout.reply.score or 0) >= self.args.min_score for rollout in rollouts]
        kept = [rollout for rollout, keep in zip(rollouts, is_kept, strict=True) if keep]
        return Prepared(self.step.split(kept, micro_batches), count_tokens(kept), metrics={"kept_rate": is_kept})

    def micro_batch_loss(self, batch: list[Rollout]) -> Loss:
        return self.step.student_loss(batch, [cross_entropy()])


def main(argv: Sequence[str] | None = None) -> None:
    command.train(RejectionTrainer, argv, __doc__)


if __name__ == "__main__":
    cli.run(main)
