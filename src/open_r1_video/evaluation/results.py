"""From graded records to an evaluation's result: refuse it if it has holes, or else sum it up and save it."""

import json
from collections.abc import Mapping
from pathlib import Path

from accelerate import PartialState

from open_r1_video import outputs
from open_r1_video.data.dataset import SampleSet
from open_r1_video.evaluation import holes
from open_r1_video.evaluation.benchmarks.entry import Benchmark
from open_r1_video.evaluation.comparison import compare
from open_r1_video.evaluation.conditions import BASE, STUDENT
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.evaluation.folder import (
    PREDICTIONS_FILE,
    SUBMISSION_FILE,
    Evaluation,
    as_lines,
    skipped_file,
    write_result,
)
from open_r1_video.evaluation.run_table import run_table
from open_r1_video.evaluation.summary import print_summary, reply_shares, summarize
from open_r1_video.scores.records import Json, Records, predictions_file
from open_r1_video.settings.secrets import without_secrets

UNSCORED_FILE = "unscored.jsonl"


def subset_of(data: SampleSet, benchmark: Benchmark | None) -> list[str]:
    """Says so if the user asked for only some of the rows."""
    asked, every = len(data) + len(data.skipped), benchmark.published_rows if benchmark else data.rows
    return [f"a subset of {len(data)} of {every} rows"] if asked < every and (benchmark or data.is_subset) else []


def require_whole(records: Records, data: SampleSet, args: EvaluateConfig) -> list[str]:
    """The holes, if the user allows them. Otherwise they are listed, and an earlier result stays as it is."""
    lost, ratio = holes.lost(data), args.max_skipped_ratio
    in_skipped, in_records = holes.in_skipped(lost), holes.in_records(records)
    limit = data.skip_limit(ratio) if ratio else data.rows if ratio is None and args.allow_partial else 0
    hint = (
        f" --max_skipped_ratio allows {limit}." if ratio is not None else f" {holes.ASK_FOR_PARTIAL} scores the rest."
    )
    if not {sample.origin for sample in data.samples} - {skip.origin for skip in lost}:
        refused, hint = in_skipped, ""
    else:
        refused = (in_skipped if len(lost) > limit else {}) | ({} if args.allow_partial else in_records)
        hint = hint if len(lost) > limit else f" {holes.ASK_FOR_PARTIAL} gives a partial score."
    if not refused:
        return [*in_skipped, *in_records]
    file = Path(args.output_dir, UNSCORED_FILE)
    if PartialState().is_main_process:
        failed = [record for record in records if record.missing or record.judge_error]
        lines = [*map(holes.skipped_line, lost), *({"id": r.id, "reason": r.judge_error or "no reply"} for r in failed)]
        outputs.write_text(file, as_lines(lines), overwrite=True)
    problems = "; ".join(f"{hole}, such as {example}" for hole, example in refused.items())
    kept = " Once that is mended, the same command goes on from the replies and verdicts so far." if records else ""
    where = " Check --video_base_dir." if data.missing_media else ""
    raise holes.IncompleteError(f"there is no score, as {problems}.{where} All are listed in {file}.{kept}{hint}")


def write_results(
    graded: Mapping[str, Records],
    partial: list[str],
    data: SampleSet,
    args: EvaluateConfig,
    settings: Json,
    baseline: Evaluation | None,
    benchmark: Benchmark | None,
) -> Json:
    """Print, save and return the summary. `settings` are those behind the replies."""
    records, folder = graded[STUDENT], Path(args.output_dir)
    files = {predictions_file(name): as_lines(record.to_line() for record in own) for name, own in graded.items()}
    files[skipped_file(folder).name] = as_lines(map(holes.skipped_line, data.skipped))
    summary = _submit(records, data, folder, files) if args.submission else summarize(graded, data, benchmark)
    if BASE in graded:
        held_out = {name: [record for record in own if not record.trained] for name, own in graded.items()}
        summary["table"] = run_table(held_out, args)
    if benchmark and "trained" in summary:
        partial = [*partial, f"{summary['trained']['rows']} rows that the model trained on are left out"]
    summary |= {"skipped": len(data.skipped), **({"partial": partial} if partial else {})}
    if args.submission:
        print(
            f"{summary['submission']} has {len(records)} rows' replies{holes.mark(partial)}: "
            f"{summary['unanswered']:.1%} unanswered, {summary['forced']:.1%} forced, {len(data.skipped)} skipped"
        )
    else:
        print_summary(summary, records, benchmark, args.output_dir)

    about = {"format_version": holes.FORMAT_VERSION, "settings": without_secrets(settings)}
    try:
        if baseline:
            this = Evaluation(args.output_dir, summary | about, records)
            summary["comparison"] = compare(baseline, this, args.allow_partial)
    finally:
        write_result(folder, files, summary | about)
        (folder / UNSCORED_FILE).unlink(missing_ok=True)
    return summary


def _submit(records: Records, data: SampleSet, folder: Path, files: dict[str, str]) -> Json:
    """A row that got no answer, or was skipped, is empty in the file and never guessed."""
    answers = {record.key: record.prediction or "" for record in records}
    files[SUBMISSION_FILE] = json.dumps(answers | {str(skip.origin.id): "" for skip in data.skipped}, indent=2)
    files[PREDICTIONS_FILE] = as_lines(
        {name: value for name, value in record.to_line().items() if name not in ("answer", "score", "task", "metrics")}
        for record in records
    )
    return {"submission": str(folder / SUBMISSION_FILE), "rows": len(records), **reply_shares(records)}
