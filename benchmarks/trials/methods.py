"""A method that a study compares, and the settings that give each the same number of replies in a step."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from open_r1_video.trainer import GRPOTrainer, SDPOTrainer, SFTTrainer

TRAINERS = {"sdpo": SDPOTrainer, "grpo": GRPOTrainer, "sft": SFTTrainer}


class Method(NamedTuple):
    label: str
    trainer: str
    settings: dict[str, Any]  # these name the `teacher`, if the method has one
    rows: str = "train"  # which of the study's files it trains on
    rate_of: str | None = None  # an ablation keeps this method's learning rate
    imitates: str | None = None  # SFT's targets are the greedy replies of this method's teacher
    one_seed: bool = False


def settings_for(method: Method, shared: Mapping[str, Any], replies: int, group: int) -> dict[str, Any]:
    """Those of `shared` that its trainer knows. A micro-batch, too, holds as many replies for each."""
    kind = TRAINERS[method.trainer].config_class
    known = {each.name for each in dataclasses.fields(kind)} - set(kind.unused_settings)
    each_row = group if method.trainer == "grpo" else 1
    return {
        **{name: value for name, value in shared.items() if name in known},
        **method.settings,
        "num_generations": each_row,
        "rows_per_step": replies // each_row,
        "per_device_train_batch_size": max(shared.get("per_device_train_batch_size", group) // each_row, 1),
    }


def as_dialogue(row: Mapping[str, Any], reply: str) -> dict[str, Any]:
    """A row from which SFT learns exactly `reply`."""
    messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": reply}]
    return {**{key: row[key] for key in ("id", "video", "image") if key in row}, "messages": messages}
