"""A run's settings. Each field is a flag, a key of `--config`, and a line of `config.yaml`."""

import copy
import dataclasses
import inspect
import os
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

import torch
from transformers import TrainingArguments
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from open_r1_video import shipped
from open_r1_video.errors import UserError, one_line, require_at_least, require_one_of, require_positive
from open_r1_video.models.loading import default_device, supports_bf16
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.data import DataConfig
from open_r1_video.settings.fields import Settings, default_workers, listed, setting
from open_r1_video.settings.model import require_known_attention
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.trainer import hub, zero

# These describe one launch, not the run. The token must not reach a file that people share.
_NOT_RECORDED = ("local_rank", "hub_token", "activation_checkpointing", "activation_checkpointing_kwargs")


@dataclass(repr=False)
class RunConfig(DataConfig, PromptConfig, TrainingArguments):
    """What every trainer needs."""

    method: ClassVar[str]
    best_metric: ClassVar[tuple[str, bool]] = "accuracy", True  # what picks the best checkpoint, and if more is better

    model_name_or_path: str | None = setting(None, "The model's folder or Hub id.")
    dataset_name: str | None = setting(None, "A Hub dataset, in place of --jsonl_path.")
    dataset_split: str = setting("train", "The split of --dataset_name.")
    dataset_train_split: str | None = setting(None, "Open-R1-Video's name for --dataset_split.")
    teacher_context_field: str = setting("teacher_context", "The field that holds a prebuilt context.")
    max_train_samples: int | None = setting(None, "Train on a seeded random subset of this many rows.")
    max_skipped_ratio: float = setting(0.1, "Stop when more than this share of the rows, and more than 3, is skipped.")
    eval_jsonl_path: str | None = setting(None, "Rows to evaluate on during training.")
    eval_ratio: float = setting(0.0, "Or hold out this share of the training rows, split by video.")
    max_eval_samples: int | None = setting(None, "Evaluate on a seeded random subset of this many rows.")
    stop_on_warning: bool = setting(False, "Save and stop at the first warning about the run's health.")

    attn_implementation: str = setting("flash_attention_2", "Where flash_attention_2 cannot run, sdpa is used.")
    torch_dtype: str = setting("auto", "float32, bfloat16 or float16 sets --bf16 and --fp16, as older scripts expect.")
    temperature: float = setting(1.0, "Rollouts come from the model's raw distribution at this temperature.")
    freeze_vision: bool = setting(True, "Freeze the whole vision tower, its mergers included.")
    use_peft: bool = setting(False, "Train a LoRA adapter.")
    lora_r: int = setting(16, "The adapter's rank.")
    lora_alpha: int = setting(32, "The adapter's scale is alpha / rank.")
    lora_dropout: float = setting(0.0, "Above 0, training is slightly off-policy.")
    lora_target_modules: list[str] | None = setting(None, "By default, every linear layer that is not frozen.")

    rows_per_step: int | None = setting(None, "Rows in an optimizer step, on any number of devices. Sets accumulation.")
    rollout_batch_size: int | None = setting(None, "Replies that a device samples together; by default all that fit.")
    recompute_layers: str = setting(
        "all", "Layers under gradient checkpointing: all, a number, or auto by free memory."
    )
    dry_run: bool = setting(False, "Load no weights: check the data, and print prompts, lengths, steps and memory.")
    dry_run_gpus: int | None = setting(None, "The number of GPUs that a dry run plans for; by default this launch's.")
    dry_run_rows: int = setting(32, "Rows that a dry run decodes and measures; 0 is all.")

    num_generations: int = setting(1, "Rollouts for each row. Batch sizes count rows.")
    log_rollouts: int = setting(2, "Samples written to rollouts.jsonl at each logged step.")
    warmup_ratio: float = setting(0.05, "The share of steps that warm up, unless --warmup_steps is given.")
    overwrite_output_dir: bool = setting(False, "Delete an earlier run's checkpoints and model from --output_dir.")

    # TrainingArguments' own, with other defaults.
    output_dir: str = setting("trainer_output", "Where the model, checkpoints and logs go.")
    deepspeed: dict | str | None = setting(None, "A DeepSpeed config's file, or zero2, zero3 or zero3_offload.")
    gradient_accumulation_steps: int = setting(None, "Micro-batches in a step: 1, or as --rows_per_step needs.")
    learning_rate: float = setting(2e-6, "The peak learning rate.")
    warmup_steps: float = setting(None, "Steps that warm up; below 1, their share.")
    per_device_train_batch_size: int = setting(2, "Rows in one micro-batch on one device.")
    num_train_epochs: float = setting(1.0, "Passes over the data.")
    bf16: bool = setting(True, "Compute in bf16, with fp32 master weights, where the hardware can.")
    gradient_checkpointing: bool = setting(True, "Recompute activations, to save memory.")
    logging_steps: float = setting(1, "Steps between lines of metrics.jsonl.")
    report_to: None | str | list[str] = field(default="swanlab", metadata={"nargs": "+", "help": "Or none."})  # noqa: RUF036
    eval_strategy: str = setting(None, "no, steps or epoch; by default steps if there are rows to evaluate on.")
    eval_steps: float | None = setting(None, "Steps between evaluations; below 1, their share. By default 0.1.")
    eval_on_start: bool = setting(None, "Evaluate before the first step; by default whenever the run evaluates.")
    save_steps: float = setting(100, "Steps between checkpoints.")
    save_total_limit: int | None = setting(2, "Checkpoints kept.")
    dataloader_num_workers: int = setting(None, "Processes that decode video; by default up to 4, by the cores free.")
    resume_from_checkpoint: str | None = setting(None, "A checkpoint's folder, or auto for the newest complete one.")

    def __post_init__(self) -> None:
        self.validate()
        self.notes: list[str] = []  # said once the inputs are known to be good, so that an error stands alone
        self._asked_for_cpu = self.use_cpu
        self.dataset_split = self.dataset_train_split or self.dataset_split
        if self.torch_dtype != "auto":
            self.bf16, self.fp16 = self.torch_dtype == "bfloat16", self.torch_dtype == "float16"
        self.planned_dtype = self.compute_dtype  # a dry run on a login node plans for a GPU
        self.planned_ranks = (self.dry_run and self.dry_run_gpus) or int(os.environ.get("WORLD_SIZE", 1))
        self._fit_to_machine()
        self._split_step()
        if self.warmup_steps is None:
            self.warmup_steps = self.warmup_ratio
        if self.activation_checkpointing is None:
            self.activation_checkpointing = self.gradient_checkpointing
        self._evaluation_asked = {
            name: getattr(self, name) for name in ("eval_strategy", "eval_steps", "eval_on_start")
        }
        self.plan_evaluation(bool(self.eval_jsonl_path or self.eval_ratio or self.load_best_model_at_end))
        if self.deepspeed and isinstance(self.deepspeed, str):
            self.deepspeed = shipped.find("--deepspeed", self.deepspeed)
        self.planned_zero = zero.read_config(self.deepspeed) if self.deepspeed else None
        if self.dry_run:
            self.deepspeed = None
        elif self.deepspeed:
            zero.start(self.use_cpu, self.ddp_timeout)
        try:
            TrainingArguments.__post_init__(self)
        except ValueError as error:
            raise UserError(one_line(error)) from error
        for name in [
            name for name in self.report_to or () if name not in ("swanlab", *get_available_reporting_integrations())
        ]:
            if name not in INTEGRATION_TO_CALLBACK:
                raise UserError(f"--report_to {name} is unknown; the usual values are swanlab and none")
            self.report_to = [each for each in self.report_to or () if each != name]
            self.notes.append(f"Warning: {name} is not installed, so nothing is reported to it; see metrics.jsonl.")
        hub.protect(self, self.repeats > 1 or self.rollout_steps > 1)
        if self.n_gpu > 1:
            self._n_gpu = 1  # or Trainer would use DataParallel
            self.notes.append("Using one GPU. To use them all, launch with deepspeed or torchrun.")

    def validate(self) -> None:
        Settings.__post_init__(self)
        for name in ("jsonl_path", "video_base_dir"):
            paths = listed(getattr(self, name))
            setattr(self, name, paths if len(paths) > 1 else next(iter(paths), None))
        require_known_attention(self.attn_implementation)
        require_one_of(self, "torch_dtype", ("auto", "float32", "bfloat16", "float16"))
        require_positive(self, "temperature", "num_train_epochs")
        require_at_least(self, 1, "per_device_train_batch_size", "gradient_accumulation_steps", "max_train_samples")
        require_at_least(self, 1, "lora_r", "lora_alpha", "per_device_eval_batch_size")
        require_at_least(self, 0, "learning_rate", "log_rollouts", "max_skipped_ratio", "dataloader_num_workers")
        require_at_least(self, 1, "rollout_batch_size", "dry_run_gpus", "num_generations", "max_eval_samples")
        require_at_least(self, 0, "seed", "data_seed", "rows_per_step", "dry_run_rows")
        for name in ("warmup_ratio", "lora_dropout", "eval_ratio"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"--{name} must be at least 0 and below 1, not {getattr(self, name)}")
        self.recompute_layers = str(self.recompute_layers)
        if self.recompute_layers not in ("all", "auto") and not self.recompute_layers.isdecimal():
            raise UserError(f"--recompute_layers must be all, auto or a number, not {self.recompute_layers!r}")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise UserError("--train_sampling_strategy must be random or sequential: lengths are not known in advance")
        for name in ("fsdp", "label_smoothing_factor", "auto_find_batch_size", "save_on_each_node"):
            if getattr(self, name):
                raise UserError(f"--{name} is not supported")
        if self.lora_target_modules:
            given = (
                [self.lora_target_modules] if isinstance(self.lora_target_modules, str) else self.lora_target_modules
            )
            self.lora_target_modules = " ".join(given).replace(",", " ").split()

    def _fit_to_machine(self) -> None:
        device = torch.device("cpu") if self.use_cpu else default_device()
        self.use_cpu = device.type == "cpu"
        if self.use_cpu:
            zero.keep_to_cpu()
        if self.fp16 and self.use_cpu:
            self.fp16 = False
            self.notes.append("fp16 needs a GPU: it is off.")
        self.bf16 = self.bf16 and not self.fp16
        if self.bf16 and not supports_bf16(device):
            self.bf16 = False
            self.notes.append("This hardware has no bf16: running in fp32.")
        if self.dataloader_num_workers is None:
            self.dataloader_num_workers = default_workers()

    def plan_evaluation(self, has_rows: bool) -> None:
        """Fill in what the user left open. A trainer that is given an evaluation dataset calls this again."""
        strategy, steps, on_start = self._evaluation_asked.values()
        self.eval_strategy = strategy or ("steps" if has_rows else "no")
        self.eval_on_start = has_rows and self.eval_strategy != "no" if on_start is None else on_start
        if self.eval_strategy != "no":
            self.eval_steps = steps or (self.save_steps if self.load_best_model_at_end else 0.1)
            name, greater = self.best_metric
            self.metric_for_best_model = self.metric_for_best_model or name
            self.greater_is_better = greater if self.greater_is_better is None else self.greater_is_better
            if self.metric_for_best_model.removeprefix("eval_") != name:
                raise UserError(f"--metric_for_best_model must be {name}, not {self.metric_for_best_model}")

    def _split_step(self) -> None:
        width = self.planned_ranks * self.per_device_train_batch_size
        needed = -(-self.rows_per_step // width) if self.rows_per_step else None
        given = self.gradient_accumulation_steps
        if needed and given not in (None, needed):
            self.notes.append(
                f"--gradient_accumulation_steps {given} makes a step {given * width} rows, "
                f"in place of --rows_per_step {self.rows_per_step}."
            )
            self.rows_per_step = None
        self.gradient_accumulation_steps = given or needed or 1

    @property
    def distills(self) -> bool:
        """Whether there is a teacher."""
        return False

    @property
    def teacher_kind(self) -> str:
        """Empty if there is none."""
        return ""

    @property
    def has_reference(self) -> bool:
        return False

    @property
    def context(self) -> TeacherContextConfig:
        return TeacherContextConfig()

    @property
    def repeats(self) -> int:
        """The steps taken on each step's rows."""
        return 1

    @property
    def rollout_steps(self) -> int:
        """The steps whose rollouts are drawn together."""
        return 1

    def headlines(self) -> dict[str, Any]:
        """The method's lines of the banner."""
        return {}

    @property
    def step_rows(self) -> int:
        """The rows of one optimizer step, on all ranks."""
        ranks = self.planned_ranks if self.dry_run else self.world_size
        return self.rows_per_step or ranks * self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    def changed(self, settings: dict[str, Any]) -> Any:
        """A copy with those of `settings` that are not None. Trainer's own were acted on when this one was made."""
        ours = {each.name for each in dataclasses.fields(self)} - {
            each.name for each in dataclasses.fields(TrainingArguments)
        }
        if unknown := sorted(settings.keys() - (ours - {"rows_per_step", "warmup_ratio", "torch_dtype"})):
            raise TypeError(f"unexpected keyword argument {unknown[0]!r}; settings go in `args`")
        made = copy.copy(self)
        vars(made).update({name: value for name, value in settings.items() if value is not None})
        made.validate()
        return made

    def to_dict(self) -> dict[str, Any]:
        """Trainer's loggers want JSON, and a setting may hold a function."""
        return _plain(super().to_dict())

    def recorded(self) -> dict[str, Any]:
        """Every resolved setting, as plain values that `--config` reads back."""
        values = {f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self) if f.init}
        # Repeating a run must neither erase it nor tie it to this machine's lack of a GPU.
        values.update(overwrite_output_dir=False, use_cpu=self._asked_for_cpu)
        return {name: value for name, value in values.items() if name not in _NOT_RECORDED}


def subset(settings: object, kind: Any) -> dict[str, Any]:
    """The values of the dataclass `kind`'s fields."""
    return {each.name: getattr(settings, each.name) for each in dataclasses.fields(kind)}


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        value = subset(value, value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, torch.nn.Module):
        return value.name_or_path
    if inspect.isfunction(value):
        return f"{inspect.getfile(value)}:{value.__qualname__}"
    return value if isinstance(value, str | int | float | None) else str(value)
