"""Held-out accuracy during training, with the rows shared out among the ranks."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from accelerate.utils import gather_object

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.data.mixture import weighted_accuracy
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.weights import Weights
from open_r1_video.errors import UserError, notify
from open_r1_video.generation.answering import answer_all, problems_by_id
from open_r1_video.models.example_builder import ExampleBuilder
from open_r1_video.runs.step_log import of_source
from open_r1_video.tasks.grader import Grader, Line
from open_r1_video.tasks.grading import caveats, grade_reply, summarize


class Evaluator:
    def __init__(self, weights: Weights, args: RunConfig, grader: Grader | None = None) -> None:
        self.weights, self.args, self.grader = weights, args, grader or Grader()
        self._has_warned = False

    def accuracy(
        self, weights: str, builder: ExampleBuilder, data: SampleSet, *, with_context: bool = False
    ) -> dict[str, float]:
        """And the tasks' own metrics, of greedy replies under a named set of weights. All ranks must call this."""
        args, model = self.args, self.weights.use(weights).model
        share = data.samples[args.process_index :: args.world_size]
        batch, workers = args.per_device_eval_batch_size, args.dataloader_num_workers
        replies = list(answer_all(model, builder, share, batch, workers, with_context=with_context))
        results = gather_object(self.grader.rescore(replies, problems_by_id(share)))
        graded = [result for result in results if not isinstance(result, Skip)]
        if not graded:
            raise UserError(f"no evaluation row can be used; the first is {results[0]}")
        note_skips(data, results)

        metrics = {**_measure(graded), **weighted_accuracy(data, graded), "skipped_rows": len(data.skipped)}
        if metrics.get("judge_failures") or not self._has_warned:
            for caveat in caveats(metrics, len(graded)):
                notify(f"Warning, of the held-out rows: {caveat}")
                self._has_warned = True
        for source in _several_sources(data):
            if own := [line for line in graded if line["source"] == source]:
                metrics |= of_source(source, _measure(own))
        return metrics


def check_best_metric(args: RunConfig, data: SampleSet) -> None:
    """Refuse a metric that these rows cannot give. A user's function names its own at the first evaluation."""
    if args.best_metric_name == args.best_metric[0] or args.score_func:
        return
    names: dict[str, float] = {"weighted_accuracy": 0} if len(set(data.weights.values())) > 1 else {}
    for sample in data.samples:
        own = {"accuracy": 0, **grade_reply("", sample.problem).metrics, "truncated_rate": 0}
        own |= {"judge_rating": 0} if args.judge_api_base else {}
        names |= own | (of_source(sample.source, own) if sample.source else {})
    _require_known(args.best_metric_name, [name for name in names if "/" not in name or _several_sources(data)])


def best_metric_value(args: RunConfig, measured: Mapping[str, float]) -> float:
    _require_known(args.best_metric_name, measured)
    return measured[args.best_metric_name]


def note_skips(data: SampleSet, results: list[object]) -> None:
    for result in results:
        if isinstance(result, Skip) and result not in data.skipped:
            data.skipped.append(result)
            notify(f"Evaluation skips {result}")


def _measure(lines: Sequence[Line]) -> dict[str, float]:
    return {
        "accuracy": fmean(line["score"] for line in lines),
        **summarize(lines),
        "truncated_rate": fmean(line["truncated"] for line in lines),
        "rows": len(lines),
    }


def _several_sources(data: SampleSet) -> list[str]:
    sources = sorted({sample.source for sample in data.samples})
    return sources if len(sources) > 1 else []


def _require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"--metric_for_best_model must be {' or '.join(known)}, not {name}")
