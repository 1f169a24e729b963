"""Sharing the rows among the ranks, and keeping each reply as it comes, so that a stopped run can go on."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist
from tqdm import tqdm

from open_r1_video.data.dataset import Skip
from open_r1_video.data.formats.files import read_lines, write_lines
from open_r1_video.data.samples import Sample
from open_r1_video.errors import notify
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.views import STUDENT
from open_r1_video.settings.fields import listed

# These do not change a row's reply.
_FREE = {
    "output_dir",
    "compare",
    "teacher_gap",
    "max_eval_samples",
    "seed",
    "max_skipped_ratio",
    "local_rank",
    "per_device_eval_batch_size",
    "dataloader_num_workers",
    "video_timeout",
    "api_timeout",
}

Results = dict[str, list[dict[str, Any] | Skip]]


class Model(Protocol):
    def identity(self) -> Any: ...

    def answer(self, samples: Sequence[Sample], with_context: bool) -> Iterator[dict[str, Any] | Skip]: ...


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def collect(model: Model, views: Mapping[str, list[Sample]], args: EvaluateConfig) -> Results:
    """Each view's results in the data's order, on every rank."""
    ranks, folder = int(os.environ.get("WORLD_SIZE", 1)), Path(args.output_dir, "replies", _fingerprint(model, args))
    if ranks > 1:
        dist.init_process_group("gloo", timeout=timedelta(days=1))  # a rank may finish long before the others
    folder.mkdir(parents=True, exist_ok=True)
    kept = _from_all(
        [line for file in sorted(folder.glob("*.jsonl")) for line in read_lines(file)] if not rank() else []
    )
    done: dict[tuple[str, int], Any] = {(line.pop("view"), line.pop("number")): line for line in kept}
    if done:
        notify(f"Going on from {len(done)} replies in {folder}.")
    waiting = {
        name: [s for s in samples if (name, s.origin.number) not in done][rank() :: ranks]
        for name, samples in views.items()
    }
    file, new = folder / f"rank-{rank()}.jsonl", []
    with file.open("a") as log:
        log.write("\n")  # a kill may have cut the last line
    with tqdm(total=sum(map(len, waiting.values())), unit="row", dynamic_ncols=True, disable=rank() > 0) as bar:
        for name, samples in ((name, samples) for name, samples in waiting.items() if samples):
            for sample, result in zip(samples, model.answer(samples, name != STUDENT), strict=True):
                if not isinstance(result, Skip):  # a skipped row is tried again
                    write_lines(file, [{"view": name, "number": sample.origin.number, **result}], "a")
                new.append(((name, sample.origin.number), result))
                bar.update()
    done.update(_from_all(new))
    if ranks > 1:
        dist.destroy_process_group()
    return {name: [done[name, sample.origin.number] for sample in samples] for name, samples in views.items()}


def _from_all(items: list[Any]) -> list[Any]:
    if not dist.is_initialized():
        return items
    shares: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shares, items)
    return [item for share in shares for item in share]


def _fingerprint(model: Model, args: EvaluateConfig) -> str:
    """Replies are reused only for the same weights, data and settings."""
    settings = {name: value for name, value in vars(args).items() if name not in _FREE}
    digest = hashlib.sha256(json.dumps([settings, model.identity()], sort_keys=True).encode())
    for path in listed(args.jsonl_path):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
