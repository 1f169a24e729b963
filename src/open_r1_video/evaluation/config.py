"""evaluate.py's settings."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from open_r1_video.config_files import read_yaml
from open_r1_video.errors import UserError, require_at_least, require_one_of
from open_r1_video.runs.files import CONFIG_FILE
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.data import DataConfig
from open_r1_video.settings.fields import default_workers, listed, setting, several
from open_r1_video.settings.model import require_known_attention
from open_r1_video.settings.prompts import PromptConfig

DIRECT_TEMPLATE = "{question}\n\nGive only your final answer, without explanation, inside <answer> </answer> tags."


@dataclass
class EvaluateConfig(TeacherContextConfig, PromptConfig, DataConfig):
    model_name_or_path: str = setting(
        "", "A model's folder or Hub id, a LoRA adapter's folder, or a served model's name."
    )
    output_dir: str = setting("output/evaluate", "Where predictions.jsonl and summary.json go.")
    mode: str = setting("thinking", "thinking, or direct for the answer alone.")
    force_answer: bool = setting(False, "Close a thought that has no answer yet, and ask for one.")
    teacher_gap: bool = setting(False, "Also score the model with the teacher's context, and with each section alone.")
    teacher_context_field: str = setting("teacher_context", "The field that holds a prebuilt context.")
    predictions: str | None = setting(None, "Grade these lines of id and response, without a model or videos.")
    compare: str | None = several("Another run's folder or predictions to compare with; or two, and nothing is run.")
    api_base: str | None = setting(None, "An OpenAI-compatible server, such as http://localhost:8000/v1.")
    api_timeout: float = setting(600.0, "Seconds to wait for one reply from the server.")
    max_eval_samples: int | None = setting(None, "Evaluate a seeded random subset of this many rows.")
    seed: int = setting(42, "Chooses that subset. Replies are greedy.")
    per_device_eval_batch_size: int = setting(16, "Replies generated together, or requests in flight.")
    max_skipped_ratio: float = setting(0.1, "Fail when more than this share of the rows, and more than 3, is skipped.")
    bf16: bool = setting(True, "Compute in bf16 where the hardware can.")
    attn_implementation: str = setting("flash_attention_2", "Where flash_attention_2 cannot run, sdpa is used.")
    dataloader_num_workers: int = setting(default_workers(), "Processes that decode video.")
    local_rank: int = setting(-1, "Passed by the deepspeed launcher.")

    def check(self) -> None:
        require_one_of(self, "mode", ("thinking", "direct"))
        require_at_least(self, 1, "per_device_eval_batch_size", "max_eval_samples", "api_timeout")
        require_at_least(self, 0, "max_skipped_ratio", "dataloader_num_workers")
        require_known_attention(self.attn_implementation)
        if len(listed(self.compare)) > 2 or (self.only_compares and (self.model_name_or_path or self.predictions)):
            raise UserError("--compare takes one run to compare this one with, or two runs and no model")
        if self.only_compares:
            return
        if not self.jsonl_path:
            raise UserError("--jsonl_path is required")
        if self.predictions:
            if used := [name for name in ("teacher_gap", "force_answer", "api_base") if getattr(self, name)]:
                raise UserError(f"--{used[0]} needs a model, and --predictions uses none")
        elif not self.model_name_or_path and not self.api_base:
            raise UserError("--model_name_or_path is required")
        if self.api_base and not self.api_base.startswith(("http://", "https://")):
            raise UserError(f"--api_base must start with http:// or https://, not {self.api_base!r}")
        if self.api_base and self.completion_prefix:
            raise UserError("--completion_prefix cannot be sent to a server")

    @property
    def only_compares(self) -> bool:
        return len(listed(self.compare)) == 2

    @classmethod
    def of(cls, given: dict[str, Any]) -> "EvaluateConfig":
        """Over the prompt settings of the run that saved the model, if one of ours did."""
        model = given.get("model_name_or_path")
        file = Path(model or "", CONFIG_FILE)
        recorded = read_yaml(file) if model and file.is_file() else {}
        names = [each.name for kind in (PromptConfig, TeacherContextConfig) for each in fields(kind)]
        names = [name for name in names if not name.startswith("frame_cache")]  # that was the training machine's
        settings = {name: recorded[name] for name in (*names, "teacher_context_field") if name in recorded}
        if given.get("mode") == "direct":
            settings.update(prompt_template=DIRECT_TEMPLATE, completion_prefix=None)
        return cls(**{**settings, **given})
