"""Score a checkpoint, a LoRA adapter or a served model, on data files or on benchmarks by name."""

import dataclasses
import functools
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])
if __name__ == "__main__":  # before the imports, which take seconds
    from open_r1_video.cli import answer_help

    sys.argv[1:] = answer_help(Path(__file__).stem, sys.argv[1:])

from open_r1_video import cli
from open_r1_video.data.dataset import SampleSet, load_sources
from open_r1_video.data.mixture import select_sources
from open_r1_video.data.sources import open_data
from open_r1_video.errors import UserError, notify
from open_r1_video.evaluation import gap_rows
from open_r1_video.evaluation.benchmarks import suite
from open_r1_video.evaluation.benchmarks.entry import Benchmark
from open_r1_video.evaluation.benchmarks.judging import apply_judge
from open_r1_video.evaluation.budget import warn_of_overrides
from open_r1_video.evaluation.collecting import Model, Results, collect
from open_r1_video.evaluation.comparison import compare, read_run
from open_r1_video.evaluation.conditions import ALL_SECTIONS, STUDENT, TEACHER, conditions
from open_r1_video.evaluation.config import EvaluateConfig, EvaluateFlags
from open_r1_video.evaluation.local import LocalModel
from open_r1_video.evaluation.predictions import regrade
from open_r1_video.evaluation.ranks import process_group, rank
from open_r1_video.evaluation.results import make_folder, write_json, write_results, write_submission
from open_r1_video.evaluation.self_eval_flags import translate
from open_r1_video.evaluation.served import ServedModel
from open_r1_video.evaluation.statistics import Line
from open_r1_video.generation.answering import problems_by_id
from open_r1_video.settings.context import TeacherView
from open_r1_video.settings.fields import listed
from open_r1_video.settings.grading import GradingSettings
from open_r1_video.settings.mixture import read_mixture
from open_r1_video.tasks.grader import Grader


def main(argv: Sequence[str] | None = None) -> Line:
    given = translate(cli.parse_settings(EvaluateFlags, argv, __doc__))
    args = EvaluateConfig.of(given)
    if args.only_compares:
        first, second = listed(args.compare)
        is_suite = suite.benchmarks_in(first) or suite.benchmarks_in(second)
        comparison = suite.compare_suites(first, second) if is_suite else compare(read_run(first), read_run(second))
        if "output_dir" in given:
            write_json(make_folder(args) / "comparison.json", comparison)
        return comparison

    grader = Grader(args.group(GradingSettings), args.output_dir)
    with process_group():
        if not args.benchmark:
            data = load_rows(args)
            return evaluate(open_model(args), grader, data, args, given)
        model = open_model(args)  # a wrong name should not wait for the downloads
        summaries = {}
        for name, benchmark, data, own_args in suite.prepare(args):
            notify(f"== {name}")
            summaries[name] = evaluate(model, grader, data, own_args, given, benchmark)
        return suite.write_table(summaries, args) if rank() == 0 else {}


def evaluate(
    model: Model | None,
    grader: Grader,
    data: SampleSet,
    args: EvaluateConfig,
    given: Collection[str],
    benchmark: Benchmark | None = None,
) -> Line:
    """One set of rows, into one folder. `given` names the flags that the user set. Rank 0 returns the summary."""
    others = [read_run(place) for place in listed(args.compare)]
    if model is None:
        is_subset = bool(args.max_eval_samples)
        results: Results = {STUDENT: regrade(str(args.predictions), data, is_subset, args.prompt_opened_thought)}
        make_folder(args)
    else:
        make_folder(args)
        for warning in data.warnings:
            notify(f"Warning: {warning}")
        asked = conditions(data.samples, args) if args.teacher_gap else {STUDENT: data.samples}
        if args.teacher_gap:
            gap_rows.check_view(model.builder, asked[TEACHER], args, given)
        if rank() == 0:
            warn_of_overrides(model.builder, data.samples, given)
        results = collect(model, asked, args)
    if rank() > 0:
        return {}
    if args.submission:
        return write_submission(results, data, args)
    rescore = functools.partial(apply_judge, benchmark, grader) if benchmark else grader.rescore
    if args.teacher_gap and not args.score_func:
        rescore = functools.partial(gap_rows.rescore_answered, rescore)
    problems = problems_by_id(data.samples)
    results = {name: rescore(lines, problems) for name, lines in results.items()}
    return write_results(results, data, args, others, benchmark)


def open_model(args: EvaluateConfig) -> Model | None:
    return None if args.predictions else ServedModel(args) if args.api_base else LocalModel(args)


def load_rows(args: EvaluateConfig) -> SampleSet:
    mixture = read_mixture(args.mixture, "--mixture") if args.mixture else None
    no_view = dataclasses.asdict(TeacherView())  # each condition gets its own
    wording = replace(args, **ALL_SECTIONS, **no_view), args.prompt_template, args.teacher_context_field
    data = load_sources(
        open_data(args, *wording),
        for_grading=not (args.submission or args.score_func or args.teacher_gap),
        with_context=args.teacher_gap,
        with_media=not args.predictions,
        teaches=lambda sample: True,  # there is no teacher here, and so nothing to warn of
    )
    if not data.samples and data.skipped and all("no answer" in skip.reason for skip in data.skipped):
        raise UserError(
            f"no row has an answer, such as {data.skipped[0]}. --field_map answer=NAME names their field; "
            "--submission true and --teacher_gap true do without"
        )
    if mixture:
        select_sources(data, mixture, args.max_skipped_ratio, args.seed)
    data.require_usable(args.max_skipped_ratio)
    data.keep_random(args.max_eval_samples, args.seed)
    if args.teacher_gap:
        gap_rows.check_rows(data, args)
    return data


if __name__ == "__main__":
    cli.run(main)
