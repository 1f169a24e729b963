"""Held-out accuracy during training, with the rows shared out among the ranks."""

from statistics import fmean
from typing import Any

from accelerate.utils import gather_object

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.errors import UserError, notify
from open_r1_video.generation.answering import answer_all
from open_r1_video.models.examples import ExampleBuilder
from open_r1_video.trainer.config import RunConfig


def measure_accuracy(
    model: Any, builder: ExampleBuilder, data: SampleSet, args: RunConfig, *, with_context: bool = False
) -> dict[str, float]:
    """All ranks must call this."""
    share = data.samples[args.process_index :: args.world_size]
    batch, workers = args.per_device_eval_batch_size, args.dataloader_num_workers
    results = gather_object(list(answer_all(model, builder, share, batch, workers, with_context=with_context)))
    graded = [result for result in results if not isinstance(result, Skip)]
    if not graded:
        raise UserError(f"no evaluation row can be used; the first is {results[0]}")
    note_skips(data, results)
    return {
        "accuracy": fmean(result["score"] for result in graded),
        "truncated_rate": fmean(result["truncated"] for result in graded),
        "rows": len(graded),
        "skipped_rows": len(data.skipped),
    }


def note_skips(data: SampleSet, results: list[Any]) -> None:
    for result in results:
        if isinstance(result, Skip) and result not in data.skipped:
            data.skipped.append(result)
            notify(f"Evaluation skips {result}")
