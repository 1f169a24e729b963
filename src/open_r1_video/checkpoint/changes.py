"""What a changed setting does when a run is resumed. Each takes effect or is refused; none is ignored."""

import dataclasses
import functools
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from transformers import TrainingArguments

from open_r1_video.checkpoint import upgrade
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.data import DataConfig
from open_r1_video.settings.distillation import DistillationSettings
from open_r1_video.settings.grading import GradingSettings
from open_r1_video.settings.model import LoraSettings, ModelSettings
from open_r1_video.settings.prompts import DecoderSettings, PromptConfig
from open_r1_video.settings.rewards import PolicySettings, RewardSettings
from open_r1_video.settings.run import (
    DryRunSettings,
    FeatureCacheSettings,
    OutputSettings,
    RowSettings,
    SamplingSettings,
    StepSettings,
)
from open_r1_video.settings.secrets import without_secrets
from open_r1_video.settings.vllm import VllmTrainingSettings


class Effect(Enum):
    APPLIES = "It takes effect from the resumed step on, with a warning, as it changes what is learnt."
    HARMLESS = "It takes effect, and does not change what is learnt."
    REFUSED = "The checkpoint's contents depend on it."
    BY_CONTENT = "It says where rows or weights are. They may move, so what is found there is compared instead."


# Groups of settings, and names for the exceptions and for TrainingArguments' own. The first match decides.
RULES: list[tuple[Effect, type | str]] = [
    (Effect.REFUSED, "use_peft lora_r lora_alpha lora_target_modules freeze_vision teacher num_iterations"),
    (Effect.REFUSED, "optim optim_args optim_target_modules variant route_encoder speed_as_text"),
    (Effect.REFUSED, "speed_prior history_frames history_stride crop_bottom detailed_commands full_vision"),
    (Effect.HARMLESS, "index_dir"),
    (Effect.BY_CONTENT, "model_name_or_path base_model data_dir image_base_dir eval_data_dir"),
    (Effect.APPLIES, "learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm"),
    (Effect.APPLIES, "max_steps num_train_epochs lr_scheduler_type lr_scheduler_kwargs warmup_steps"),
    (Effect.APPLIES, "seed data_seed train_sampling_strategy group_by_video dataloader_drop_last ignore_data_skip"),
    (Effect.APPLIES, "bf16 fp16 tf32 neftune_noise_alpha"),
    # A step's number of rows is refused, however it is split; `warmup_ratio` and `torch_dtype` show in what they set.
    (Effect.HARMLESS, StepSettings),
    (Effect.HARMLESS, "torch_dtype attn_implementation rollout_batch_size max_skipped_ratio leak_phrases"),
    (Effect.HARMLESS, "judge_cache_dir judge_concurrency judge_timeout"),
    (Effect.HARMLESS, "fused_kernels force_answer"),
    (Effect.HARMLESS, "vllm_gpu_memory_utilization vllm_enable_sleep_mode"),
    (Effect.HARMLESS, DecoderSettings),
    (Effect.HARMLESS, FeatureCacheSettings),
    (Effect.HARMLESS, OutputSettings),
    (Effect.HARMLESS, DryRunSettings),
    (Effect.BY_CONTENT, DataConfig),
    (Effect.BY_CONTENT, RowSettings),
    (Effect.APPLIES, ModelSettings),
    (Effect.APPLIES, LoraSettings),
    (Effect.APPLIES, PromptConfig),
    (Effect.APPLIES, SamplingSettings),
    (Effect.APPLIES, VllmTrainingSettings),
    (Effect.APPLIES, TeacherContextConfig),
    (Effect.APPLIES, DistillationSettings),
    (Effect.APPLIES, GradingSettings),
    (Effect.APPLIES, RewardSettings),
    (Effect.APPLIES, PolicySettings),
    # The rest are about saving, logging, evaluating, uploading, and how a step is spread over devices.
    (Effect.HARMLESS, TrainingArguments),
]
_LORA_SETTINGS = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")


class Change(NamedTuple):
    name: str
    was: object
    now: object
    effect: Effect

    def __str__(self) -> str:
        return f"--{self.name} was {self.was} and is now {self.now}"


@functools.cache
def effect_of(name: str) -> Effect:
    """A setting that no rule names, such as a method's own, applies."""
    for effect, where in RULES:
        if name in (where.split() if isinstance(where, str) else (each.name for each in dataclasses.fields(where))):
            return effect
    return Effect.APPLIES


def changed_settings(checkpoint: Path, args: RunConfig) -> list[Change]:
    was, now = without_secrets(upgrade.recorded_settings(checkpoint, args)), args.recorded()
    unused = args.unused_settings if args.use_peft else (*args.unused_settings, *_LORA_SETTINGS)
    names = [name for name in sorted(was) if name in now and name not in unused]
    changed = (name for name in names if _meaning(name, was[name]) != _meaning(name, now[name]))
    return [Change(name, was[name], now[name], effect_of(name)) for name in changed]


def _meaning(name: str, value: object) -> object:
    """Equal for two spellings of one choice."""
    if name == "optim":  # the default follows the version of torch
        return str(value).removesuffix("_fused")
    return set(value) if name == "lora_target_modules" and isinstance(value, list) else value
