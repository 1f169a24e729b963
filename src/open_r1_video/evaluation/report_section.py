"""The report's part on evaluation folders: their scores, and each answer that changed, beside its frames."""

import base64
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from open_r1_video.data.formats.files import read_lines
from open_r1_video.data.media.shown import Shown, describe_shown, read_thumbnails
from open_r1_video.errors import RowError, one_line
from open_r1_video.evaluation import holes, recorded
from open_r1_video.evaluation.comparison import gain, pair_rows, split_by_measure
from open_r1_video.evaluation.conditions import STUDENT, TEACHER
from open_r1_video.evaluation.folder import PREDICTIONS_FILE, Evaluation, conditions_of
from open_r1_video.evaluation.gap import gap_table
from open_r1_video.runs.held_out_files import step_folders
from open_r1_video.runs.page import templates
from open_r1_video.scores import statistics
from open_r1_video.scores.records import Json, Record, Records, by_row, predictions_file, scored
from open_r1_video.settings.secrets import without_secrets

_THREADS = 4
_WORSE, _BETTER, _OTHER, _WRONG = "Worse", "Better", "Another answer", "Not right"


class Named(NamedTuple):
    name: str
    evaluation: Evaluation
    part: str = ""  # the benchmark, in a folder that has several


class Change(NamedTuple):
    group: str
    sides: list[tuple[str, Record]]  # a label, and its reply


class Comparison(NamedTuple):
    title: str
    note: str
    changes: list[Change]


def is_evaluation(folder: Path) -> bool:
    return (folder / PREDICTIONS_FILE).is_file() or (
        folder.is_dir() and "benchmarks" in recorded.read_summary(str(folder))
    )


def evaluations_in(folder: Path, name: str) -> list[Named]:
    """The one that wrote `folder`, or one for each of its benchmarks. Empty if it is no evaluation's folder."""
    if (folder / PREDICTIONS_FILE).is_file():
        return [Named(name, Evaluation.read(str(folder), "id"))]
    parts = recorded.read_summary(str(folder)).get("benchmarks", ()) if folder.is_dir() else ()
    return [Named(f"{name}/{part}", Evaluation.read(str(folder / part), "id"), part) for part in parts]


def render(evaluations: Sequence[Named], max_rows: int, max_bytes: float) -> str:
    """Each evaluation is compared with the first of its benchmark, and a lone one's teacher with its student."""
    parts: dict[str, list[Named]] = {}
    for each in evaluations:
        parts.setdefault(each.part, []).append(each)
    compared = [(group, _comparisons(group)) for group in parts.values()]
    share = max_bytes / sum(len(comparisons) for _, comparisons in compared)
    return (
        templates()
        .get_template("evaluations.html.jinja")
        .render(
            parts=[
                {
                    "evaluations": group,
                    "facts": _facts(group),
                    "tables": _tables(group),
                    "comparisons": [(each, _cards(each.changes, max_rows, share)) for each in comparisons],
                }
                for group, comparisons in compared
            ]
        )
    )


def render_held_out(runs: Mapping[str, Path], max_rows: int, max_bytes: float) -> str:
    """Each run's held-out replies: before training, at its last evaluation, with a swapped video, and the teacher's."""
    shown = []
    for name, run in runs.items():
        steps = {step: each for step, each in step_folders(run).items() if (each / PREDICTIONS_FILE).is_file()}
        if not steps:
            continue
        first, last = min(steps), max(steps)
        files = {f"Step {step}": steps[step] / PREDICTIONS_FILE for step in (first, last)}
        files["Teacher"] = steps[last] / predictions_file(TEACHER)
        sides = {label: {row.key: row for row in map(Record.parse, read_lines(file))} for label, file in files.items()}
        changes = [
            Change("Rows", [(label, rows[key]) for label, rows in sides.items() if key in rows])
            for key in sides[f"Step {last}"]
        ]
        comparison = Comparison(f"Held-out replies of {name}" if len(runs) > 1 else "Held-out replies", "", changes)
        shown.append((comparison, _cards(changes, max_rows, max_bytes / len(runs))))
    part = {"evaluations": (), "facts": {}, "tables": {}, "comparisons": shown}
    return templates().get_template("evaluations.html.jinja").render(parts=[part]) if shown else ""


def _tables(evaluations: Sequence[Named]) -> dict[str, list[list[str]]]:
    tables = {}
    for name, evaluation, _ in evaluations:
        where = f" in {name}" if len(evaluations) > 1 else ""
        if gap := evaluation.summary.get("teacher_gap"):
            tables[f"The teacher's gap{where}"] = gap_table(gap)
        if table := evaluation.summary.get("table"):
            tables[f"Against its base{where}"] = table["lines"]
    return tables


def _facts(evaluations: Sequence[Named]) -> dict[str, list[str]]:
    """The model, the scores, and any setting that differs and can change a score."""
    summaries = [each.evaluation.summary for each in evaluations]
    settings = [without_secrets(recorded.evaluation_settings(summary)) for summary in summaries]
    marks = [holes.mark(each.evaluation.partial) for each in evaluations]

    def accuracy(found: object) -> str:
        is_scored = isinstance(found, dict) and "accuracy" in found
        return statistics.describe_accuracy(found) if is_scored else "not scored"  # type: ignore[arg-type]

    facts = {
        "Model": [str(each.get("model_name_or_path") or each.get("api_base") or "unknown") for each in settings],
        "Accuracy": [accuracy(each) + mark for each, mark in zip(summaries, marks, strict=True)],
    }
    for name, title in {"rouge_l": "ROUGE-L", "swapped_rouge_l": "ROUGE-L with a swapped video"}.items():
        if any(name in each for each in summaries):
            facts[title] = [f"{each[name]:.1%}" if name in each else "" for each in summaries]
    if any("trained" in each for each in summaries):
        facts["On videos that it trained on"] = [accuracy(each.get("trained")) for each in summaries]
    if any("benchmark" in each for each in summaries):
        facts["The benchmark's score"] = [
            f"{each['benchmark']['score']:.1%}{mark}" if "benchmark" in each else ""
            for each, mark in zip(summaries, marks, strict=True)
        ]
    for name in ("unanswered", "truncated", "forced"):
        facts[name.capitalize()] = [f"{each[name]:.1%}" if name in each else "" for each in summaries]
    categories = dict.fromkeys(name for each in summaries for name in each.get("by_category", ()))
    for name in categories if len(categories) > 1 else ():
        facts[f"Category {name}"] = [accuracy(each.get("by_category", {}).get(name)) for each in summaries]
    for name in dict.fromkeys(name for other in settings[1:] for name in recorded.differences(settings[0], other)):
        facts[f"--{name}"] = [str(each.get(name, "unknown")) for each in settings]
    return facts


def _comparisons(evaluations: Sequence[Named]) -> list[Comparison]:
    (name, first, _), *others = evaluations
    if others:
        return [
            _compare(name, first.records, other_name, other.records, first.partial + other.partial)
            for other_name, other, _ in others
        ]
    if TEACHER in conditions_of(first.summary):  # an earlier evaluation may have left its teacher's file
        return [_compare(STUDENT, first.records, TEACHER, first.condition(TEACHER, "id"), first.partial)]
    rows = by_row(first.records)
    if not scored(rows):
        return [Comparison("Replies", "", [Change("Not scored", [("Reply", row)]) for row in rows])]
    wrong = sorted((row for row in scored(rows) if row.score != 1), key=lambda row: row.score or 0)
    note = "Name a second evaluation, or evaluate with --teacher_gap true, to see which answers change."
    return [Comparison("Answers that are not right", note, [Change(_WRONG, [("Reply", row)]) for row in wrong])]


def _compare(baseline: str, before: Records, name: str, after: Records, partial: Sequence[str]) -> Comparison:
    pairing = pair_rows(before, after, (baseline, name))
    shared = pairing.pairs + pairing.trained
    changed = [
        (gain((old, new)), old, new) for old, new in shared if gain((old, new)) or old.prediction != new.prediction
    ]
    changes = [
        Change(_WORSE if change < 0 else _BETTER if change else _OTHER, [(baseline, old), (name, new)])
        for change, old, new in sorted(changed, key=lambda each: (not each[0], each[0] > 0, -abs(each[0])))
    ]
    note = f"{len(changes)} of {len(shared)} shared rows changed."
    labels = ("Accuracy", "ROUGE-L", *(f"On videos that were trained on, {name}" for name in ("accuracy", "ROUGE-L")))
    for label, pairs in zip(labels, split_by_measure(pairing.pairs) + split_by_measure(pairing.trained), strict=True):
        if difference := statistics.difference(pairs):
            note += f" {label} changed by {statistics.describe_difference(difference)}{holes.mark(partial)}."
    return Comparison(f"{name} against {baseline}", note, changes)


def _cards(changes: Sequence[Change], limit: int, budget: float) -> dict[str, tuple[int, list[str]]]:
    """Each group's size, and the cards that fit. The groups take turns, so that none crowds another out."""
    groups = {name: list(run) for name, run in itertools.groupby(changes, lambda change: change.group)}
    in_turn = [each for turn in itertools.zip_longest(*groups.values()) for each in turn if each][: limit or None]
    cards: dict[str, tuple[int, list[str]]] = {name: (len(group), []) for name, group in groups.items()}
    template = templates().get_template("change.html.jinja")
    pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1))
    try:
        made = pool.map(lambda change: template.render(sides=list(_sides(change))), in_turn)
        for change, card in zip(in_turn, tqdm(made, "Reading frames", len(in_turn), leave=False, delay=2), strict=True):
            budget -= len(card.encode(errors="replace"))
            if budget < 0:
                break
            cards[change.group][1].append(card)
    finally:
        pool.shutdown(cancel_futures=True)
    return cards


def _sides(change: Change) -> Iterator[Json]:
    """Frames that the side before showed too are not repeated."""
    earlier = None
    for label, line in change.sides:
        side: Json = {"label": label, "line": line, "frames": [], "view": "The same frames"}
        if (shown := _shown(line)) != earlier:
            side["view"] = (
                describe_shown(shown) if line.shown is not None or not shown else "Frames from all over the video"
            )
            try:
                frames = read_thumbnails(shown)
                side["frames"] = [(each["seconds"], base64.b64encode(each["jpeg"]).decode()) for each in frames]
            except RowError as error:
                side["view"] += f". No frames are shown: {one_line(error)}"
        earlier = shown
        yield side


def _shown(line: Record) -> Sequence[Shown]:
    """Earlier releases recorded only the video's path."""
    if line.shown is not None:
        return line.shown
    return [{"kind": "video", "source": line.video}] if line.video else []
