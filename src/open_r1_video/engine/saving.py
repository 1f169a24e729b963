"""Writing the model, for plain transformers to load."""

from pathlib import Path

from peft import PeftModel
from transformers import ProcessorMixin

from open_r1_video.engine import hub, zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.checkpoints import ADAPTER_FOLDER
from open_r1_video.engine.weights import STUDENT, Weights
from open_r1_video.runs.files import write_config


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
        if args.should_save:
            hub.set_aside_adapter(folder)
            with zero.unsharded(args):
                # Trainer resumes by the names in memory, and silently ignores a checkpoint's older ones.
                model.save_pretrained(str(folder), save_original_format=not checkpoint)
    if args.should_save:
        processor.save_pretrained(folder)
        for each in folders:
            write_config(each, args.recorded())
