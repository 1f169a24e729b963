"""Launches on changing numbers of ranks. One process imports the libraries, and forks every launch's ranks."""

import json
import multiprocessing
import os
import sys
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
from release import runs as released
from transformers import TrainerCallback

from open_r1_video.engine import zero
from open_r1_video.errors import UserError
from support.clips import ROOT, unlike_rows
from support.runs import StopAt, free_port, make_trainer, run


def launch_in_turn(launches, folder):
    """Each launch is a number of ranks, and a list of the keyword arguments of `leg` or, with a `command`, of that."""
    file = Path(folder, "launches.json")
    file.write_text(json.dumps(launches, default=str))
    run([sys.executable, "-m", "support.resizing", file], {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/src"}, timeout=800)


class Snapshots(TrainerCallback):
    """Saves all that trains, whole, as DeepSpeed's own accessors give it, when a launch begins and ends."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        if state.global_step:
            self.save(args, model, f"resumed-{state.global_step}.pt")

    def on_train_end(self, args, state, control, model, optimizer, **kwargs):
        if zero.stage(args) == 2:  # after a first step, DeepSpeed's accessors know only the first group's moments
            optimizer.optimizer._relink_hp_params_optimizer_state()
        self.save(args, model, f"stopped-{state.global_step}.pt")

    def save(self, args, model, file):
        from deepspeed.utils import safe_get_full_optimizer_state

        found = {}
        for name, parameter in model.named_parameters():
            found[name] = zero.whole(parameter).clone()
            if parameter.requires_grad:
                found[f"{name} in fp32"] = zero.master(parameter).clone()
                for key in ("exp_avg", "exp_avg_sq"):
                    found[f"{name} {key}"] = safe_get_full_optimizer_state(parameter, key)
        if args.should_save:
            torch.save(found, Path(args.output_dir, file))


def leg(output, model, media, stop_at=None, **settings):
    """Go on with the run in `output`, to step `stop_at` or to its end."""
    with mock.patch("open_r1_video.engine.plan.supports_bf16", return_value=True):
        extras = {"callbacks": [StopAt(stop_at), Snapshots()]}
        trainer = make_trainer(model, unlike_rows(), media, output, extras=extras, **settings)
    try:
        trainer.train("auto")
    except UserError as error:
        Path(output, "refusal.txt").write_text(str(error))
        return
    if not stop_at:
        trainer.save_model()
    if trainer.is_world_process_zero():
        optimizer = trainer.model_wrapped.optimizer
        backend = optimizer.dp_process_group._get_backend(torch.device("cpu"))
        facts = {"timeout": backend.options._timeout.seconds, "sums in": str(optimizer.gradient_accumulation_dtype)}
        Path(output, "facts.json").write_text(json.dumps(facts))


def one_rank(rank, ranks, port, cases):
    sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in sizes.items()}, MASTER_ADDR="127.0.0.1")
    for case in cases:
        (released.run if "command" in case else leg)(**case)


if __name__ == "__main__":
    zero.keep_to_cpu()
    import deepspeed  # noqa: F401

    fork = multiprocessing.get_context("fork")
    for ranks, cases in json.loads(Path(sys.argv[1]).read_text()):
        port = free_port()
        running = [fork.Process(target=one_rank, args=(rank, ranks, port, cases)) for rank in range(ranks)]
        for process in running:
            process.start()
        while running:
            wait([process.sentinel for process in running])
            if any(process.exitcode for process in running):
                for process in running:
                    process.kill()
                sys.exit(f"the launch on {ranks} ranks failed")
            running = [process for process in running if process.exitcode is None]
