"""Loading a ZeRO checkpoint that was saved on another number of ranks, or under the other of ZeRO-2 and ZeRO-3.

Each rank maps the saved shards into memory and copies out the part that is now its own. Nothing is written.
DeepSpeed's universal checkpoints would first convert all shards on disk, which for an 8B is 100 GB more.
"""

import contextlib
import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from open_r1_video.engine import zero
from open_r1_video.errors import UserError, notify

STAGES = (2, 3)  # those whose layout is known here
Engine = Any  # a `DeepSpeedEngine`, which has no types
State = dict[str, Any]  # one of DeepSpeed's state dicts
Shapes = Sequence[Mapping[str, torch.Size]]  # the parameters in each of the optimizer's flat buffers, in order


class _Piece(NamedTuple):
    """The elements `start` to `stop` of a flattened parameter, which lie at `offset` in one of a rank's buffers."""

    name: str
    start: int
    stop: int
    buffer: int
    offset: int

    def part(self, flat: Tensor, start: int, stop: int) -> Tensor:
        return flat[self.offset + start - self.start : self.offset + stop - self.start]


@dataclass(frozen=True)
class _Shard:
    """One rank's optimizer: flat buffers of fp32 weights, and for each of them Adam's moments, laid out alike."""

    state: State
    shapes: Shapes
    rank: int
    ranks: int

    @property
    def stage(self) -> int:
        return int(self.state["zero_stage"])

    @property
    def weights(self) -> list[Tensor]:
        return self.state["fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"]

    @property
    def optimizer(self) -> State:
        return self.state["optimizer_state_dict" if self.stage == 3 else "base_optimizer_state"]

    def size(self, buffer: int) -> int:
        """With its padding, which ZeRO-2 saves for the moments but not for the weights."""
        return len(self.weights[buffer]) + (0 if self.stage == 3 else self.state["group_paddings"][buffer])

    def pieces(self) -> Iterator[_Piece]:
        """ZeRO-3 splits each parameter evenly over the ranks. ZeRO-2 joins a group's parameters, and splits that."""
        for buffer, shapes in enumerate(self.shapes):
            offset = 0 if self.stage == 3 else -self.rank * self.size(buffer)
            for at, (name, shape) in enumerate(shapes.items()):
                if self.stage == 3:
                    share = math.ceil(shape.numel() / self.ranks)
                    yield _Piece(name, self.rank * share, min((self.rank + 1) * share, shape.numel()), buffer, offset)
                    offset += share
                else:
                    stop = min(self.size(buffer) - offset, shape.numel())
                    yield _Piece(name, max(-offset, 0), stop, buffer, max(offset, 0))
                    offset += shape.numel() + self.state["param_alignment_paddings"][buffer][at]


@contextlib.contextmanager
def from_any_ranks(stage: int | None) -> Iterator[None]:
    """Around `Trainer.train`, which builds the engine and loads into it: when it resumes, and for the best model."""
    if stage not in STAGES:
        yield
        return
    from deepspeed import DeepSpeedEngine

    plain = DeepSpeedEngine.load_checkpoint

    def load_checkpoint(engine: Engine, load_dir: str, **options: object) -> tuple[str | None, State | None]:
        folder = Path(load_dir, Path(load_dir, "latest").read_text(encoding="utf-8").strip())
        config, ranks = _read(_files(folder, "model")[0])["ds_config"], len(_files(folder, "optim"))
        saved_stage = int(config["zero_optimization"]["stage"])
        if _optimizer_name(config) != _optimizer_name(engine.config):
            raise UserError(
                f"{load_dir} was saved with {_optimizer_name(config)}, and this run has "
                f"{_optimizer_name(engine.config)}. Resume with a --deepspeed that agrees with the first"
            )
        if (saved_stage, ranks) == (stage, dist.get_world_size()):
            return plain(engine, load_dir, **options)
        notify(f"Resharding {load_dir} from ZeRO-{saved_stage} on {ranks} to ZeRO-{stage} on {dist.get_world_size()}.")
        load(engine, folder)
        return str(folder), {}

    DeepSpeedEngine.load_checkpoint = load_checkpoint
    try:
        yield
    finally:
        DeepSpeedEngine.load_checkpoint = plain


@torch.no_grad()
def load(engine: Engine, folder: Path) -> None:
    """All that `engine.load_checkpoint` restores, from a checkpoint's `global_stepN` folder. All ranks must call it."""
    models, optimizers = ([_read(file) for file in _files(folder, kind)] for kind in ("model", "optim"))
    common, optimizer, is_stage_3 = models[0], engine.optimizer, engine.zero_optimization_partition_weights()
    saved = [
        _Shard(file["optimizer_state_dict"], common["param_shapes"], rank, len(optimizers))
        for rank, file in enumerate(optimizers)
    ]
    own = _Shard(optimizer.state_dict(), engine._get_zero_param_shapes(), dist.get_rank(), dist.get_world_size())
    if problem := _obstacle(saved[0], own, [common["ds_config"], engine.config]):
        raise UserError(
            f"{folder.parent} cannot be resharded, as {problem}. "
            f"Resume on {len(saved)} ranks, with the settings and the DeepSpeed config that it was saved with"
        )

    if is_stage_3:
        optimizer.checkpoint_event_prologue()
    _restore_untrained(engine.module, models)
    _fill(own, saved)
    optimizer.load_state_dict([own.state] * own.ranks, load_optimizer_states=True, load_from_fp32_weights=True)
    # The model's own weights are the fp32 ones, rounded.
    if is_stage_3:
        optimizer.checkpoint_event_epilogue()
    else:
        optimizer.update_lp_params()
    if engine.lr_scheduler is not None:
        engine.lr_scheduler.load_state_dict(copy.deepcopy(common["lr_scheduler"]))
    for name in ("global_steps", "global_samples", "skipped_steps"):
        setattr(engine, name, common[name])


def _files(folder: Path, kind: str) -> list[Path]:
    """In the order of their ranks. ZeRO-2 has one file of the model for all of them."""
    files = folder.glob(f"*mp_rank_00_{kind}_states.pt")
    return sorted(files, key=lambda file: int(re.findall(r"rank_(\d+)", file.name)[0]))


def _read(file: Path) -> State:
    """Mapped, so that only the parts that are used come from the disk. DeepSpeed pickles objects of its own."""
    from deepspeed.checkpoint.utils import torch_load_mmap

    return torch_load_mmap(file, map_location="cpu", weights_only=False)


def _optimizer_name(config: State) -> str:
    """One that a config names has a single group of parameters, and states of its own kind."""
    return (
        f"a DeepSpeed config's own {config['optimizer']['type']}"
        if config.get("optimizer")
        else "the optimizer of --optim"
    )


def _obstacle(saved: _Shard, own: _Shard, configs: Sequence[State]) -> str:
    """Why the saved shards do not determine this rank's, or nothing."""
    for section in map(zero.read_config, configs):
        on_nvme = (section.get("offload_optimizer") or {}).get("device") == "nvme"
        if on_nvme or section.get("elastic_checkpoint"):
            return "NVMe offload and elastic_checkpoint have layouts of their own"
    was, now = ({name: shape for shapes in each.shapes for name, shape in shapes.items()} for each in (saved, own))
    if differing := sorted(name for name in was | now if was.get(name) != now.get(name)):
        return f"other weights train now, such as {differing[0]}"
    if len(saved.optimizer["param_groups"]) != len(own.optimizer["param_groups"]):
        return "its optimizer has other groups of parameters"
    for key, value in saved.optimizer["state"].get(0, {}).items():
        if isinstance(value, Tensor) and value.shape not in ((), (saved.size(0),)):
            return f"its optimizer's {key} is not one number for each weight"
    return ""


def _fill(own: _Shard, saved: Sequence[_Shard]) -> None:
    """Put the saved weights, moments and hyperparameters in `own`. Nothing in it stays backed by a file."""
    first = saved[0]
    example = first.optimizer["state"].get(0, {})  # every buffer has the same keys, and the same count of steps
    moments = [key for key, value in example.items() if isinstance(value, Tensor) and value.dim()]
    own.optimizer["state"] = {
        buffer: {
            key: value.new_zeros(own.size(buffer)) if key in moments else copy.deepcopy(value)
            for key, value in example.items()
        }
        for buffer in range(len(own.weights))
    }
    for group, saved_group in zip(own.optimizer["param_groups"], first.optimizer["param_groups"], strict=True):
        group.update(copy.deepcopy(saved_group), params=group["params"])
    own.state.update({key: first.state[key] for key in ("loss_scaler", "dynamic_loss_scale", "overflow")})

    wanted = {piece.name: piece for piece in own.pieces()}
    for shard in saved:
        for source in shard.pieces():
            target = wanted[source.name]
            span = max(source.start, target.start), min(source.stop, target.stop)
            if span[0] >= span[1]:
                continue
            old, new = shard.optimizer["state"].get(source.buffer), own.optimizer["state"][target.buffer]
            pairs = [(own.weights[target.buffer], shard.weights[source.buffer]), *((new[k], old[k]) for k in moments)]
            for ours, theirs in pairs:
                target.part(ours, *span).copy_(source.part(theirs, *span))


def _restore_untrained(model: nn.Module, files: Sequence[State]) -> None:
    """Frozen weights and buffers, which the optimizer does not hold. With LoRA the frozen ones were not saved."""
    import deepspeed

    frozen = files[0]["frozen_param_fragments"] or {}
    for name, parameter in model.named_parameters():
        if name in frozen:
            shape = zero.full_shape(parameter)
            flat = torch.cat([file["frozen_param_fragments"][name].flatten() for file in files])
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(flat[: shape.numel()].view(shape))
    for name, buffer in model.named_buffers():
        if name in files[0]["module"]:
            buffer.copy_(files[0]["module"][name])
