"""A run's data, from its settings or from datasets given in Python."""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from open_r1_video.data.dataset import SampleSet, load_sources
from open_r1_video.data.formats.files import read_hub_rows
from open_r1_video.data.formats.rows import Row, number_rows
from open_r1_video.data.held_out import count_shared, hold_out
from open_r1_video.data.samples import Sample
from open_r1_video.data.sources import Source, make_reader, media_folder, open_sources
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import UserError
from open_r1_video.settings.context import TeacherContextConfig
from open_r1_video.settings.fields import listed

GivenRows = SampleSet | Collection[Mapping[str, object]]  # the second is a list of dicts or a `datasets.Dataset`


class TeacherRows(Protocol):
    """Which rows a teacher has something to add to."""

    def differs_on(self, sample: Sample) -> bool: ...

    def teaches(self, sample: Sample) -> bool: ...


def run_data(
    args: RunConfig,
    train: GivenRows | None = None,
    evaluation: GivenRows | None = None,
    add_targets: Callable[[SampleSet], None] | None = None,
    teacher: TeacherRows | None = None,
) -> tuple[SampleSet, SampleSet | None]:
    """The training rows and the held-out ones. A `SampleSet` for training is this function's own result.

    `add_targets` is for a method that learns the rows' own replies. It is given the rows that are not held out.
    """
    if isinstance(train, SampleSet):
        return train, None if evaluation is None else eval_data(args, evaluation)
    if sum((evaluation is not None, bool(args.eval_jsonl_path), bool(args.eval_ratio))) > 1:
        raise UserError("give only one of --eval_jsonl_path, --eval_ratio and, in Python, eval_dataset")
    seed = args.seed if args.data_seed is None else args.data_seed
    teaches = teacher.teaches if teacher else lambda sample: True
    sources = _train_sources(args, train)
    data = load_sources(
        sources, for_grading=bool(add_targets), with_context=bool(args.workload.context), teaches=teaches
    )
    data.require_usable(args.max_skipped_ratio, args.output_dir if args.should_save and not args.dry_run else None)
    held_out = None
    if args.eval_ratio:
        held_out = hold_out(data, args.eval_ratio, seed)
    elif args.eval_jsonl_path or evaluation is not None:
        held_out = eval_data(args, evaluation)
    if add_targets:
        add_targets(data)
    data.keep_random(args.max_train_samples, seed)
    if held_out is not None:
        held_out.keep_random(args.max_eval_samples, seed)
        if shared := count_shared(data, held_out):
            data.warnings.append(f"{shared} of {len(held_out)} evaluation rows show media that is also trained on.")
        if args.eval_strategy == "no" and evaluation is None:
            data.warnings.append("--eval_strategy is no, so the evaluation rows are not used during training.")
        if held_out.skipped:
            data.warnings.append(f"{len(held_out.skipped)} evaluation rows are skipped, such as {held_out.skipped[0]}.")
        if teacher and not any(map(teacher.differs_on, held_out.samples)):
            data.warnings.append("No evaluation row has context for the teacher, so only the student is evaluated.")
    elif args.eval_strategy != "no" or args.eval_on_start:
        raise UserError("--eval_strategy and --eval_on_start need evaluation data: --eval_jsonl_path or --eval_ratio")
    return data, held_out


def eval_data(args: RunConfig, dataset: GivenRows | None = None) -> SampleSet:
    if isinstance(dataset, SampleSet):
        return dataset
    if dataset is None:
        sources = open_sources(args, args.eval_jsonl_path, *_reading(args))
    else:
        sources = [_in_memory(args, _given_rows(dataset, "eval_dataset"))]
    data = load_sources(
        sources, for_grading=not args.score_func, with_context=bool(args.workload.context), teaches=lambda sample: True
    )
    data.require_usable(args.max_skipped_ratio)
    return data


def _train_sources(args: RunConfig, dataset: Collection[Mapping[str, object]] | None) -> list[Source]:
    if dataset is not None:
        return [_in_memory(args, _given_rows(dataset, "train_dataset"))]
    if args.jsonl_path:
        if args.dataset_name:  # Open-R1-Video's scripts give both, and read the file
            args.notes.append(f"--dataset_name {args.dataset_name} is not used, as --jsonl_path is given.")
        return open_sources(args, args.jsonl_path, *_reading(args))
    if args.dataset_name:
        return [_in_memory(args, read_hub_rows(args.dataset_name, args.dataset_split))]
    raise UserError("no data: give --jsonl_path or --dataset_name (in Python, train_dataset)")


def _reading(args: RunConfig) -> tuple[TeacherContextConfig | None, str, str]:
    return args.workload.context, args.prompt_template, args.teacher_context_field


def _in_memory(args: RunConfig, rows: list[Row]) -> Source:
    folder = media_folder(next(iter(listed(args.video_base_dir)), None), None)
    return rows, make_reader(args, folder, *_reading(args))


def _given_rows(dataset: Collection[Mapping[str, object]], name: str) -> list[Row]:
    if isinstance(dataset, dict | str) or not hasattr(dataset, "__len__"):
        raise UserError(f"{name} must be a datasets.Dataset or a list of dicts, not a {type(dataset).__name__}")
    return number_rows(dataset)
