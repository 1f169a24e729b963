"""Short training runs, in this process or as the real commands."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from open_r1_video.data.formats.files import read_lines
from open_r1_video.driving.config import DrivingConfig
from open_r1_video.driving.trainer import DrivingTrainer
from open_r1_video.engine import step
from open_r1_video.trainer import GRPOTrainer, SDPOTrainer, SFTTrainer
from support.clips import ROOT
from support.sampling import replace_sampler

SDPO = str(ROOT / "src/open_r1_video/sdpo.py")
# SGD, as Adam would hide a gradient of the wrong scale.
SETTINGS = {
    "bf16": False,
    "use_cpu": True,
    "attn_implementation": "sdpa",
    "optim": "sgd",
    "learning_rate": 0.5,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_completion_length": 12,
    "prompt_template": "{question}",
    "temporal_frames_count": 2,
    "point_frames_count": 1,
    "report_to": "none",
    "save_strategy": "no",
    "dataloader_num_workers": 0,
    "disable_tqdm": True,
}
SFT_SETTINGS = {name: value for name, value in SETTINGS.items() if "frames" not in name} | {
    "max_completion_length": 200
}
DRIVE_SETTINGS = SFT_SETTINGS | {"max_completion_length": 6, "learning_rate": 0.01, "lora_dropout": 0}
del DRIVE_SETTINGS["prompt_template"]


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_training_stop = True


class SignalAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            os.kill(os.getpid(), signal.SIGUSR1)


def make_trainer(model, rows, media, output, *, method="sdpo", extras=None, **settings):
    if method == "drive":
        args = DrivingConfig(output_dir=str(output), **{**DRIVE_SETTINGS, **settings})
        return DrivingTrainer(model, args=args, train_dataset=rows, image_base_dir=media, **(extras or {}))
    kind = {"sdpo": SDPOTrainer, "grpo": GRPOTrainer, "sft": SFTTrainer}[method]
    args = kind.config_class(output_dir=str(output), **{**(SFT_SETTINGS if method == "sft" else SETTINGS), **settings})
    return kind(model, args=args, train_dataset=rows, video_base_dir=media, **(extras or {}))


def train(*arguments, resume=None, **settings):
    trainer = make_trainer(*arguments, **settings)
    trainer.train(resume)
    return trainer


def any_teacher():
    """Lets SDPO start although its teacher sees nothing more than the student."""
    return mock.patch.object(SDPOTrainer, "check_rows")


def scripted_replies(replies):
    """A step's rollouts are these, in turn."""

    def roll_out(model, family, prompts, *arguments, **options):
        return [family.tokenizer.encode(reply) for reply, _ in zip(replies, prompts, strict=True)]

    return replace_sampler(step, roll_out)


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def saved_weights(folder):
    files = sorted(Path(folder).glob("model*.safetensors"))
    assert files, f"{folder} has no weights"
    return {name: value for file in files for name, value in load_file(file).items()}


def assert_same_weights(got, expected, tolerance=2e-6):
    assert got.keys() == expected.keys()
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=0)


def largest_change(before, after):
    return max((after[name].float() - before[name].float()).abs().max().item() for name in before)


def metrics(folder):
    return read_lines(Path(folder, "metrics.jsonl"))


def rollouts(folder):
    return read_lines(Path(folder, "rollouts.jsonl"))


def skipped(folder):
    return read_lines(Path(folder, "skipped.jsonl"))


def flags(**settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def deepspeed_command(ranks=2):
    """The `deepspeed` command, as a module: its script is not always installed beside Python."""
    return [
        sys.executable,
        "-m",
        "deepspeed.launcher.runner",
        "--num_gpus",
        str(ranks),
        "--master_port",
        str(free_port()),
    ]


@contextlib.contextmanager
def started(command, env=None, cwd=ROOT):
    """A command in a process group of its own, none of which outlives the block."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **(env or {})}
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command, env=None, cwd=ROOT, succeeds=True, timeout=400):
    with started(command, env, cwd) as process:
        out, err = process.communicate(timeout=timeout)
    assert (process.returncode == 0) == succeeds, f"exit code {process.returncode}\n{out[-3000:]}\n{err[-6000:]}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)
