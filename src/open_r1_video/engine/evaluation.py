"""Held-out accuracy during training, with the rows shared out among the ranks."""

from statistics import fmean

from accelerate.utils import gather_object

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.weights import Weights
from open_r1_video.errors import UserError, notify
from open_r1_video.generation.answering import answer_all
from open_r1_video.models.example_builder import ExampleBuilder


class Evaluator:
    def __init__(self, weights: Weights, args: RunConfig) -> None:
        self.weights, self.args = weights, args

    def accuracy(
        self, weights: str, builder: ExampleBuilder, data: SampleSet, *, with_context: bool = False
    ) -> dict[str, float]:
        """Of greedy replies under a named set of weights. All ranks must call this."""
        args, model = self.args, self.weights.use(weights).model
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


def note_skips(data: SampleSet, results: list[object]) -> None:
    for result in results:
        if isinstance(result, Skip) and result not in data.skipped:
            data.skipped.append(result)
            notify(f"Evaluation skips {result}")
