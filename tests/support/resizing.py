"""Launches on changing numbers of ranks."""

import json
from pathlib import Path
from unittest import mock

import torch
from release import runs as released
from transformers import TrainerCallback

from open_r1_video.engine import zero
from open_r1_video.errors import UserError
from support.clips import unlike_rows
from support.forked import on_ranks
from support.ranks import as_plain
from support.runs import StopAt, make_trainer


def launch_in_turn(launches):
    """Each launch is a number of ranks, and a list of the keyword arguments of `leg` or, with a `command`, of that."""
    for ranks, cases in as_plain(launches):
        on_ranks(ranks, run_legs, cases)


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


def run_legs(cases):
    for case in cases:
        (released.run if "command" in case else leg)(**case)
