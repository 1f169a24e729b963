"""The plain way, and the oracle for every fast path.

For each row in turn: `generate`, then the teacher, then the student, each on pixels through the processor and the
model's own forward, with full logits and autograd. Of the package it uses only the frames that were chosen.
"""

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessor
from transformers.video_utils import VideoMetadata

from support.plain_losses import plain_loss


def processor_inputs(processor, turns, pixels):
    messages = [
        {
            "role": turn.role,
            "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in turn.parts],
        }
        for turn in turns
    ]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    visuals = [part for turn in turns for part in turn.parts if not isinstance(part, str)]
    images = [pixels[visual][0] for visual in visuals if visual.kind == "image"]
    videos = [visual for visual in visuals if visual.kind == "video"]
    options = {"do_resize": False, "return_tensors": "pt", "add_special_tokens": False}
    if videos:
        options.update(videos=[pixels[video] for video in videos], do_sample_frames=False)
        options["video_metadata"] = [
            VideoMetadata(round(v.duration * 1e6), 1e6, duration=v.duration, frames_indices=[t * 1e6 for t in v.times])
            for v in videos
        ]
    if "InternVL" in type(processor).__name__:  # it cuts and resizes the tiles itself
        del options["do_resize"]
    if "SmolVLM" not in type(processor).__name__:
        return dict(processor(text=[text], images=images or None, **options))
    # Its processor returns images and videos under one key, so that one replaces the other. Take all as tiles.
    inputs = processor(text=[text], images=[images] if images else None, do_image_splitting=False, **options)
    tiles = [torch.from_numpy(pixels[visual]).permute(0, 3, 1, 2) / 127.5 - 1 for visual in visuals]
    return {
        "input_ids": inputs["input_ids"],
        "attention_mask": inputs["attention_mask"],
        **({"pixel_values": torch.cat(tiles)[None]} if tiles else {}),
    }


def placeholders(model):
    return [token for name in ("image_token_id", "video_token_id") if (token := getattr(model.config, name, None))]


def log_probs(logits, model, temperature):
    allowed = torch.ones(logits.shape[-1], dtype=torch.bool)
    allowed[placeholders(model)] = False
    return (logits.double() / temperature).masked_fill(~allowed, -1e9).log_softmax(-1)


class Draw(LogitsProcessor):
    """Leaves `generate` only the token that the row's next random number picks."""

    def __init__(self, model, numbers, temperature):
        self.model, self.numbers, self.temperature = model, iter(numbers), temperature

    def __call__(self, input_ids, scores):
        cumulative = log_probs(scores[0], self.model, self.temperature).exp().cumsum(0).numpy()
        chosen = torch.full_like(scores, -torch.inf)
        chosen[0, np.searchsorted(cumulative, next(self.numbers), side="right")] = 0
        return chosen


@torch.no_grad()
def generate(model, inputs, numbers, temperature=1.0):
    stops = model.generation_config.eos_token_id
    config = GenerationConfig(max_new_tokens=len(numbers), do_sample=False, eos_token_id=stops, use_cache=True)
    output = model.generate(**inputs, generation_config=config, logits_processor=[Draw(model, numbers, temperature)])
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def extended(inputs, text_ids):
    added = torch.tensor([text_ids], dtype=torch.long)
    longer = {**inputs, "input_ids": torch.cat([inputs["input_ids"], added], 1)}
    for name, value in (("attention_mask", 1), ("mm_token_type_ids", 0)):
        if name in inputs:
            longer[name] = torch.cat([inputs[name], torch.full_like(added, value)], 1)
    return longer


def completion_logits(model, inputs, completion):
    return model(**extended(inputs, completion), use_cache=False).logits[0, -len(completion) - 1 : -1]


def completion_log_probs(model, inputs, completion, temperature=1.0):
    return log_probs(completion_logits(model, inputs, completion), model, temperature)


def js_divergence(log_p, log_q):
    log_m = torch.logaddexp(log_p, log_q) - np.log(2)
    return ((log_p.exp() * (log_p - log_m)).sum(-1) + (log_q.exp() * (log_q - log_m)).sum(-1)) / 2


def step(student, teacher, processor, examples, args, step_number):
    """Leaves the gradient in `student`. Returns the loss, and by row id the completion and its divergences."""
    rows, losses = {}, []
    for example in examples:
        seen, shown = (processor_inputs(processor, p.turns, example.pixels) for p in (example.student, example.teacher))
        seed = [args.seed, step_number, example.origin.number, 0]
        numbers = np.random.default_rng(seed).random(args.max_completion_length)
        completion = generate(student, seen, numbers, args.temperature)
        with torch.no_grad():
            log_q = completion_log_probs(teacher, shown, completion, args.temperature)
        log_p = completion_log_probs(student, seen, completion, args.temperature)
        rows[example.origin.id] = completion, js_divergence(log_p, log_q)
        losses.append(plain_loss(log_p, log_q, torch.tensor(completion), args))
    loss = torch.cat(losses).mean()
    loss.backward()
    return loss.item(), rows
