"""Running out of memory or disk, as messages that say what to do."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError

from open_r1_video.engine import zero
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError, one_line
from open_r1_video.runs.files import nearest_existing

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED")


@contextlib.contextmanager
def explaining_out_of_memory(args: RunConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise UserError(
            f"out of memory. These would help: {'; '.join(_remedies(args))}. --dry_run true estimates what a choice "
            f"needs. ({one_line(error)[:300]})"
        ) from error


@contextlib.contextmanager
def explaining_failed_write(folder: Path, only_if_full: bool = False) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if only_if_full and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # torch.save reports a full disk as a RuntimeError from its zip writer.
        if isinstance(error, RuntimeError) and "inline_container" not in str(error):
            raise
        free = shutil.disk_usage(nearest_existing(folder.resolve())).free
        raise UserError(
            f"cannot write {folder}, with {free / 1e9:.1f} GB free on its disk: {one_line(error)}. Earlier checkpoints "
            "are whole; make room, or check your quota, and go on with --resume_from_checkpoint auto"
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def _remedies(args: RunConfig) -> list[str]:
    """Those that leave the result unchanged come first."""
    rollouts = (
        args.rollout_batch_size
        or -(-args.step_rows // args.world_size) * args.num_generations * args.workload.rollout_steps
    )
    offloaded = zero.offloads(args.plan.zero or {}, "optimizer")
    options = {
        f"--per_device_train_batch_size below {args.per_device_train_batch_size}": args.per_device_train_batch_size > 1,
        f"--rollout_batch_size below {rollouts}": rollouts > 1,
        "--recompute_layers all": args.recompute_layers != "all",
        "--gradient_checkpointing true": not args.gradient_checkpointing,
        "--deepspeed zero3 on more GPUs": zero.stage(args) != 3,
        "--deepspeed zero3_offload": not offloaded and not args.use_peft,
        "--use_peft true": not args.use_peft,
        "--freeze_vision true": not args.freeze_vision,
        f"--max_video_tokens below {args.max_video_tokens}": True,
        f"--max_prompt_length below {args.max_prompt_length}": True,
        f"--max_completion_length below {args.max_completion_length}": True,
    }
    return [remedy for remedy, applies in options.items() if applies]
