"""Uploads to the Hugging Face Hub.

Trainer's own would send the whole output folder, which holds prompts, answers and frames, and pickle the token into
it. Here only listed files are sent, without the settings and paths that describe the user's data or machine.
"""

import json
import os
import re
import shutil
import tempfile
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitInfo
from transformers import Trainer, TrainingArguments
from transformers.utils.hub import PushInProgress, hf_api

from open_r1_video.checkpoint import run_card, weights_record
from open_r1_video.checkpoint.checkpoints import ADAPTER_FOLDER, MANIFEST
from open_r1_video.checkpoint.held_out_log import START_FILE
from open_r1_video.checkpoint.weights_record import WeightsRecord
from open_r1_video.errors import UserError, notify, one_line
from open_r1_video.models.saved import public_base, public_name
from open_r1_video.runs import trained_on
from open_r1_video.runs.files import CONFIG_FILE, write_config
from open_r1_video.runs.trained_on import TrainedOn
from open_r1_video.settings.prompts import DEFAULT_PROMPT_TEMPLATE

_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
_DRIVING = ("driving.json", "driving.safetensors")
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "processor_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_TOKENIZER = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_TEMPLATES = ("special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
_RECORDS = (CONFIG_FILE, weights_record.FILE, trained_on.FILE)
_MODEL = (*_WEIGHTS, *_DRIVING, *_CONFIGS, *_TOKENIZER, *_TEMPLATES, *_RECORDS)
_ADAPTER_FOLDER = tuple(f"{ADAPTER_FOLDER}/{name}" for name in (*_ADAPTER, *_RECORDS))
# Left over from another model in the same folder or repository, any of these would be loaded with the new one.
MODEL_FILES = (*_MODEL, *_ADAPTER, *_ADAPTER_FOLDER)
EXPORT_FILE = "export.json"  # lists an export's files
_TRAINER_STATE = "trainer_state.json"
_OPTIMIZER = ("optimizer.pt", "scheduler.pt", "scaler.pt", "latest", "global_step*/*_states.pt")
_STATES = ("health.json", START_FILE, _TRAINER_STATE)
_RESUME = (*_OPTIMIZER, "rng_state*.pth", "teacher-*-of-*.safetensors", *_STATES, MANIFEST)
_FIXED_CHOICES = ("optim", "lr_scheduler_type", "teacher")  # settings that a resume must compare
_STAGING_PREFIX = "_hub_upload_"


def open_repo(args: TrainingArguments, token: str | None, private: bool | None) -> str:
    """Create the repository and its branch unless they exist, and return the repository's full name."""
    name = args.hub_model_id or Path(args.output_dir or "").absolute().name
    token = args.hub_token if token is None else token
    name = create_repo(name, token, args.hub_private_repo if private is None else private, args.hub_revision)
    for leftover in Path(args.output_dir or "").glob(f"{_STAGING_PREFIX}*"):  # from a run that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    return name


def create_repo(name: str, token: str | None, private: bool | None, revision: str | None) -> str:
    """A new repository is private unless `private` is False. Only True refuses one that exists and is public."""
    try:
        name = hf_api().create_repo(name, token=token, private=private is not False, exist_ok=True).repo_id
        is_public = not hf_api().model_info(name, token=token).private
        if revision and not (private and is_public) and not re.fullmatch(r"main|refs/pr/\d+", revision):
            hf_api().create_branch(name, branch=revision, token=token, exist_ok=True)
    except Exception as error:
        raise UserError(f"cannot create {name} on the Hub: {one_line(error)}") from error
    if private and is_public:
        raise UserError(f"--hub_private_repo cannot hide {name}, which exists and is public: choose another name")
    notify(f"The repository {name} is {'public' if is_public else 'private'}.")
    return name


def push_model(
    trainer: Trainer,
    commit_message: str | None = "End of training",
    blocking: bool = True,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
    **card: Any,
) -> CommitInfo | Future[CommitInfo] | None:
    """`Trainer.push_to_hub`: save the model, then upload it with its card. All ranks must call this."""
    trainer.callback_handler.on_push_begin(trainer.args, trainer.state, trainer.control)
    if trainer.hub_model_id is None:
        trainer.init_hf_repo(token=token, private=private)
    trainer.save_model(_internal_call=True)
    if not trainer.is_world_process_zero():
        return None
    folder = Path(trainer.args.output_dir or "")
    files, text = _listed(folder, (*_MODEL, *_ADAPTER_FOLDER)), _card(trainer, folder, card)
    job = _upload(trainer, files, text, MODEL_FILES, commit_message, token, revision)
    return job.result() if blocking else job


def push_checkpoint(trainer: Trainer, folder: Path) -> None:
    """Upload a complete checkpoint in the background, as `hub_strategy` asks. For the main process alone."""
    args, earlier = trainer.args, trainer.push_in_progress
    busy = earlier is not None and not earlier.is_done()
    if args.hub_strategy == "end" or (busy and not args.hub_always_push and args.hub_strategy != "all_checkpoints"):
        return
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    files, replaced = _listed(folder, _MODEL), list(MODEL_FILES)
    # Never at the top: transformers would apply it again to the merged model that ends up there.
    files |= _listed(folder, (*_ADAPTER, *_RECORDS) if _listed(folder, _ADAPTER) else (), f"{ADAPTER_FOLDER}/")
    if args.hub_strategy != "every_save":
        prefix = "last-checkpoint/" if args.hub_strategy == "checkpoint" else f"{folder.name}/"
        files |= _listed(folder, (*_MODEL, *_ADAPTER, *_RESUME), prefix)
        replaced.append(f"{prefix}*")

    def warn(job: Future[CommitInfo]) -> None:
        if error := job.exception():
            notify(f"Warning: {error}. Training goes on.")

    message = f"Training in progress, step {trainer.state.global_step}"
    job = _upload(trainer, files, _card(trainer, folder, {}), tuple(replaced), message)
    job.add_done_callback(warn)
    # Trainer waits for this at the end of training.
    trainer.push_in_progress = PushInProgress([job])  # type: ignore[arg-type, assignment]


def set_aside_adapter(folder: Path) -> None:
    """Earlier versions' uploads left an adapter here, which transformers would apply on top of the merged model."""
    for path in _listed(folder, _ADAPTER).values():
        os.renames(path, folder / "earlier_adapter" / path.name)
        notify(f"Moved {path} into earlier_adapter/, as it would be loaded on top of the saved model.")


def remove_paths(folder: Path) -> None:
    """From a saved model's configs, in place."""
    for file in _listed(folder, (*_CONFIGS, _ADAPTER[0])).values():
        _stage(file, file)


def model_files(folder: Path) -> list[Path]:
    return list(_listed(folder, MODEL_FILES).values())


def digests_only(known: TrainedOn) -> TrainedOn:
    """Earlier releases' digests are listed by their run's prompt template, which is the user's own text."""
    public = TrainedOn(known.keys)
    for template, rows in known.rows.items():
        public |= TrainedOn(rows={template if template == DEFAULT_PROMPT_TEMPLATE else "": rows})
    return public


def scores_only(record: WeightsRecord) -> WeightsRecord:
    """Without the evaluations that a card does not show."""
    return replace(record, evaluations=run_card.held_out_scores(record))


def _card(trainer: Trainer, folder: Path, given: dict[str, Any]) -> str:
    """Each commit has the card of its own weights. Trainer's would give the planned steps, and replace a README.md."""
    base = public_base(getattr(trainer.args, "model_name_or_path", None))
    tags = [*run_card.names_in(given.get("tags")), *(getattr(trainer.model, "model_tags", None) or ())]
    defaults = {"model_name": str(trainer.hub_model_id).split("/")[-1], "finetuned_from": base}
    options: dict[str, Any] = (
        defaults | {name: value for name, value in given.items() if value is not None} | {"tags": tags}
    )
    return run_card.upload_card(WeightsRecord.read(folder) or WeightsRecord(), **options)


def _listed(folder: Path, patterns: tuple[str, ...], prefix: str = "") -> dict[str, Path]:
    """The matching files, by their names in the repository."""
    return {prefix + path.relative_to(folder).as_posix(): path for each in patterns for path in folder.glob(each)}


def _upload(
    trainer: Trainer,
    files: dict[str, Path],
    card: str,
    replaced: tuple[str, ...],
    message: str | None,
    token: str | None = None,
    revision: str | None = None,
) -> Future[CommitInfo]:
    """Queue one commit, which also deletes the repository's other files that match `replaced`. Commits keep order."""
    args, repo = trainer.args, str(trainer.hub_model_id)
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=args.output_dir))
    # Manifests last, as they record the sizes of the other staged files.
    for name in sorted(files, key=lambda name: files[name].name == MANIFEST):
        _stage(files[name], staging / name)
    (staging / run_card.FILE).write_text(card, encoding="utf-8")

    def commit() -> CommitInfo:
        try:
            return hf_api().upload_folder(
                repo_id=repo,
                folder_path=staging,
                commit_message=message,
                token=args.hub_token if token is None else token,
                revision=revision or args.hub_revision,
                delete_patterns=[*replaced, EXPORT_FILE],
            )
        except Exception as error:
            raise UserError(
                f"cannot upload to {repo} ({one_line(error)}); the files are in {args.output_dir}"
            ) from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    return hf_api().run_as_future(commit)


def _stage(source: Path, target: Path) -> None:
    """Make the file as it is to be uploaded. It stays whole if its checkpoint is deleted in the meantime."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.name == CONFIG_FILE:  # free text may be a path or a prompt
        settings = yaml.safe_load(source.read_bytes()).items()
        kept = {name: value for name, value in settings if isinstance(value, int | float) or name in _FIXED_CHOICES}
        write_config(target.parent, kept)
    elif source.name == trained_on.FILE:
        digests_only(TrainedOn.read(source.parent)).save(target.parent)
    elif source.name == weights_record.FILE:
        scores_only(WeightsRecord.parse(source) or WeightsRecord()).save(target.parent)
    elif source.name == MANIFEST:
        manifest = json.loads(source.read_bytes())
        staged = [name for name in manifest["files"] if (target.parent / name).exists()]
        manifest["files"] = {name: (target.parent / name).stat().st_size for name in staged}
        target.write_text(json.dumps(manifest, indent=2), encoding="utf-8")
    elif source.name in (*_CONFIGS, _ADAPTER[0], _TRAINER_STATE):
        values = json.loads(source.read_bytes(), object_hook=_without_paths)
        target.write_text(json.dumps(values, indent=2), encoding="utf-8")
    else:
        try:
            target.hardlink_to(source)
        except OSError:  # some mounted stores have no links
            shutil.copyfile(source, target)


def _without_paths(values: dict[str, object]) -> dict[str, object]:
    """A Hub id stays. Of a local model, only its folder's name does. A source's metrics are named after its file."""
    for key, value in values.items():
        if key == "best_model_checkpoint":
            values[key] = None
        elif key.endswith("name_or_path") and isinstance(value, str) and value:
            values[key] = public_name(value)
    return {key: value for key, value in values.items() if "sources/" not in key}
