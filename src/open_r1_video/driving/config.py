"""The settings of `drive.py`'s three commands."""

from dataclasses import dataclass
from typing import ClassVar

from open_r1_video.driving.data import DrivingData
from open_r1_video.driving.design import Design
from open_r1_video.driving.model import MAX_REPLY_TOKENS
from open_r1_video.driving.rare_cases import CASES
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError, require_at_least, require_positive
from open_r1_video.settings.fields import default_workers, listed, setting

_UNUSED = (
    "dry_run",
    "dataset_name",
    "field_map",
    "completion_prefix",
    "chat_template_kwargs",
    "allow_urls",
    "group_by_video",
    "video_base_dir",
    "mixture",
    "eval_mixture",
    "eval_video_base_dir",
    "router_aux_loss_coef",
    "score_func",
    "judge_api_base",
    "use_vllm",
    "feature_cache_dir",
    "video_dir",
    "prompts_path",
    "clip_seconds",
    "video_defaults",
    *("temperature", "num_generations", "prompt_template", "answer_format", "encoding", "video_extension"),
    *("fps", "frames_fps", "max_frames", "max_video_tokens", "video_timeout", "frame_cache_dir", "frame_cache_gb"),
)


@dataclass(repr=False)
class DrivingConfig(Design, DrivingData, RunConfig):
    method: ClassVar[str] = "Driving"
    best_metric: ClassVar[tuple[str, bool]] = "ade", False
    lora_learning_rate: ClassVar[float] = 3e-5  # SimLingo's
    keeps_starting_prompt: ClassVar[bool] = False
    unused_settings: ClassVar[tuple[str, ...]] = _UNUSED

    eval_data_dir: str | None = setting(None, "Folders to evaluate on during training.")
    eval_ratio: float | str | None = setting(
        None,
        "Hold out this share of the episodes. By default SimLingo's validation_* routes are the evaluation rows, "
        "and with auto 0.05 of the episodes where there are no such routes. 0 trains on every route.",
    )
    use_cot: bool = setting(True, "Train on commentary before the waypoints, where rows have it.")
    instruction_ratio: float = setting(0.25, "How often a row that has instructions is trained on one.")
    command_ratio: float = setting(0.5, "How often the way is given as a command, and not as target points.")
    safety_ratio: float = setting(0.5, "How often an instruction comes under <SAFETY>.")
    waypoint_loss_weight: float = setting(1.0, "Of both heads' losses beside the text's; 2 sums over x and y.")
    augmented_ratio: float = setting(0.0, "How often a frame comes from rgb_augmented/, with its labels moved.")
    turn_weight: float = setting(1.0, "How much more often a frame before a turn is drawn than a plain one.")
    braking_weight: float = setting(1.0, "The same for braking.")
    starting_weight: float = setting(1.0, "The same for starting from rest.")
    index_dir: str | None = setting(None, "Where the index of those cases is kept; by default in ~/.cache.")
    full_vision: bool = setting(False, "Under LoRA, train the vision encoder and its projection layers in full.")
    max_pixels: int = setting(2 * 448**2, "Upper bound on a frame.")
    max_completion_length: int = setting(MAX_REPLY_TOKENS, "Tokens that evaluation decodes for a reply.")
    freeze_vision: bool = setting(False, "Freeze the vision encoder and its projection layers.")
    learning_rate: float = setting(3e-5, "The peak learning rate.")
    lora_r: int = setting(32, "The adapter's rank.")
    lora_alpha: int = setting(64, "The adapter's scale is alpha / rank.")
    lora_dropout: float = setting(0.1, "Dropout on the adapter's input.")

    def check(self) -> None:
        for name in ("instruction_ratio", "command_ratio", "safety_ratio", "augmented_ratio"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"--{name} must lie between 0 and 1, not {getattr(self, name)}")
        require_positive(self, "waypoint_loss_weight", *(f"{name}_weight" for name in CASES))
        if self.full_vision and self.freeze_vision:
            raise UserError("give only one of --full_vision and --freeze_vision")
        if self.load_best_model_at_end:  # Trainer would load the backbone alone
            raise UserError("--load_best_model_at_end does not apply to driving: use the run's best_checkpoint")

    @property
    def design(self) -> Design:
        return self.group(Design)

    @property
    def case_weights(self) -> dict[str, float]:
        return {name: getattr(self, f"{name}_weight") for name in CASES}

    def headlines(self) -> dict[str, object]:
        return {"Dataset": ", ".join(listed(self.data_dir) + listed(self.jsonl_path)), "Variant": self.variant}


@dataclass
class InferenceConfig(DrivingData):
    model_name_or_path: str | None = setting(None, "A trained driving model, or a checkpoint of one.")
    output_dir: str | None = setting(None, "By default, a folder named for the command inside the model's.")
    use_cot: bool = setting(False, "Have the model comment before it gives waypoints.")
    by_command: bool = setting(False, "Give the way as a command, where a row has one.")
    max_samples: int = setting(0, "Use a seeded random subset of this many rows; 0 is all.")
    max_new_tokens: int = setting(MAX_REPLY_TOKENS, "Tokens in a reply.")
    batch_size: int = setting(16, "Prompts answered together.")
    num_workers: int = setting(default_workers(), "Processes that read frames.")
    seed: int = setting(0, "For the subset, and for shuffling target points.")
    use_cpu: bool = setting(False, "Run the model on the CPU, even where there are GPUs.")

    def check(self) -> None:
        if not self.model_name_or_path:
            raise UserError("--model_name_or_path is required")
        require_at_least(self, 1, "max_new_tokens", "batch_size")
        require_at_least(self, 0, "max_samples", "num_workers")


@dataclass
class EvaluationConfig(InferenceConfig):
    allow_partial: bool = setting(False, "Give scores that are marked as partial if some rows cannot be read.")


@dataclass
class PredictConfig(InferenceConfig):
    max_samples: int = setting(32, "Draw a seeded random subset of this many rows; 0 is all.")
    question: str | None = setting(None, "Ask this about every row.")
    instruction: str | None = setting(None, "Give this instruction in every row.")
    safety: bool = setting(True, "Let the model refuse an instruction that it finds unsafe.")

    def check(self) -> None:
        if sum(map(bool, (self.question, self.instruction, self.use_cot))) > 1:
            raise UserError("give only one of --question, --instruction and --use_cot")
