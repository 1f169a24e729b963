"""Reading what earlier releases stored, as today's settings, rows and records.

The first release recorded neither its data nor its weights' step. Runs of defaults version 1, which includes the
second release, had other default settings and another held-out split.
"""

import dataclasses
import json
import math
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from transformers import TrainingArguments

from open_r1_video.checkpoint.checkpoints import ADAPTER_FOLDER, Manifest, defaults_version, read_manifest, step_of
from open_r1_video.checkpoint.weights_record import WeightsRecord, evaluations_at
from open_r1_video.config_files import read_yaml
from open_r1_video.data.dataset import SKIPPED_FILE, SampleSet, Skip, Source
from open_r1_video.data.epochs import GAP, Epochs
from open_r1_video.data.formats.fields import plain_name
from open_r1_video.data.formats.files import read_lines
from open_r1_video.data.formats.row_media import read_media
from open_r1_video.data.groups import Key, connected
from open_r1_video.data.messages import MARK, Turn, media_in
from open_r1_video.data.samples import Origin, Sample
from open_r1_video.engine.arguments import RunConfig
from open_r1_video.errors import RowError
from open_r1_video.runs.files import CONFIG_FILE, METRICS_FILE
from open_r1_video.tasks.choice import WORDED_LABEL
from open_r1_video.tasks.replies import LEAD_IN

Place = tuple[str, int]  # a file's name, and a line

_PLACEHOLDER = "placeholder"
_NEWLY_SKIPPED = "the run began with this row, but now "
# Rows skipped for these reasons were found during training, so they kept their places in the order.
_SKIP_IN_TRAINING = re.compile(
    rf"^{_NEWLY_SKIPPED}|^cannot (?:read|fetch) |\d tokens|^the chat template|has no frame between|no frames in it"
    r"|^a picture is |^its size is "
)
_OLD_CONTEXT_FIELDS = ("teacher_context", "question", "conversations", "messages", "temporal_grounding")
_NEW_FIELDS = ("correct_choice", "answer_id", "answers", "reward_model", "option", "vid", "video_idx", "q_uid")
_READER_CHANGES: dict[str, Callable[[Sample], object]] = {
    "are asked for a span of time, and scored by it": lambda sample: sample.spans,
    "have fields that disagree, of which another may be taken": lambda sample: any(
        "disagree" in remark for remark in sample.remarks
    ),
    "show the teacher their answer": lambda sample: (
        not sample.question and sample.context.answer and not _has(sample, *_OLD_CONTEXT_FIELDS)
    ),
    "take their answer, options or video from a field that was not read": lambda sample: _has(sample, *_NEW_FIELDS),
    "accept several answers": lambda sample: len(sample.references) > 1,
    "use their own `fps`": lambda sample: _has(sample, "fps") and sample.video and "sample_fps" in sample.video.options,
    "use their `history`": lambda sample: _has(sample, "history") and sample.form == "messages",
    "have media in place of the marks in their `prompt`": lambda sample: MARK.search(str(sample.row.get("prompt"))),
    "have their options or answer read by newer rules": lambda sample: (
        any(re.match(r"\(?\w[).]", option) for option in sample.options.values())
        or (sample.options and WORDED_LABEL.search(sample.question))
        or (sample.options and LEAD_IN.search(sample.reply or ""))
    ),
}
_SCHEDULE = ("max_steps", "num_train_epochs", "logging_steps")
_METHODS = {"reward_funcs": "GRPO", "divergence": "SDPO", "include_reasoning": "SFT"}  # by a telltale setting
_Fingerprint = tuple[tuple[int, ...], bytes]  # a weight's shape and its first row


# Settings


def recorded_settings(checkpoint: Path, args: RunConfig) -> dict[str, Any]:
    """A checkpoint's config.yaml. Settings that were added since have their defaults."""
    recorded = read_yaml(checkpoint / CONFIG_FILE)
    if (adapter := checkpoint / "adapter_config.json").exists():  # the first release did not record a `peft_config`
        saved = json.loads(adapter.read_bytes())
        recorded.update(lora_r=saved["r"], lora_alpha=saved["lora_alpha"], lora_dropout=saved["lora_dropout"])
    if "output_dir" not in recorded:  # an uploaded checkpoint omits settings on purpose
        return recorded
    own = set(dataclasses.fields(args)) - set(dataclasses.fields(TrainingArguments))
    return {each.name: each.default for each in own if each.default is not dataclasses.MISSING} | recorded


def earlier_defaults(args: RunConfig, checkpoint: Path, inherited: Iterable[str]) -> dict[str, Any]:
    """The settings that the run left at a default which has changed since, or which is derived or `inherited` now."""
    recorded, kind = read_yaml(checkpoint / CONFIG_FILE), type(args)
    then: dict[str, Any] = {"divergence": "jsd", "teacher_temperature": 1.0}
    if is_first := defaults_version(checkpoint) == 1:
        then |= {name: getattr(kind, name) for name in ("learning_rate", *inherited)}
        then |= {"teacher": "live", "force_answer": False}
    kept = {
        name: value
        for name, value in then.items()
        if name in args.given and args.is_default(name) and recorded.get(name, value) == value
    }
    if is_first and args.given_eval_ratio is None and "eval_ratio" in recorded:
        kept["eval_ratio"] = recorded["eval_ratio"]
    return kept


# Rows


def restore_rows(
    data: SampleSet, sources: Sequence[Source], checkpoint: Path, record: Mapping[str, Any] | None, args: RunConfig
) -> None:
    """For a run that the first release began, rebuild the list from which its split and its order were drawn.

    Rows that only today's reader accepts are left out. Those that it rejects get placeholders. `record` is data.json.
    """
    run = checkpoint.resolve().parent
    if record is None and (run / SKIPPED_FILE).is_file():
        at_start = [line for line in read_lines(run / SKIPPED_FILE) if not _SKIP_IN_TRAINING.search(line["reason"])]
        skipped_before = {_place(line["file"], line["line"]) for line in at_start}
    elif record and record["skipped_by_first_release"] is not None and not args.allow_changed_data:
        skipped_before = {(file, line) for file, line in record["skipped_by_first_release"]}
    else:  # a later release began the run, or the list is lost, or its line numbers are of other data
        return
    lost = [skip for skip in data.skipped if _place_of(skip.origin) not in skipped_before]
    # A conversation is also listed if only one of its questions was skipped, and then it still is.
    new = skipped_before - {_place_of(skip.origin) for skip in data.skipped}
    left_out = [sample.origin for sample in data.samples if _place_of(sample.origin) in new]
    data.samples = [sample for sample in data.samples if _place_of(sample.origin) not in new]
    data.samples += _placeholders(lost, sources)
    data.skipped_by_first_release = skipped_before
    data.samples.sort(key=lambda sample: sample.origin.number)
    data.skipped = [
        skip if _place_of(skip.origin) in skipped_before else Skip(skip.origin, _NEWLY_SKIPPED + skip.reason)
        for skip in data.skipped
    ]
    if left_out:
        data.warnings.append(
            f"{len(left_out)} rows that the run began without are readable now, and stay out: {_first_few(left_out)}."
        )
    if lost:
        data.warnings.append(f"{len(lost)} rows that the run began with are skipped from here on: {_first_few(lost)}.")


def remove_placeholders(data: SampleSet) -> None:
    """Their places in each epoch stay empty."""
    if any(sample.form == _PLACEHOLDER for sample in data.samples):
        indices = iter(range(len(data)))
        data.epochs = Epochs([GAP if sample.form == _PLACEHOLDER else next(indices) for sample in data.samples])
        data.samples = [sample for sample in data.samples if sample.form != _PLACEHOLDER]


def data_changes(checkpoint: Path, eval_ratio: object, data: SampleSet, args: RunConfig) -> tuple[list[str], list[str]]:
    """Without data.json: changes in the training rows, and those that may leak held-out rows into training."""
    manifest, rows, ratio = read_manifest(checkpoint), data.epoch_size, args.eval_ratio
    counted = manifest["samples"] if manifest else rows
    changes = [f"there were {counted} training rows and are now {rows}"] if counted != rows else []
    return changes, [f"--eval_ratio was {eval_ratio} and is now {ratio}"] if eval_ratio != ratio else []


def reader_changes(samples: Iterable[Sample]) -> list[str]:
    """A sentence for each way in which today's reader may differ from the first release's on these rows."""
    changed = defaultdict(list)
    for sample in (sample for sample in samples if isinstance(sample, Sample)):
        for change in (change for change, applies in _READER_CHANGES.items() if applies(sample)):
            changed[change].append(sample.origin)
    return [f"{len(origins)} rows now {change}: {_first_few(origins)}" for change, origins in changed.items()]


def skipped_numbers(checkpoint: Path, data: SampleSet) -> set[int]:
    """The rows that were skipped, for a checkpoint that has only its run's list of their ids."""
    ids = {str(line.get("id")) for line in read_lines(checkpoint.parent / SKIPPED_FILE)}
    return {sample.origin.number for sample in data.samples if str(sample.origin.id) in ids}


def _placeholders(skips: Sequence[Skip], sources: Sequence[Source]) -> list[Sample]:
    """Each keeps its row's media, because the split groups rows by them."""
    wanted, found = {(skip.origin.file, skip.origin.line): skip.origin for skip in skips}, []
    for row, reader in ((row, reader) for rows, reader in sources for row in rows if (row.file, row.line) in wanted):
        try:
            media = read_media(reader.named(row.value), reader.locate)
        except RowError:
            media = []
        found.append(Sample(wanted[row.file, row.line], (Turn("user", tuple(media)),), answer="?", form=_PLACEHOLDER))
    return found


def _has(sample: Sample, *fields: str) -> bool:
    return any(plain_name(name) in fields for name, value in sample.row.items() if value is not None)


def _place(file: str | None, line: int) -> Place:
    return os.path.basename(file or ""), line


def _place_of(origin: Origin) -> Place:
    return _place(origin.file, origin.line)


def _first_few(rows: Sequence[Origin | Skip]) -> str:
    return "; ".join(map(str, rows[:3])) + (f"; and {len(rows) - 3} more" if len(rows) > 3 else "")


# The held-out split of defaults version 1


def groups_by_path(samples: Sequence[Sample]) -> list[int]:
    def paths(sample: Sample) -> list[Key]:
        sources = (each.source[0] if isinstance(each.source, tuple) else each.source for each in media_in(sample.turns))
        return [Key(os.path.realpath(source)) for source in sources if isinstance(source, str)]

    return connected(list(map(paths, samples)))


def version_1_held_out(data: SampleSet, ratio: float, seed: int) -> list[Sample]:
    """Videos were grouped by path, and the groups shuffled."""

    def pool(sample: Sample) -> str:
        return sample.source if data.weights else ""

    by_group = defaultdict(list)
    for group, sample in zip(groups_by_path(data.samples), data.samples, strict=True):
        by_group[group].append(sample)
    groups, is_labelled = list(by_group.values()), any(sample.answer for sample in data.samples)
    random.Random(seed).shuffle(groups)
    sizes, counts, taken = Counter(map(pool, data.samples)), Counter[str](), []
    for rows in groups:
        own = Counter(map(pool, rows))
        is_wanted = any(counts[name] < ratio * sizes[name] - 1e-9 for name in own)
        leaves_some = all(counts[name] + own[name] < sizes[name] for name in own)
        if is_wanted and leaves_some and (not is_labelled or any(sample.answer for sample in rows)):
            taken += rows
            counts.update(own)
    return taken


def version_1_held_out_episodes(episodes: Iterable[str], ratio: float, seed: int) -> list[str]:
    names = sorted(set(episodes))
    return random.Random(seed).sample(names, min(max(round(ratio * len(names)), 1), len(names) - 1))


# Weights without weights.json


class _FinalModel(NamedTuple):
    step: int | None  # None where the run's files do not tell
    is_newest: bool


def weights_record(
    folder: Path,
    run: Path | None,
    checkpoints: Sequence[Path],
    settings: Mapping[str, object],
    manifest: Manifest | None,
) -> WeightsRecord:
    """`folder` is a checkpoint, which has its own log wherever it is moved, or else the final model of `run`."""
    if "learning_rate" not in settings:  # not a run's
        return WeightsRecord()
    step, log = None, []
    if (file := folder / "trainer_state.json").is_file() and folder.resolve() != run:
        state = json.loads(file.read_bytes())
        step, log = state["global_step"], state["log_history"]
    elif run:
        step, log = _final_model(run, checkpoints).step, read_lines(run / METRICS_FILE)
    method = next((method for name, method in _METHODS.items() if name in settings), "")
    return WeightsRecord(
        step,
        method=str(manifest["settings"]["method"]) if manifest else method,
        rows_per_step=manifest["rows_per_step"] if manifest else None,
        evaluations=evaluations_at(step, log),
        excludes_trained_videos=False,
    )


def final_model_is_newest(run: Path, checkpoints: Sequence[Path]) -> bool:
    if WeightsRecord.read(checkpoints[-1]):  # the final model's record is lost, or a later release resumed the run
        return _same_weights(checkpoints[-1], run) is True
    return _final_model(run, checkpoints).is_newest


def _final_model(run: Path, checkpoints: Sequence[Path]) -> _FinalModel:
    """`checkpoints` are those that have their weights, oldest first."""
    settings = read_yaml(run / CONFIG_FILE) if (run / CONFIG_FILE).is_file() else {}
    keeps_best, end = bool(settings.get("load_best_model_at_end")), _step_at_end(run, settings)
    if not checkpoints:
        return _FinalModel(None if keeps_best else end, True)
    newest, state = checkpoints[-1], json.loads((checkpoints[-1] / "trainer_state.json").read_bytes())
    same = next((step_of(each) for each in reversed(checkpoints) if _same_weights(each, run)), None)
    is_last = state["global_step"] >= state["max_steps"]
    if keeps_best and (is_last or end):
        best = state["best_global_step"] if is_last else None
        return _FinalModel(same or best, not (same and best) or same == best)
    if same:
        return _FinalModel(same, same == step_of(newest))
    if end and end > step_of(newest):  # the last checkpoint was deleted, or never saved
        return _FinalModel(end, True)
    if is_last and _same_weights(newest, run) is None:
        return _FinalModel(step_of(newest), True)
    return _FinalModel(None, False)


def _same_weights(checkpoint: Path, run: Path) -> bool | None:
    """Whether the run's final model has this checkpoint's weights. None if they cannot be compared.

    The two name their weights differently, so this compares values. A merged model is known by its adapter.
    """
    try:
        saved = _fingerprints(file for file in checkpoint.glob("*.safetensors") if "teacher-" not in file.name)
        final = _fingerprints([*run.glob("*.safetensors"), *run.glob(f"{ADAPTER_FOLDER}/*.safetensors")])
    except (OSError, SafetensorError):  # a final save that was interrupted
        return False
    shapes = {shape for shape, _ in final}
    compared = {each for each in saved if each[0] in shapes}
    return compared <= final if compared else None


def _fingerprints(files: Iterable[Path]) -> set[_Fingerprint]:
    found = set()
    for file in files:
        with safe_open(file, "pt") as weights:
            for part in map(weights.get_slice, weights.keys()):
                if len(shape := tuple(part.get_shape())) in (1, 2):  # experts' stacked weights change their layout
                    found.add((shape, (part[:1] if len(shape) == 2 else part[:]).float().numpy().tobytes()))
    return found


def _step_at_end(run: Path, settings: dict[str, object]) -> int | None:
    """The last step that the run planned, if its log has every line that was due up to it."""
    lines = [line for line in read_lines(run / METRICS_FILE) if line.get("step") and line.get("epoch")]
    if not lines:
        return None
    logged, epoch = lines[-1]["step"], lines[-1]["epoch"]
    last, epochs, every = (float(str(settings.get(name) or 0)) for name in _SCHEDULE)
    end = int(last) if last > 0 else math.ceil(epochs * round(logged / epoch))
    interval = math.ceil(every * end if every < 1 else every)
    return end if logged <= end < logged + max(interval, 1) else None
