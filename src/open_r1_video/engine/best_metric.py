"""The held-out metric that picks the best checkpoint."""

import math
from collections.abc import Collection, Mapping

from open_r1_video.data.dataset import SampleSet
from open_r1_video.data.messages import media_in
from open_r1_video.data.samples import Sample
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.engine.evaluation import several_sources
from open_r1_video.errors import UserError
from open_r1_video.runs.step_log import of_source
from open_r1_video.scores.measures import ACCURACY, AGREEMENT, MEASURES
from open_r1_video.tasks.grading import grade_reply, rests_on_rouge_l
from open_r1_video.tasks.text import ROUGE_L


def check_best_metric(args: RunConfig, data: SampleSet) -> None:
    """Refuse a metric that these rows cannot give. Where they give no accuracy, a gain replaces that default.

    A user's function names its own metrics at the first evaluation.
    """
    if args.best_metric[0] != ACCURACY or args.score_func or not args.metric_for_best_model:
        return
    measures = [_measure_of(sample, args) for sample in data.samples]
    has_media = any(any(media_in(sample.turns)) for sample in data.samples)
    if not args.given["metric_for_best_model"]:
        best = min(measures, key=list(MEASURES).index)
        args.metric_for_best_model = f"{best}_gain" if best != ACCURACY and has_media else best
        return
    names: dict[str, float] = {"weighted_accuracy": 0} if len(set(data.weights.values())) > 1 else {}
    for sample, measure in zip(data.samples, measures, strict=True):
        own = {measure: 0.0} | ({f"{measure}_gain": 0} if has_media else {})
        if sample.answer:
            own |= (
                grade_reply("", sample.problem).metrics
                if measure != ACCURACY or not rests_on_rouge_l(sample.problem)
                else {}
            )
            own |= {"judge_rating": 0} if args.judge_api_base else {}
        else:
            names |= {"imitation_loss": 0} | ({"likelihood_gain": 0} if has_media else {})
        own["truncated_rate"] = 0
        names |= own | (of_source(sample.source, own) if sample.source else {})
    _require_known(args.best_metric_name, [name for name in names if "/" not in name or several_sources(data)])


def best_metric_value(args: RunConfig, measured: Mapping[str, float]) -> float:
    """NaN, which is never the best, where the score has holes, or is a gain and there is no other video."""
    name = args.best_metric_name
    if name not in measured and (measured.get("judge_failures") or name.endswith("_gain")):
        return math.nan
    _require_known(name, measured)
    return measured[name]


def _measure_of(sample: Sample, args: RunConfig) -> str:
    if not sample.answer:
        return AGREEMENT
    return ROUGE_L if rests_on_rouge_l(sample.problem) and not args.judge_api_base else ACCURACY


def _require_known(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"--metric_for_best_model must be {' or '.join(known)}, not {name}")
