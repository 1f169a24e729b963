"""Writing the model, for plain transformers to load."""

from pathlib import Path

import torch
from peft import PeftModel
from transformers import ProcessorMixin

from open_r1_video.checkpoint import hub
from open_r1_video.checkpoint.checkpoints import ADAPTER_FOLDER
from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.replica import Replica
from open_r1_video.engine.weights import STUDENT, Weights
from open_r1_video.errors import notify
from open_r1_video.models import lora
from open_r1_video.models.layout import save_whole
from open_r1_video.outputs import apply_umask
from open_r1_video.runs.files import write_config

_LOSS_WORTH_A_NOTE = 0.02
_LOW_RATE = 3e-5


def save_model(folder: Path, weights: Weights, processor: ProcessorMixin, args: RunConfig, checkpoint: bool) -> None:
    """All ranks must call this. With LoRA a checkpoint holds the adapter, and a final save the merged model too."""
    folders, model = [folder], weights.model
    is_lora = isinstance(model, PeftModel)
    if is_lora:
        folders.append(folder if checkpoint else folder / ADAPTER_FOLDER)
        adapter = {
            n: zero.whole(p).cpu().clone() for n, p in model.named_parameters() if p.requires_grad or "lora_" in n
        }
        if args.should_save:
            model.save_pretrained(str(folders[1]), state_dict=adapter, save_embedding_layers=False)
    if not (is_lora and checkpoint):
        if is_lora or zero.stage(args) is not None:
            weights.invalidate(frozen_too=True)
            model = weights.use(STUDENT).model
        state = _merged_state(weights.replica, folders[1], args) if is_lora else None
        if args.should_save:
            hub.set_aside_adapter(folder)
            with zero.unsharded(args):
                # Trainer resumes by the names and shapes in memory, and silently ignores other names.
                save_whole(lora.without_wrapper(model), folder, state, as_published=not checkpoint)
    if args.should_save:
        processor.save_pretrained(folder)
        for each in folders:
            write_config(each, args.recorded())
            apply_umask(each)


def _merged_state(replica: Replica, adapter_folder: Path, args: RunConfig) -> dict[str, torch.Tensor]:
    """The merged layers collect in the host's memory, as the device may have no room for a second copy."""
    state, size, lost_to_nearest, lost = replica.model.state_dict(), 0.0, 0.0, 0.0
    for name, merged in replica.merged_layers(wanted=args.should_save):
        state[name] = merged.weight.cpu()
        size, lost_to_nearest, lost = size + merged.size, lost_to_nearest + merged.lost_to_nearest, lost + merged.lost
    if lost_to_nearest > _LOSS_WORTH_A_NOTE * size:
        advice = " A --learning_rate near 1e-4 suits LoRA." if args.learning_rate < _LOW_RATE else ""
        notify(
            f"LoRA's update is small beside {str(replica.dtype).removeprefix('torch.')}'s spacing: a plain merge would "
            f"round away {lost_to_nearest / size:.0%} of it. The saved model is rounded stochastically, which keeps "
            f"{1 - lost / size:.0%} and adds some noise. For the exact update, load {adapter_folder} without merging, "
            f"or merge it in float32.{advice}"
        )
    return state
