"""Random sequences of what happens to a run: train, kill, preempt, change a flag, move, tidy, resume."""

import contextlib
import json
import random
import shutil
from unittest import mock

import pytest
import torch
import yaml
from support.clips import write_rows
from support.runs import SETTINGS, SignalAt, flags, metrics

from open_r1_video import sdpo
from open_r1_video.checkpoint import checkpoints
from open_r1_video.checkpoint.checkpointer import Checkpointer
from open_r1_video.engine.trainer import VideoTrainer
from open_r1_video.errors import UserError

ROWS = [{"question": f"What is {at} + 1?", "answer": str(at + 1)} for at in range(5)]
FIRST = SETTINGS | {"optim": "adamw_torch", "learning_rate": 0.01, "max_completion_length": 2, "teacher": "ema"}
FIRST |= {"max_steps": 8, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "log_rollouts": 0}
CHANGES = {
    "learning_rate": [0.02, 0.005],
    "weight_decay": [0.0, 0.1],
    "adam_beta1": [0.5, 0.9],
    "temperature": [0.7, 1.0],
    "save_steps": [1, 2, 3],
    "save_total_limit": [1, 3],
    "max_steps": [10, 14],
    "per_device_train_batch_size": [1],  # refused, as it halves the step
    "optim": ["sgd"],
    "use_peft": [True],
}


class Killed(BaseException):
    pass


def kill_at_call(owner, name, number):
    real, calls = getattr(owner, name), iter(range(1, 10**6))

    def wrapper(*arguments, **options):
        if next(calls) == number:
            raise Killed
        return real(*arguments, **options)

    return mock.patch.object(owner, name, wrapper)


def preempt_after(steps):
    real = VideoTrainer.train

    def train(trainer):
        newest = checkpoints.newest_whole(trainer.args.output_dir)
        trainer.add_callback(SignalAt(steps + (step_of(newest) if newest else 0)))
        return real(trainer)

    return mock.patch.object(VideoTrainer, "train", train)


def step_of(folder):
    return int(folder.name.rpartition("-")[2])


def whole_steps(run):
    return [step_of(path) for path in checkpoints.all_checkpoints(run) if checkpoints.read_manifest(path)]


def assert_recorded_settings_were_used(run, folder):
    """Against the optimizer's own state, and the rate that the step logged."""
    settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    group = torch.load(folder / "optimizer.pt")["param_groups"][0]
    [line] = [line for line in metrics(run) if line["step"] == step_of(folder)]
    used = {
        "learning_rate": line["learning_rate"],
        "weight_decay": group["weight_decay"],
        "adam_beta1": group["betas"][0],
    }
    used["save_steps"] = json.loads((folder / "trainer_state.json").read_bytes())["save_steps"]
    assert used == {name: settings[name] for name in used}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 12))])
def test_no_finished_checkpoint_is_lost_and_no_unused_setting_is_recorded(tiny, tmp_path, seed):
    rng, run, tidied, starts = random.Random(seed), tmp_path / "run", [], 0
    settings = FIRST | {"model_name_or_path": tiny(), "jsonl_path": write_rows(tmp_path / "rows.jsonl", ROWS)}
    for day in range(10):
        whole = whole_steps(run)
        if whole and rng.random() < 0.3:
            run = shutil.move(run, tmp_path / f"moved {day}")
        if len(whole) > 1 and rng.random() < 0.4:
            folder = checkpoints.folder_for(run, rng.choice(whole))
            (folder / rng.choice(["optimizer.pt", "checkpoint.json", "scheduler.pt"])).unlink()
            tidied.append((folder / "model.safetensors").read_bytes())
        change = (
            {name: rng.choice(CHANGES[name]) for name in rng.sample(sorted(CHANGES), rng.randrange(3))} if whole else {}
        )
        mishap = rng.choice(
            [
                preempt_after(rng.randint(1, 2)),
                kill_at_call(VideoTrainer, "get_batch_samples", rng.randint(1, 3)),
                kill_at_call(Checkpointer, "_finish", rng.randint(1, 2)),  # in a save
                kill_at_call(checkpoints, "remove", 1),  # in the deletion after it
            ]
            if day < 9
            else [contextlib.nullcontext()]
        )
        whole, config = whole_steps(run), (run / "config.yaml").read_bytes() if run.exists() else None
        try:
            with mishap, contextlib.suppress(Killed, SystemExit):
                sdpo.main(flags(**settings | change, output_dir=run, resume_from_checkpoint="auto"))
        except UserError as refusal:
            assert change, refusal
            assert "was saved with" in str(refusal) or "nothing would be trained" in str(refusal)
            assert (whole_steps(run), (run / "config.yaml").read_bytes()) == (whole, config)
            continue
        settings, starts = settings | change, starts + 1

        now = whole_steps(run)
        newest = sorted({*whole, *now})[-settings["save_total_limit"] :]
        assert set(newest) <= set(now), "a checkpoint within the limit is gone"
        kept = [file.read_bytes() for file in run.glob("*checkpoint-*/model.safetensors")]
        assert all(weights in kept for weights in tidied)
        for step in now:
            assert_recorded_settings_were_used(run, checkpoints.folder_for(run, step))
    assert starts >= 3
    resumed = flags(resume_from_checkpoint=run, max_steps=15)
    sdpo.main(resumed)
    assert [line["step"] for line in metrics(run)] == list(range(1, 16))
