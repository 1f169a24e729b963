"""Replies to samples, through the same prompts as training, and their grades."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from transformers import PreTrainedModel

from open_r1_video.data.dataset import Skip
from open_r1_video.data.media.shown import shown_in
from open_r1_video.data.samples import Sample
from open_r1_video.data.workers import WorkerLoader
from open_r1_video.generation.interface import Request, Sampler
from open_r1_video.generation.sampler import BuiltInSampler
from open_r1_video.generation.sampling import rollout_draws
from open_r1_video.models.example_builder import Example, ExampleBuilder, Examples
from open_r1_video.models.hidden import Tokens, encode_frozen
from open_r1_video.models.loading import stop_ids
from open_r1_video.models.prompts import PromptEncoder
from open_r1_video.settings.decoding import Decoding
from open_r1_video.tasks.grader import Grader, Line
from open_r1_video.tasks.grading import grade_reply
from open_r1_video.tasks.replies import answer_cue, is_unfinished
from open_r1_video.tasks.task import Problem

FORCED_TOKENS = 32
FORCING_ROOM = 2 * FORCED_TOKENS  # that answer, and the words that ask for it


class Graded(NamedTuple):
    response: str
    prediction: str | None
    score: float | None  # None where the row has no answer
    truncated: bool
    is_right: bool = False  # by its task's standard, which for a span is an IoU of 0.5
    metrics: Mapping[str, float] = MappingProxyType({})  # its task's own


def read_reply(
    ids: list[int], sample: Sample, encode: PromptEncoder, stops: Collection[int], grader: Grader | None = None
) -> Graded:
    response, truncated = _decode(ids, encode, stops)
    if grade := (grader or Grader()).grade(response, sample.problem, encode.opens_thought):
        return Graded(response, grade.prediction, grade.score, truncated, grade.is_right, grade.metrics)
    return Graded(response, None, None, truncated)


def result_of(sample: Sample, response: str, truncated: bool, opened_thought: bool) -> Line:
    """A line of predictions.jsonl, graded by the rules. `Grader` applies a judge or the user's function."""
    return {
        "id": sample.origin.id,
        "response": response,
        "answer": sample.answer,
        **grade_reply(response, sample.problem, thinking=opened_thought).fields(),
        "truncated": truncated,
        "forced": False,
        "prompt_opened_thought": opened_thought,
        "source": sample.source,
        "category": sample.category,
        "file": sample.origin.file,
    }


def problems_by_id(samples: Sequence[Sample]) -> dict[str, Problem]:
    return {str(sample.origin.id): sample.problem for sample in samples}


def forcing_cue(line: Line, sample: Sample, force: bool | None, prefix: str | None = None) -> str:
    """The text after which a reply is made to answer, or nothing if it stays as it is. `force` is `--force_answer`.

    By default that is a reply that was cut off before the place of its answer. With true, it is also any other
    unfinished reply in which no answer is found. `prefix` is the start of the reply that the prompt supplied.
    """
    response, opened = line["response"], line["prompt_opened_thought"]
    if force and line["prediction"] is None and (line["truncated"] or is_unfinished(response, opened)):
        return answer_cue(response, opened, False) or "\n<answer>"
    if force is False or not line["truncated"]:
        return ""
    words = (part for turn in sample.turns if turn.role != "assistant" for part in turn.parts if isinstance(part, str))
    is_asked_for = any("<answer>" in part for part in words) and "<answer>" not in (prefix or "")
    return answer_cue(response, opened, is_asked_for)


def answer_all(
    model: PreTrainedModel,
    builder: ExampleBuilder,
    samples: Sequence[Sample],
    batch_size: int,
    workers: int,
    *,
    with_context: bool = False,
    force: bool | None = None,
    decoding: Decoding | None = None,
    repeat: int = 0,
    sampler: Sampler | None = None,
) -> Iterator[Line | Skip]:
    """Each sample's graded reply, or the reason why there is none. `force` is as in `forcing_cue`.

    Replies are greedy without `decoding`. A sampled one depends on the seed, `repeat` and its row, not on its batch.
    """
    samples = samples if with_context else [sample.without_context() for sample in samples]
    remaining, sampler = iter(samples), sampler or BuiltInSampler(model, builder.family)
    for batch in WorkerLoader(Examples(samples, builder), batch_size=batch_size, num_workers=workers):
        pairs = [pair for pair in zip(batch, remaining, strict=False) if isinstance(pair[0], Example)]
        results = iter(_answer_batch(model, builder, pairs, force, decoding or Decoding(), repeat, sampler))
        yield from (example if isinstance(example, Skip) else next(results) for example in batch)


def _answer_batch(
    model: PreTrainedModel,
    builder: ExampleBuilder,
    pairs: list[tuple[Example, Sample]],
    force: bool | None,
    decoding: Decoding,
    repeat: int,
    sampler: Sampler,
) -> list[Line]:
    family, encode, limit = builder.family, builder.encode, builder.config.max_completion_length
    features, stops, opened = {}, stop_ids(model, family), encode.opens_thought
    for example, _ in pairs:  # without context, the teacher's prompt is the student's
        features.update(encode_frozen(model, family, example.teacher.visuals, example.pixels))
    prompts = [Tokens.of(example.teacher, model, family) for example, _ in pairs]
    draws = [rollout_draws(decoding.seed, repeat, s.origin.number, 0, limit) for _, s in pairs if decoding.is_sampled]
    requests = list(itertools.starmap(Request, itertools.zip_longest(prompts, draws)))
    replies = sampler(requests, features, max_new_tokens=limit, stop_ids=stops, decoding=decoding)
    completions = [reply.ids for reply in sorted(replies)]
    results = [
        result_of(sample, *_decode(ids, encode, stops), opened)
        for ids, (_, sample) in zip(completions, pairs, strict=True)
    ]
    prefix = builder.config.completion_prefix
    cues = (forcing_cue(line, sample, force, prefix) for line, (_, sample) in zip(results, pairs, strict=True))
    endings = {at: cue for at, cue in enumerate(cues) if cue}
    if endings:
        said = {at: completions[at] if results[at]["truncated"] else completions[at][:-1] for at in endings}
        longer = [
            Request(prompts[at].extend(said[at] + family.tokenizer.encode(endings[at], add_special_tokens=False)))
            for at in endings
        ]
        finals = sorted(sampler(longer, features, max_new_tokens=FORCED_TOKENS, stop_ids=stops))
        for (at, ending), final in zip(endings.items(), finals, strict=True):
            response = results[at]["response"] + ending + _decode(final.ids, encode, stops)[0]
            results[at] = {**result_of(pairs[at][1], response, results[at]["truncated"], opened), "forced": True}
    return [
        line | {"prompt_tokens": len(example.teacher.ids), "shown": shown_in(example.teacher.visuals)}
        for line, (example, _) in zip(results, pairs, strict=True)
    ]


def _decode(ids: list[int], encode: PromptEncoder, stops: Collection[int]) -> tuple[str, bool]:
    """The text, and whether it was cut off."""
    truncated = ids[-1] not in stops
    return encode.family.tokenizer.decode(ids if truncated else ids[:-1], skip_special_tokens=True), truncated
