"""The plain way: `generate`, the teacher and the student in turn for each micro-batch, on pixels, with full logits."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from support.three_pass import js_divergence, placeholders, processor_inputs
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from open_r1_video.models.example_builder import Examples
from open_r1_video.models.loading import choose_attention, load_family, load_model
from open_r1_video.trainer import SDPOTrainer
from race.meter import Meter
from race.ours import settings

Inputs = dict[str, torch.Tensor]


def batched(processor: Any, prompts: Sequence[Any], examples: Sequence[Any], device: torch.device) -> Inputs:
    rows = [processor_inputs(processor, p.turns, each.pixels) for p, each in zip(prompts, examples, strict=True)]
    inputs = {}
    for name in rows[0]:
        if name in ("input_ids", "attention_mask", "mm_token_type_ids"):
            inputs[name] = pad_sequence([row[name][0] for row in rows], batch_first=True, padding_side="left")
        else:
            inputs[name] = torch.cat([row[name] for row in rows])
    return {name: value.to(device) for name, value in inputs.items()}


def log_probs(model: Any, inputs: Inputs, ids: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    added = {"input_ids": ids, "attention_mask": live.long(), "mm_token_type_ids": torch.zeros_like(ids)}
    longer = {**inputs, **{name: torch.cat([inputs[name], value], 1) for name, value in added.items()}}
    logits = model(**longer, use_cache=False).logits[:, -ids.shape[1] - 1 : -1][live].float()
    return logits.index_fill(-1, ids.new_tensor(placeholders(model)), -1e9).log_softmax(-1)


def micro_step(model: Any, processor: Any, examples: Sequence[Any], limit: int, meter: Meter) -> tuple[float, Any]:
    """Adds the summed divergence's gradient. Returns that sum, and the completions."""
    with meter.timing("data"):
        seen = batched(processor, [each.student for each in examples], examples, model.device)
        shown = batched(processor, [each.teacher for each in examples], examples, model.device)
    with meter.timing("rollout"):
        output = model.eval().generate(**seen, max_new_tokens=limit, suppress_tokens=placeholders(model))
        ids = output[:, seen["input_ids"].shape[1] :]
        stops = torch.isin(ids, ids.new_tensor(model.generation_config.eos_token_id)).long()
        live = stops.cumsum(1) - stops == 0
    with meter.timing("teacher"), torch.no_grad():
        log_q = log_probs(model, shown, ids, live)
    with meter.timing("student"):
        loss = js_divergence(log_probs(model.train(), seen, ids, live), log_q).sum()
        loss.backward()
    for name, mask in (("prompt", seen["attention_mask"]), ("shown", shown["attention_mask"]), ("completion", live)):
        meter.step[name] += mask.sum().item()
    return loss.item(), [row[own].tolist() for row, own in zip(ids, live, strict=True)]


def main(job: dict[str, Any]) -> None:
    args, name, meter = settings(job), f"{job['folder']}/model", Meter()
    family, attention = load_family(name), choose_attention("flash_attention_2", args.device, args.compute_dtype)
    model = load_model(name, args.compute_dtype, attention).to(args.device)  # no fp32 masters: that favours it
    model.model.visual.requires_grad_(False)
    if job["checkpointing"]:
        model.activation_checkpointing_enable()
        model.disable_input_require_grads()  # or the frozen tower would get a backward pass
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.learning_rate, fused=True)
    examples = Examples(SDPOTrainer.load_data(args)[0].samples, SDPOTrainer.make_builder(args, family))
    batches = iter(DataLoader(examples, job["batch"], collate_fn=list, num_workers=args.dataloader_num_workers))
    meter.on_train_begin(optimizer=optimizer)
    for _ in range(job["steps"]):
        for _ in range(job["rows"] // job["batch"]):
            with meter.timing("data"):
                batch = next(batches)
            micro_step(model, family.processor, batch, job["completion"], meter)
        for parameter in trained:
            parameter.grad /= meter.step["completion"]
        torch.nn.utils.clip_grad_norm_(trained, args.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        meter.on_step_end()
    meter.save(job)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
