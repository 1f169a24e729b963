"""--predictions: saved replies, paired with today's rows."""

from collections.abc import Mapping
from dataclasses import fields, replace

from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation.conditions import STUDENT
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.folder import Evaluation, conditions_of, skipped_file
from open_r1_video.evaluation.matching import match
from open_r1_video.evaluation.predictions import Place
from open_r1_video.scores.records import Json, Record, Records, grouped
from open_r1_video.scores.statistics import joint_clusters
from open_r1_video.settings.data import DataConfig
from open_r1_video.settings.grading import GradingSettings
from open_r1_video.tasks.replies import is_unfinished, starts_inside_thought

_CORRECTIONS = 3  # so many answers may have been corrected, in a file of any size


def read_source(place: str) -> Evaluation:
    """A summary beside another tool's lines is not about them."""
    source = Evaluation.read(place, "response")
    is_ours = all(record.is_ours for record in source.records) and isinstance(source.summary.get("settings"), dict)
    return source if is_ours else replace(source, summary={})


def settings_after(source: Evaluation, args: EvaluateConfig) -> Json:
    """The replies are still those of the earlier model and settings. Only the rows and the grading are today's."""
    earlier = source.summary.get("settings", {})
    if not earlier or earlier.get("predictions"):
        return vars(args)
    names = [each.name for each in fields(GradingSettings)] + ["output_dir", "max_eval_samples"]
    names += [each.name for each in fields(DataConfig) if getattr(args, each.name) != each.default]
    return earlier | {name: getattr(args, name) for name in names}


def saved_replies(
    source: Evaluation, rows: Mapping[str, Record], data: SampleSet, args: EvaluateConfig
) -> dict[str, list[Record | Skip]]:
    """Each condition's replies, in the data's order. They are never forced to answer, nor changed in any other way.

    A row without a prediction is unanswered, as leaving it out would raise the accuracy. One that the evaluation behind
    these predictions could not ask stays skipped.
    """
    lines = _with_ids(source, data, bool(args.max_eval_samples))
    opened = args.prompt_opened_thought
    guess = (
        _prompt_opened_thought([line for line in lines if not line.is_ours], source.place) if opened is None else None
    )
    paired = {STUDENT: _paired(lines, rows)}
    paired |= {name: _paired(source.condition(name, "response"), rows) for name in conditions_of(source.summary)[1:]}
    _check_pairs(paired[STUDENT], lines, rows, source.place, bool(args.max_eval_samples))
    rows = _with_saved_facts(rows, {key: line for pairs in paired[STUDENT].values() for key, line in pairs.items()})
    skips = read_lines(skipped_file(source.folder)) if source.summary or source.place == str(source.folder) else []
    skipped = {str(line["id"]): str(line["reason"]) for line in skips if {"id", "reason"} <= line.keys()}

    replies: dict[str, list[Record | Skip]] = {name: [] for name in paired}
    for name, repeats in paired.items():
        for repeat, pairs in repeats.items():
            for sample, (key, row) in zip(data.samples, rows.items(), strict=True):
                if line := pairs.get(key):
                    known = next(each for each in (opened, line.prompt_opened_thought, guess) if each is not None)
                    replies[name].append(replace(row, **{**line.reply(), "prompt_opened_thought": known}))
                elif name == STUDENT and key in skipped:
                    replies[name].append(Skip(sample.origin, skipped[key]))
                elif name == STUDENT:
                    replies[name].append(replace(row, repeat=repeat, missing=True, prompt_opened_thought=False))
    return replies


def _with_ids(source: Evaluation, data: SampleSet, is_subset: bool) -> Records:
    """A line that has only a place gets the id of the row there."""
    ids = {sample.origin.number: sample.origin.id for sample in data.samples}
    places = [line.id for line in source.records if isinstance(line.id, Place) and not (line.question or line.video)]
    if places and max(places) >= data.rows and not is_subset:
        raise UserError(
            f"the lines of {source.place} have no id, question or video, and they count {max(places) + 1} rows where "
            f"the data has {data.rows}"
        )
    return [
        replace(line, id=ids.get(line.id, f"at place {line.id}")) if isinstance(line.id, Place) else line
        for line in source.records
    ]


def _paired(lines: Records, rows: Mapping[str, Record]) -> dict[int | None, dict[str, Record]]:
    repeats = grouped(lines, lambda line: str(line.repeat)).values()
    return {each[0].repeat: match(each, list(rows.values())) for each in repeats}


def _check_pairs(
    repeats: Mapping[int | None, Mapping[str, Record]],
    lines: Records,
    rows: Mapping[str, Record],
    place: str,
    is_subset: bool,
) -> None:
    pairs = [(line, rows[key]) for each in repeats.values() for key, line in each.items()]
    taken, answered = {(line.repeat, line.key) for line, _ in pairs}, {row.key for _, row in pairs}
    left = [line for line in lines if (line.repeat, line.key) not in taken]
    if other := next((line for line in left if line.key in rows and line.key not in answered), None):
        row = rows[other.key]
        message = (
            f"the line with id {other.id} in {place} cannot be matched with a row: it has {_about(other)}, and the "
            f"data's row of that id has {_about(row)}. Lines without `question` and `video` pair by id alone"
        )
        if not pairs:
            raise UserError(message)
        notify(f"Warning: {message}.")
    elif not pairs:
        raise UserError(f"no id in {place}, such as {left[0].id!r}, is among the data's, such as {next(iter(rows))!r}")
    elif left and not is_subset:
        notify(f"Warning: {len(left)} predictions, such as {left[0].id}, match no usable row.")
    unchecked = [
        (line, row) for line, row in pairs if not (line.question or line.video) and len(line.answer or "") == 1
    ]
    differing = [row for line, row in unchecked if len(row.answer or "") == 1 and line.answer != row.answer]
    if len(differing) > max(len(unchecked) / 4, _CORRECTIONS):
        raise UserError(
            f"{len(differing)} of {len(unchecked)} lines in {place}, such as {differing[0].id}, give another answer "
            "than their row. They have no question or video, so the rows must be in their original order"
        )


def _about(record: Record) -> str:
    return f"the question {record.question[:80]!r}, the video {record.video!r} and the answer {record.answer!r}"


def _with_saved_facts(rows: Mapping[str, Record], lines: Mapping[str, Record]) -> dict[str, Record]:
    """Regrading needs no videos, so our own line may know more of a row's footage than the data does now."""
    own = {key: line for key, line in lines.items() if line.is_ours}
    clusters = joint_clusters([(row, own[key]) if key in own else (row,) for key, row in rows.items()])
    known = [own.get(key, row) for key, row in rows.items()]
    return {
        key: replace(
            row, video=line.video or row.video, trained=row.trained or line.trained, video_group=known[at].video_group
        )
        for (key, row), line, at in zip(rows.items(), known, clusters, strict=True)
    }


def _prompt_opened_thought(lines: Records, place: str) -> bool:
    """Another tool's lines do not say. If it did, a reply without `</think>` was cut off, and has no answer."""
    replies = [line.response for line in lines if line.response.strip()]
    closing = sum(map(starts_inside_thought, replies))
    opened = 0 < closing >= len(replies) / 2
    seen = f"{closing} of {len(replies)} replies in {place} close a thought that they never open"
    if opened:
        unfinished = sum(is_unfinished(reply, True) for reply in replies)
        notify(
            f"{seen}, so the prompt is taken to have opened one, and the {unfinished} that never close it have no "
            "answer. --prompt_opened_thought false grades them as they stand."
        )
    elif closing:
        notify(
            f"Only {seen}, so the others are graded as they stand. If they are unfinished thoughts, give "
            "--prompt_opened_thought true."
        )
    return opened
