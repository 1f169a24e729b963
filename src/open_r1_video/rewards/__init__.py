"""Rewards with TRL's signature. They import neither torch nor transformers, so other trainers can use them."""

from collections.abc import Callable, Sequence

from open_r1_video.rewards.grounding import iou_reward, time_range_format_reward, time_range_iou_reward
from open_r1_video.rewards.judge import judge_reward
from open_r1_video.rewards.multi_tag_format import multi_tag_format_reward
from open_r1_video.rewards.rules import accuracy_reward, format_reward, temporal_reward

REWARDS: dict[str, Callable[..., Sequence[float | None]]] = {
    "accuracy": accuracy_reward,
    "format": format_reward,
    "temporal": temporal_reward,
    "multi_tag_format": multi_tag_format_reward,
    "iou": iou_reward,
    "judge": judge_reward,
    "time_range_iou": time_range_iou_reward,
    "time_range_format": time_range_format_reward,
}

__all__ = [
    "REWARDS",
    "accuracy_reward",
    "format_reward",
    "iou_reward",
    "judge_reward",
    "multi_tag_format_reward",
    "temporal_reward",
    "time_range_format_reward",
    "time_range_iou_reward",
]
