"""`drive.py`'s commands."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from open_r1_video import cli, outputs
from open_r1_video.checkpoint.model_name import resolve_model
from open_r1_video.data.dataset import SampleSet, Skip
from open_r1_video.data.formats.files import read_lines, write_lines
from open_r1_video.data.workers import WorkerLoader
from open_r1_video.driving import design, evaluation, tasks
from open_r1_video.driving.config import EvaluationConfig, InferenceConfig, PredictConfig
from open_r1_video.driving.data import load_scenes, scenes_in
from open_r1_video.driving.drawing import draw_prediction
from open_r1_video.driving.model import DrivingModel
from open_r1_video.driving.scenes import Scene
from open_r1_video.driving.trainer import DrivingTrainer
from open_r1_video.engine import command
from open_r1_video.errors import RowError, UserError, notify, one_line
from open_r1_video.evaluation import holes
from open_r1_video.evaluation.folder import skipped_file
from open_r1_video.models.example_builder import Examples
from open_r1_video.runs.trained_on import TrainedOn
from open_r1_video.settings.fields import listed

PREDICTIONS_FILE, RESULT_FILE = "predictions.jsonl", "result.json"
Result = Mapping[str, object] | Skip


def train(argv: Sequence[str]) -> None:
    """Train a driving model on a pretrained backbone."""
    command.train(DrivingTrainer, argv, train.__doc__)


def evaluate(argv: Sequence[str]) -> None:
    """Measure displacement errors, question accuracy, and how instructions are followed and refused."""
    args = EvaluationConfig(**cli.parse_settings(EvaluationConfig, argv, evaluate.__doc__))
    data, folder, source = _start(args, "evaluate")
    if data.skipped and not args.allow_partial:
        raise _holes(data, "")
    is_trained = TrainedOn.read(source).includes(data.samples)
    model = DrivingModel.from_pretrained(source, use_cpu=args.use_cpu)
    trials = evaluation.Trials(scenes_in(data), model.builder, args.use_cot, args.by_command, args.seed)
    running = evaluation.run_trials(
        model, trials, range(len(data)), args.batch_size, args.num_workers, args.max_new_tokens
    )
    results = list(tqdm(running, total=len(data), unit="row", disable=None))
    metrics: dict[str, float] = {}
    with outputs.writing_together(folder, _earlier_files(folder)) as draft:
        _write_lines(draft, folder, data, results)
        for prefix, side in (("", False), ("trained_", True)):
            rows = zip(results, is_trained, strict=True)
            if own := [result for result, flag in rows if flag == side and not isinstance(result, Skip)]:
                metrics |= {prefix + name: value for name, value in evaluation.summarise(own).items()}
        partial = [f"a subset of {len(data)} of {data.rows} rows"] if data.is_subset else []
        partial += [f"{len(data.skipped)} rows were skipped"] if data.skipped else []
        if args.allow_partial or not data.skipped:
            marks = {"skipped_rows": len(data.skipped), **({"partial": partial} if partial else {})}
            outputs.write_json(draft / RESULT_FILE, metrics | marks)
    if data.skipped and not args.allow_partial:
        raise _holes(data, f" The other rows' predictions are in {folder}.")
    print(*(f"{name:<39} {round(value, 3)}" for name, value in metrics.items()), sep="\n")
    if any(is_trained):
        print("The scores that start with trained_ are on episodes that the model trained on.")
    print(f"See {folder / RESULT_FILE}{holes.mark(partial)}")


def predict(argv: Sequence[str]) -> None:
    """Draw each row's waypoints from above, beside its frame and the model's words."""
    args = PredictConfig(**cli.parse_settings(PredictConfig, argv, predict.__doc__))
    data, folder, source = _start(args, "predict")
    model = DrivingModel.from_pretrained(source, use_cpu=args.use_cpu)
    with outputs.writing_together(folder, _earlier_files(folder)) as draft:
        count = _write_lines(draft, folder, data, list(_draw_all(model, data, args, draft)))
    print(f"{count} pictures and {PREDICTIONS_FILE} are in {folder}")


def _draw_all(model: DrivingModel, data: SampleSet, args: PredictConfig, folder: Path) -> Iterator[Result]:
    builder = model.builder
    for batch in WorkerLoader(
        Examples(scenes_in(data), builder), batch_size=args.batch_size, num_workers=args.num_workers
    ):
        yield from (item for item in batch if isinstance(item, Skip))
        rows = []
        for seen in (item for item in batch if not isinstance(item, Skip)):
            try:
                rows.append(builder.inputs(seen, _task(seen.scene, args)._replace(by_command=args.by_command)))
            except RowError as error:
                yield Skip(seen.scene.origin, one_line(error))
        for row, prediction in zip(rows, model.answer(rows, args.max_new_tokens), strict=True):
            scene, name = row.seen.scene, f"{row.seen.scene.origin.number:06d}.png"
            draw_prediction(scene, prediction, row.task.text if model.speaks else "").save(folder / name)
            yield {**evaluation.described(scene, prediction), "picture": name}


def _task(scene: Scene, args: PredictConfig) -> tasks.Task:
    if args.question:
        return tasks.question(scene, args.question)
    if args.instruction:
        mode = tasks.SAFETY if args.safety else tasks.INSTRUCTION_FOLLOWING
        return tasks.Task("instruction", args.instruction, mode=mode)
    return tasks.driving(scene, args.use_cot)


def _start(args: InferenceConfig, name: str) -> tuple[SampleSet, Path, Path]:
    """The rows, the output folder and the weights' folder. All that can be refused is, before the weights load."""
    source = Path(resolve_model(args.model_name_or_path or ""))
    worded = [flag for flag in ("use_cot", "by_command", "question", "instruction") if getattr(args, flag, None)]
    if design.read(source)[0].variant == "base" and worded:
        raise UserError(f"--{worded[0]} needs text, and {source} is of the base variant")
    data = load_scenes(args.data_dir, args.jsonl_path, args.image_base_dir, labelled=name == "evaluate")
    data.require_usable(1.0)
    for warning in data.warnings:
        notify(f"Warning: {warning}")
    data.keep_random(args.max_samples or None, args.seed)
    folder = Path(args.output_dir or Path(args.model_name_or_path or "", name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}; choose another --output_dir") from None
    outputs.require_not_input(folder / PREDICTIONS_FILE, "--output_dir's", listed(args.jsonl_path))
    return data, folder, source


def _earlier_files(folder: Path) -> list[str]:
    pictures = (str(line.get("picture")) for line in read_lines(folder / PREDICTIONS_FILE))
    return [RESULT_FILE, *(name for name in pictures if re.fullmatch(r"\d+\.png", name))]


def _holes(data: SampleSet, kept: str) -> UserError:
    return UserError(
        f"there is no score, as {len(data.skipped)} rows were skipped, such as {data.skipped[0]}.{kept} "
        f"{holes.ASK_FOR_PARTIAL} scores the rest"
    )


def _write_lines(draft: Path, folder: Path, data: SampleSet, results: Sequence[Result]) -> int:
    data.skipped += [result for result in results if isinstance(result, Skip)]
    lines, listing = [result for result in results if not isinstance(result, Skip)], skipped_file(folder)
    write_lines(draft / PREDICTIONS_FILE, lines)
    write_lines(draft / listing.name, (skip.record() for skip in data.skipped))
    if not lines:
        raise UserError(f"no row can be used; the first is {data.skipped[0]}")
    if data.skipped:
        notify(f"Warning: {len(data.skipped)} rows are skipped, such as {data.skipped[0]}. See {listing}.")
    return len(lines)
