"""--compare: the paired difference between two evaluations, the rows that changed, and the settings that differ."""

from typing import NamedTuple

from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation import holes, recorded
from open_r1_video.evaluation.folder import Evaluation
from open_r1_video.evaluation.matching import match
from open_r1_video.scores import statistics
from open_r1_video.scores.records import Json, Record, Records, by_row
from open_r1_video.scores.verdict import PREFIX, since_start, verdict_of
from open_r1_video.tasks.text import ROUGE_L

_ROWS_SHOWN = 10
Pairs = list[tuple[Record, Record]]


class Pairing(NamedTuple):
    pairs: Pairs  # the rows that both runs answered, and neither model trained on
    trained: Pairs
    unpaired: int  # rows that only one run answered
    conflicts: list[str]  # ids of those that stand for another row in each run


def pair_rows(before: Records, after: Records, names: tuple[str, str]) -> Pairing:
    """With repeats, a row has its first reply and its mean score."""
    old, new = by_row(before), by_row(after)
    found = match(old, new)
    left = {row.key for row in old} - {row.key for row in found.values()}
    conflicts = [row.key for row in new if row.key in left and row.key not in found]
    if not found:
        why = f": id {conflicts[0]} has another question or video in each" if conflicts else ""
        raise UserError(f"{names[0]} and {names[1]} have no row in common{why}")
    pairs = [(found[row.key], row) for row in new if row.key in found]
    if row := next((new for old, new in pairs if old.answer and new.answer and old.answer != new.answer), None):
        raise UserError(f"{names[0]} and {names[1]} are about other data: id {row.id} has two answers")
    unpaired = len(old) + len(new) - 2 * len(pairs)
    whole = [pair for pair in pairs if not any(map(_is_hole, pair))]
    held_out = [pair for pair in whole if not (pair[0].trained or pair[1].trained)]
    trained = [pair for pair in whole if pair[0].trained or pair[1].trained]
    return Pairing(held_out, trained, unpaired + len(pairs) - len(whole), conflicts)


def read_scores(place: str, allow_partial: bool) -> Evaluation:
    run = Evaluation.read(place, "id")
    if not run.records[0].is_ours:  # another tool's lines must have been graded
        run = Evaluation.read(place)
    if (unmarked := holes.unmarked_holes(run.summary, run.records)) and not allow_partial:
        raise UserError(
            f"the score of {place} has holes: {'; '.join(unmarked)}. Run that evaluation again to finish it, or give "
            f"{holes.ASK_FOR_PARTIAL} to compare the other rows"
        )
    return run


def compare(first: Evaluation, second: Evaluation, allow_partial: bool) -> Json:
    """Print and return how `second` differs from `first`."""
    baseline, name = first.place, second.place
    pairs, trained, unpaired, conflicts = pair_rows(first.records, second.records, (baseline, name))
    partial = [f"{run.place}: {reason}" for run in (first, second) for reason in run.partial]
    if conflicts:
        partial.append(f"{len(conflicts)} ids, such as {conflicts[0]}, have another question or video in each run")
        if not allow_partial:
            raise UserError(f"{partial[-1]} ({baseline}, {name}). {holes.ASK_FOR_PARTIAL} compares the other rows")
    result: Json = {"baseline": baseline, "run": name, "unpaired": unpaired}
    held_out, sentences = split_by_measure(pairs)
    if found := statistics.difference(held_out):
        result |= found
        print(f"{name} against {baseline}: {statistics.describe_difference(found)}{holes.mark(partial)}")
        print(f"{found['better']} better, {found['worse']} worse, {unpaired} in only one of the runs")
    if found := statistics.difference(sentences):
        result[ROUGE_L] = found
        print(f"{name} against {baseline}, in ROUGE-L: {statistics.describe_difference(found)}{holes.mark(partial)}")
    if apart := statistics.difference(split_by_measure(trained)[0] or trained):
        result["trained"] = apart
        print(f"Apart, on footage that either model trained on: {statistics.describe_difference(apart)}")
    if bare := [(old, new) for old, new in pairs if old.score is None and new.score is None]:
        result["without_answers"] = _compare_replies(bare)
    elif not result.keys() & {"difference", ROUGE_L, "trained"}:
        raise UserError(f"{baseline} and {name} have no scored row in common")
    if partial:
        result["partial"] = partial
    if "benchmark" in first.summary:
        result["baseline_score"] = first.summary["benchmark"]["score"]

    changed = [_change(old, new) for old, new in sorted(pairs, key=gain) if gain((old, new))]
    changed += [_change(old, new) for old, new in bare if old.prediction != new.prediction]
    for row in changed[:_ROWS_SHOWN]:
        old, new = (_describe(**row[side]) for side in ("before", "after"))
        print(f"  {row['id']}: {old} -> {new}" + (f" for {_short(row['question'])}" if row["question"] else ""))
    if len(changed) > _ROWS_SHOWN:
        print(f"  and {len(changed) - _ROWS_SHOWN} more; the JSON file in --output_dir lists all under `changed`")
    return result | {"differing_settings": _report_differences(first, second), "changed": changed}


def split_by_measure(pairs: Pairs) -> tuple[Pairs, Pairs]:
    """Those that count in accuracy, and those that ROUGE-L scores."""
    sentences = [pair for pair in pairs if ROUGE_L in (pair[0].task, pair[1].task)]
    return [pair for pair in pairs if ROUGE_L not in (pair[0].task, pair[1].task)], sentences


def _compare_replies(pairs: Pairs) -> Json:
    """Of rows without answers: how many changed, and where both have the same teacher, the verdict on agreement."""
    changed = sum(old.prediction != new.prediction for old, new in pairs)
    print(f"Without answers: {changed} of {len(pairs)} replies changed.")
    figures = since_start([(old, new) for old, new in pairs if old.teacher_answer == new.teacher_answer])
    print(verdict_of(figures, prefix="") or "To tell which is better, evaluate the first with --teacher_gap true.")
    return {"rows": len(pairs), "changed": changed} | {k.removeprefix(PREFIX): v for k, v in figures.items()}


def _describe(prediction: str | None, score: float | None) -> str:
    return _short(prediction) + ("" if score is None else f" ({score:.2g})")


def gain(pair: tuple[Record, Record]) -> float:
    was, now = pair[0].score, pair[1].score
    return 0 if was is None or now is None else now - was


def _is_hole(row: Record) -> bool:
    return row.missing or (row.score is None and bool(row.judge_error))


def _report_differences(first: Evaluation, second: Evaluation) -> dict[str, list[object]] | None:
    """Warn of settings that make the comparison unfair. None where either run's are unknown."""
    earlier, later = (recorded.evaluation_settings(run.summary) for run in (first, second))
    if not earlier or not later:
        unknown = second if earlier else first
        notify(f"The settings behind the replies of {unknown.place} are unknown, and not compared.")
        return None
    if differing := recorded.differences(earlier, later):
        listing = "; ".join(f"--{flag} {old!r} -> {new!r}" for flag, (old, new) in differing.items())
        notify(
            f"Warning: {first.place} and {second.place} differ in more than the model: {listing}. "
            "--settings_from RUN gives a model the frames, prompt and decoding of another run."
        )
    return differing


def _change(old: Record, new: Record) -> Json:
    return {
        **{name: getattr(new, name) or getattr(old, name) or None for name in ("question", "video", "answer")},
        "id": new.id,
        "before": {"prediction": old.prediction, "score": old.score},
        "after": {"prediction": new.prediction, "score": new.score},
    }


def _short(value: object) -> str:
    text = "no answer" if value is None else str(value).partition("\n")[0]
    return ascii(text)[1:-1][:60] if not text.isprintable() else text[:60]
