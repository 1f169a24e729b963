"""From rows and their replies to records. Each reply is graded here, once."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from PIL import Image

from open_r1_video.data.groups import Key, content_digest, group_names
from open_r1_video.data.media.locator import is_url, without_extension
from open_r1_video.data.messages import Media, media_in
from open_r1_video.data.samples import Sample
from open_r1_video.errors import UserError
from open_r1_video.scores.records import Record, Records
from open_r1_video.settings.secrets import without_secrets
from open_r1_video.tasks.choice import chosen_option
from open_r1_video.tasks.grader import Grader
from open_r1_video.tasks.replies import final_answer, finished_reply
from open_r1_video.tasks.task import Grade, Problem


def describe_rows(
    samples: Sequence[Sample], trained: Sequence[bool] = (), keys: list[list[Key]] | None = None
) -> dict[str, Record]:
    """What a line of predictions says of its row, so that it can be read and matched without the data.

    `trained` tells for each row whether the model has trained on its footage. `keys` are their `keys_of`, if known.
    """
    return {
        str(sample.origin.id): Record(
            sample.origin.id,
            sample.problem.question,
            **without_secrets({"video": sample.video.source if sample.video else None}),
            media=_media_digest(sample),
            video_group=group,
            trained=bool(trained) and trained[at],
            answer=sample.answer or None,
            source=sample.source,
            category=sample.category,
            file=sample.origin.file,
            groups=dict(getattr(sample, "groups", {})),  # a benchmark's
        )
        for at, (sample, group) in enumerate(zip(samples, group_names(samples, keys), strict=True))
    }


def grade(
    records: Records, problems: Mapping[str, Problem], grader: Grader, may_lack_score: bool = False
) -> list[Record]:
    """A row without an answer gets what its reply commits to, and no score."""
    graded = []
    for record, found in zip(records, grader.grade_all([reply_to(each, problems) for each in records]), strict=True):
        if not found and grader.function and not may_lack_score:
            raise UserError(f"{problems[record.key].origin} has no answer, and --score_func gives it no score")
        graded.append(with_grade(record, found) if found else ungraded(record, problems[record.key]))
    return graded


def reply_to(record: Record, problems: Mapping[str, Problem]) -> tuple[str, Problem, bool]:
    """As a grader takes it."""
    return record.response, problems[record.key], record.opens_thought


def with_grade(record: Record, found: Grade) -> Record:
    score = None if found.judge_error else found.score
    return replace(record, **{**found.fields(), "score": score})  # type: ignore[arg-type]


def ungraded(record: Record, problem: Problem) -> Record:
    said = final_answer(finished_reply(record.response, record.opens_thought))
    return replace(record, prediction=chosen_option(said, problem.options) if problem.options else said or None)


def _media_digest(sample: Sample) -> str:
    described = [_beyond_the_path(media) for media in media_in(sample.turns)]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def _beyond_the_path(media: Media) -> object:
    """It must stay the same when the files are moved or absent."""
    source: object = media.source
    if isinstance(source, str) and is_url(source):
        source = content_digest(source)
    elif isinstance(source, bytes):
        source = hashlib.sha256(source).hexdigest()
    elif isinstance(source, Image.Image):
        source = [source.size, hashlib.sha256(source.tobytes()).hexdigest()]
    elif isinstance(source, str | tuple):
        source = [
            without_extension(name).rpartition("/")[2] for name in ([source] if isinstance(source, str) else source)
        ]
    return [source, media.options.get("video_start"), media.options.get("video_end")]
