"""The runs that the release made and the tests repeat. Their paths start at the unpacked archive."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import yaml

from open_r1_video.__main__ import main
from open_r1_video.driving.data import load_scenes
from open_r1_video.driving.model import DrivingModel

ARCHIVE = Path(__file__).with_name("stored.tar.xz")
RUN_FILES = Path(__file__).with_name("run_files.yaml")
SAVED_STEP, LAST_STEP = 3, 5

_COMMON = {
    "model_name_or_path": "model",
    "jsonl_path": "data/rows.jsonl",
    "seed": 1,
    "use_cpu": True,
    "bf16": False,
    "attn_implementation": "sdpa",
    "min_pixels": 64,
    "max_completion_length": 6,
    "prompt_template": "{question}",
    "rows_per_step": 2,
    "per_device_train_batch_size": 1,
    "max_steps": LAST_STEP,
    "save_steps": SAVED_STEP,
    "learning_rate": 0.02,
    "warmup_steps": 0,
    # With the usual epsilon, Adam turns a gradient that is only rounding error into a whole step.
    "adam_epsilon": 0.01,
    "dataloader_num_workers": 0,
    "report_to": "none",
    "disable_tqdm": True,
}
_EVALUATED = {"eval_jsonl_path": "data/held_out.jsonl", "eval_steps": SAVED_STEP}
_EMA = {"teacher": "ema", "teacher_ema_rate": 0.3, "include_temporal_video": True, "temporal_frames_count": 2}
_DRIVING = {"jsonl_path": "data/scenes.jsonl", "eval_jsonl_path": "data/scenes.jsonl", "max_eval_samples": 2}

# The output folder, its command, and its settings. The saved step falls between GRPO's two iterations, and
# between the two steps that share a draw of rollouts.
TRAINING = {
    "ema": ("sdpo", _COMMON | _EMA | _EVALUATED),
    "lora": ("sdpo", _COMMON | {"teacher": "frozen", "use_peft": True, "lora_r": 2, "lora_alpha": 8}),
    "drawn_ahead": ("sdpo", _COMMON | {"steps_per_generation": 2}),
    "grpo": (
        "grpo",
        _COMMON | _EVALUATED | {"num_generations": 3, "num_iterations": 2, "reward_funcs": "data/reward.py:letters"},
    ),
    "sft": ("sft", _COMMON | _EVALUATED | {"max_completion_length": 100}),
    "driving": ("drive train", _COMMON | _EVALUATED | _DRIVING | {"save_strategy": "no"}),
}
del TRAINING["driving"][1]["prompt_template"]  # the stored runs recorded it, but it had no effect and is refused now
ZERO3 = _COMMON | _EMA | {"deepspeed": "data/zero3.json"}

_DRIVEN = {"model_name_or_path": "driving", "jsonl_path": "data/scenes.jsonl", "max_new_tokens": 6, "num_workers": 0}
_ASKED = ("model_name_or_path", "jsonl_path", "bf16", "attn_implementation", "min_pixels")
INFERENCE = {
    "evaluation": (
        "evaluate",
        {name: _COMMON[name] for name in _ASKED}
        | {"max_completion_length": 6, "dataloader_num_workers": 0, "max_skipped_ratio": 0.1},
    ),
    "driving_evaluation": ("drive evaluate", _DRIVEN | {"max_samples": 2}),
    "driving_predictions": ("drive predict", _DRIVEN | {"max_samples": 2, "use_cot": True}),
}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def run(command, folder, **settings):
    """`open-r1-video COMMAND`, in this process."""
    with (
        contextlib.chdir(folder),
        mock.patch.object(sys, "argv", ["open-r1-video", *command.split(), *flags(settings)]),
    ):
        main()


def run_on_two_ranks(command, folder, **settings):
    """Start the ranks as a launcher would. A real one would import torch twice more."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    words = [sys.executable, "-m", "open_r1_video", command, *flags(settings)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            ranks.append(subprocess.Popen(words, cwd=folder, env={**shared, "RANK": rank, "LOCAL_RANK": rank}))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]


def predict_in_python(folder):
    """The driving model's predictions for two scenes, as docs/driving.md gets them."""
    model = DrivingModel.from_pretrained(folder / "driving", torch.float32)
    scenes = [item.read() for item in load_scenes(None, str(folder / "data/scenes.jsonl"), labelled=False).samples]
    return [
        {"text": text, "route": route.tolist(), "waypoints": waypoints.tolist()}
        for text, route, waypoints in model.predict(scenes[:2], use_cot=True)
    ]


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def keys_in(file):
    """The keys of all of a file's records. Those of the records in a list are given as `list.key`."""
    records = read_lines(file) if file.suffix == ".jsonl" else [yaml.safe_load(file.read_bytes())]
    found = set()
    for key, value in (pair for record in records for pair in record.items()):
        inner = [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
        found |= {key, *(f"{key}.{name}" for each in inner for name in each)}
    return found
