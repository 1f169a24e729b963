"""What a run would do, found without loading weights or writing a file."""

import math
import random
import statistics

from tqdm import tqdm

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.data.workers import WorkerLoader
from open_r1_video.engine import memory, zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.loader import steps_per_epoch
from open_r1_video.errors import UserError
from open_r1_video.models.example_builder import Example, ExampleBuilder, Examples
from open_r1_video.models.family import Family
from open_r1_video.models.loading import load_family

_SKIPS_SHOWN = 10


def dry_run(args: RunConfig, builder: ExampleBuilder, data: SampleSet) -> str:
    chosen = sorted(random.Random(args.seed).sample(range(len(data)), min(args.dry_run_rows or len(data), len(data))))
    loader = WorkerLoader(Examples([data[at] for at in chosen], builder), num_workers=args.dataloader_num_workers)
    first: Example | None = None
    lengths, skips = [], list(data.skipped)
    for [item] in tqdm(loader, "Decoding", unit="row", leave=False, disable=None):
        if isinstance(item, Skip):
            skips.append(item)
        else:
            first = first or item
            lengths.append((len(item.student.ids), len(item.teacher.ids), item.context_truncated))
    if first is None or len(skips) > data.skip_limit(args.max_skipped_ratio):
        failed = len(skips) - len(data.skipped)
        raise UserError(f"{failed} of the {len(chosen)} rows decoded cannot be used, such as {skips[-1]}")
    students, teachers, truncated = zip(*lengths, strict=True)

    sides = 2 if args.workload.teacher else 1
    lines = [f"Warning: {warning}" for warning in data.warnings]
    lines += [f"Skipped {skip}" for skip in skips[:_SKIPS_SHOWN]]
    if len(skips) > _SKIPS_SHOWN:
        lines.append(f"{len(skips) - _SKIPS_SHOWN} more rows are skipped.")
    for side, prompt in (("Student", first.student), ("Teacher", first.teacher))[:sides]:
        lines += ["", f"{side} prompt of {first.origin}:", builder.encode.readable(prompt.ids)]
    lines += ["", f"Prompt lengths in tokens, for {len(lengths)} of {len(data)} rows (--dry_run_rows 0 decodes all):"]
    for side, counts in (("student", students), ("teacher", teachers))[:sides]:
        lines.append(f"  {side}: shortest {min(counts)}, median {statistics.median(counts):.0f}, longest {max(counts)}")
    lines.append(f"  contexts shortened to fit --max_prompt_length {args.max_prompt_length}: {sum(truncated)}")
    lines += ["", _steps(args, len(data)), "", *_memory(args, builder.family, max(students), max(teachers))]
    return "\n".join(lines)


def _steps(args: RunConfig, rows: int) -> str:
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * steps_per_epoch(rows, args))
    return (
        f"Steps: {steps}, of {args.step_rows} rows each (GPUs {args.plan.ranks}, "
        f"batch size {args.per_device_train_batch_size}, accumulation {args.gradient_accumulation_steps})"
    )


def _memory(args: RunConfig, family: Family, student: int, teacher: int) -> list[str]:
    sizes, section = memory.Sizes.of(family, args), args.plan.zero
    parts = memory.gpu_bytes(family, args, sizes, student, teacher)
    if path := args.workload.teacher_model_path:
        external = load_family(path, needs_weights=False)
        parts["teacher"] = sum(p.numel() for p in external.skeleton().parameters()) * args.plan.dtype.itemsize
    setup = "no DeepSpeed" if section is None else f"ZeRO-{section.get('stage', 0)}"
    lines = [
        f"Estimated memory per GPU: {sum(parts.values()) / 1e9:.1f} GB ({setup}, GPUs {args.plan.ranks}, "
        f"{str(args.plan.dtype).removeprefix('torch.')}, {sizes.trained:,} of {sizes.total:,} parameters trained)",
        *(f"  {name}: {size / 1e9:.1f} GB" for name, size in parts.items()),
    ]
    if zero.offloads(section or {}, "optimizer"):
        lines.append(f"Estimated host memory for the optimizer, on all nodes: {16 * sizes.trained / 1e9:.1f} GB")
    return [*lines, f"Estimated size of one checkpoint: {memory.checkpoint_bytes(args, sizes) / 1e9:.1f} GB"]
