"""Memory and disk that a run needs, by arithmetic on the model's shapes. No GPU has checked these figures."""

from dataclasses import dataclass

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.generation.cache import head_size, values_per_token
from open_r1_video.models import lora
from open_r1_video.models.family import Family

_LOSS_CHUNK_BYTES = 2 * 2**28 + 10 * 2**25  # two chunks of fp32 logits, and about ten pieces of one
_RUNTIME_BYTES = 2e9  # the CUDA context, NCCL's buffers and fragmentation


@dataclass(frozen=True)
class Sizes:
    """Numbers of parameters."""

    total: int
    trained: int
    changed: int  # of the plain model, once any adapter is merged

    @classmethod
    def of(cls, family: Family, args: RunConfig) -> "Sizes":
        model = family.skeleton()
        total = sum(p.numel() for p in model.parameters())
        if args.use_peft:
            names = lora.linear_layers(model, family, args.lora_target_modules, not args.freeze_vision)
            shapes = [model.get_submodule(name).weight.shape for name in names]
            return cls(total, sum(args.lora_r * sum(s) for s in shapes), sum(s.numel() for s in shapes))
        trained = sum(p.numel() for n, p in model.named_parameters() if not (args.freeze_vision and family.in_tower(n)))
        return cls(total, trained, trained)


def gpu_bytes(family: Family, args: RunConfig, sizes: Sizes, student: int, teacher: int) -> dict[str, float]:
    """The parts of one GPU's peak, for prompts of these lengths and completions that all run to the limit."""
    ranks, width, section = args.plan.ranks, args.plan.dtype.itemsize, args.plan.zero
    stage = int(section.get("stage", 0)) if section is not None else 0
    total, trained = sizes.total, sizes.trained
    converted = section is None and not args.use_peft and width < 4  # the model itself holds the fp32 masters

    weights: float = total * (4 if converted else width)
    if stage == 3:
        own = 0 if zero.offloads(section or {}, "param") else weights / ranks
        weights = own + width * min(total, float((section or {}).get("stage3_max_live_parameters", 1e9)))
    optimizer = trained * (8 if section is None or width == 4 else 12) / (ranks if stage else 1)
    gradients = trained * 4 / (ranks if stage >= 2 else 1)
    if zero.offloads(section or {}, "optimizer"):
        optimizer, gradients = 0, gradients / 2
    teacher_width = {"ema": 4, "frozen": width}.get(args.workload.teacher, 0)
    # The replica borrows the weights that are already whole, plain and of its type.
    copied = (
        total
        if stage == 3 or converted
        else sizes.changed
        if args.use_peft or teacher_width or args.workload.has_reference
        else 0
    )
    return {
        "weights": weights,
        "gradients": gradients,
        "optimizer": optimizer,
        "rollout copy": copied * width,
        "teacher": trained * teacher_width / ranks,
        "reference": trained * width / ranks if args.workload.has_reference else 0,
        "a step's work": _step_bytes(family, args, student, teacher),
        "runtime": _RUNTIME_BYTES,
    }


def checkpoint_bytes(args: RunConfig, sizes: Sizes) -> float:
    """The model, Adam's two moments, DeepSpeed's own copy of the weights, and an EMA."""
    width, section = args.plan.dtype.itemsize, args.plan.zero
    model = 4 * sizes.trained if args.use_peft else sizes.total * (4 if section is None else width)
    if args.save_only_model:
        return model
    state = sizes.trained * (8 + 4 * (section is not None) + 4 * (args.workload.teacher == "ema"))
    return model + state + (model if section is not None and section.get("stage") != 3 else 0)


def layer_bytes(family: Family, args: RunConfig) -> int:
    """What one layer keeps of one token for the backward pass. Its norms work in fp32 whatever the precision."""
    text, width = family.config.get_text_config(), args.plan.dtype.itemsize
    heads = (text.num_attention_heads + text.num_key_value_heads) * head_size(text)
    return (4 * text.intermediate_size + 6 * text.hidden_size + 3 * heads) * width + (4 * text.hidden_size + heads) * 4


def student_bytes(family: Family, args: RunConfig, tokens: int, recomputed: int) -> float:
    """The peak of a micro-batch's pass, beside weights and their gradients."""
    text, width = family.config.get_text_config(), args.plan.dtype.itemsize
    kept = min(text.num_hidden_layers - recomputed + 1, text.num_hidden_layers) * layer_bytes(family, args)
    head_gradient = 0 if args.use_peft else (4 + width) * text.vocab_size * text.hidden_size
    return tokens * (kept + recomputed * text.hidden_size * width) + head_gradient + _LOSS_CHUNK_BYTES


def _step_bytes(family: Family, args: RunConfig, student: int, teacher: int) -> float:
    """The largest of the step's three phases, and what is held through all of them."""
    text, width = family.config.get_text_config(), args.plan.dtype.itemsize
    batch, completion = args.per_device_train_batch_size * args.num_generations, args.max_completion_length
    rows = -(-args.step_rows // args.plan.ranks) * args.num_generations * args.workload.rollout_steps
    cache = min(args.rollout_batch_size or rows, rows) * (student + completion) * values_per_token(text) * width
    recomputed = text.num_hidden_layers * args.gradient_checkpointing  # `auto` takes only what is left over
    if args.recompute_layers.isdecimal():
        recomputed = min(int(args.recompute_layers), recomputed)
    levels = 1 + len(getattr(family.config.vision_config, "deepstack_visual_indexes", ()))
    held = rows * (student * levels + completion) * text.hidden_size * width  # vision features, the teacher's states
    return held + max(
        cache,
        batch * (teacher + completion) * layer_bytes(family, args) + cache * (args.workload.teacher == "live"),
        student_bytes(family, args, batch * (student + completion), recomputed),
    )
