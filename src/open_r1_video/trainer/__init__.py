"""The methods, each in one file with its settings."""

from open_r1_video.losses.divergences import compute_js_divergence
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.trainer.grpo_trainer import GRPOConfig, GRPOTrainer, Qwen2VLGRPOTrainer
from open_r1_video.trainer.sdpo_trainer import Qwen2VLSDPOTrainer, SDPOConfig, SDPOTrainer
from open_r1_video.trainer.sft_trainer import SFTConfig, SFTTrainer
from open_r1_video.trainer.teacher_context_builder import TeacherContextBuilder

__all__ = [
    "GRPOConfig",
    "GRPOTrainer",
    "Qwen2VLGRPOTrainer",
    "Qwen2VLSDPOTrainer",
    "SDPOConfig",
    "SDPOTrainer",
    "SFTConfig",
    "SFTTrainer",
    "TeacherContextBuilder",
    "TeacherContextConfig",
    "compute_js_divergence",
]
