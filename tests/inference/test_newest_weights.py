"""A run's name means its newest weights, also in a run that recorded no steps, and in a copy."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.clips import r2_row
from support.runs import SignalAt, assert_same_weights, largest_change, saved_weights, train, weights
from support.trained import VIEW

from open_r1_video.checkpoint import weights_record
from open_r1_video.checkpoint.model_name import resolve_model
from open_r1_video.checkpoint.trained import Trained
from open_r1_video.engine.preemption import Preempted
from open_r1_video.errors import notify_once
from open_r1_video.inference import VideoModel, export_model
from open_r1_video.teacher.weights import starting_model

ROWS = [r2_row(f"row{number}") for number in range(2)]
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "accuracy", "eval_steps": 1, "save_steps": 1}
KINDS = {"full": {}, "lora": {"use_peft": True, "lora_r": 4}, "best": BEST}


def go(model, media, run, steps, *, resume=None, stop_at=None, **settings):
    """Train, and save the final model unless a signal stops the run first."""
    extras = {"callbacks": [SignalAt(stop_at)] if stop_at else [], "eval_dataset": [r2_row("held", "long.mp4")]}
    settings = {"max_steps": steps, "save_strategy": "steps", "save_steps": 2, "eval_steps": 2} | VIEW | settings
    settings |= {"method": "sft", "warmup_steps": 0, "save_total_limit": 3, "max_completion_length": 200}
    settings.pop("temporal_frames_count", None)
    try:
        train(model, ROWS, media, run, resume=resume, extras=extras, **settings).save_model()
    except Preempted:
        assert stop_at


def copy_of(run, target, recorded):
    """With the final model as its latest file. Without `recorded`, as runs were saved before weights.json."""
    shutil.copytree(run, target, symlinks=True, copy_function=shutil.copyfile)
    os.utime(target / "model.safetensors", (4e9, 4e9))
    if not recorded:
        for file in target.rglob(weights_record.FILE):
            file.unlink()
        for file in target.glob("checkpoint-*/checkpoint.json"):
            manifest = json.loads(file.read_bytes())
            del manifest["files"][weights_record.FILE]
            file.write_text(json.dumps(manifest))
    return target


@pytest.fixture(scope="module", params=KINDS)
def history(request, tiny, media, tmp_path_factory):
    """One run after each of: finishing at step 2, stopping at step 5, and finishing at step 6."""
    root, settings = tmp_path_factory.mktemp("history"), KINDS[request.param]
    for name, steps, stop_at in (("finished", 2, None), ("stopped", 6, 5), ("again", 6, None)):
        go(tiny(), media, root / "run", steps, resume="auto", stop_at=stop_at, **settings)
        shutil.copytree(root / "run", root / name, symlinks=True)
    return root, request.param


@pytest.fixture(params=["recorded", "unrecorded"])
def stage(request, history, tmp_path):
    return lambda name: copy_of(history[0] / name, tmp_path / name, request.param == "recorded")


def test_a_finished_run_means_its_final_model(stage, capsys):
    for run in map(stage, ("finished", "again")):
        assert resolve_model(str(run)) == str(run)
    assert capsys.readouterr().err == ""


def test_a_resumed_run_that_stopped_means_its_checkpoint_and_says_so_once(stage, capsys):
    run = stage("stopped")
    notify_once.cache_clear()
    assert [resolve_model(str(run)) for _ in range(2)] == [str(run / "checkpoint-5")] * 2
    assert capsys.readouterr().err.count("checkpoint-5") == 1

    (run / "checkpoint-5/optimizer.pt").unlink()
    assert resolve_model(str(run)) == str(run / "checkpoint-5")
    next((run / "checkpoint-5").glob("*model.safetensors")).write_bytes(b"cut")
    assert resolve_model(str(run)) == str(run / "checkpoint-4")


def test_a_resumed_run_is_asked_and_exported_with_its_newest_weights_and_their_card(stage, tmp_path):
    run = stage("stopped")
    newest = weights(VideoModel(run / "checkpoint-5").model)
    assert_same_weights(weights(VideoModel(run).model), newest, 0)
    assert_same_weights(weights(VideoModel(export_model(run, tmp_path / "shared")).model), newest, 0)
    assert largest_change(saved_weights(run), saved_weights(tmp_path / "shared")) > 1e-3
    card = (tmp_path / "shared/README.md").read_text()
    assert "(SFT) for 5 steps." in card and "Step 2" not in card and "Step 4" not in card


def test_a_final_model_has_its_own_step_and_scores_whatever_its_run_did_later(history, stage):
    finished, stopped = (Trained.at(str(stage(name))).record for name in ("finished", "stopped"))
    assert finished.step == (1 if history[1] == "best" else 2)
    assert [line["step"] for line in finished.evaluations] == [0, finished.step]
    assert (stopped.step, stopped.evaluations) in ((finished.step, finished.evaluations), (None, []))
    assert stopped.step or not stopped.excludes_trained_videos  # an unrecorded step may be beyond working out


def test_the_starting_model_is_not_taken_for_its_runs_later_checkpoint(history):
    start = str(history[0] / "stopped")
    assert starting_model(Trained("second", {"model_name_or_path": start})).name == start


def test_a_run_that_was_killed_before_its_second_final_save_means_its_checkpoint(stage):
    run, first = stage("again"), stage("finished")
    for name in ("model.safetensors", "adapter/adapter_model.safetensors", weights_record.FILE):
        if (first / name).exists():
            shutil.copyfile(first / name, run / name)
    state = json.loads((run / "checkpoint-6/trainer_state.json").read_bytes())
    holds_the_best = "load_best_model_at_end: true" in (run / "config.yaml").read_text()
    if holds_the_best and state["best_global_step"] <= 2 and not (run / weights_record.FILE).exists():
        assert resolve_model(str(run)) == str(run)  # the save would have written these weights again
    else:
        assert resolve_model(str(run)) == str(run / "checkpoint-6")


def test_deleting_the_last_checkpoint_does_not_make_an_earlier_one_the_newest(stage):
    run = stage("again")
    shutil.rmtree(run / "checkpoint-6")
    assert resolve_model(str(run)) == str(run)


def test_a_run_that_was_taken_back_means_its_new_checkpoint(tiny, media, tmp_path):
    go(tiny(), media, tmp_path, 4)
    go(tiny(), media, tmp_path, 4, resume=str(tmp_path / "checkpoint-2"), stop_at=3, overwrite_output_dir=True)
    assert resolve_model(str(tmp_path)) == str(tmp_path / "checkpoint-3")


def test_an_interrupted_final_save_is_not_used(history, tmp_path):
    run = copy_of(history[0] / "finished", tmp_path / "run", True)
    weights_record.WeightsRecord().save(run)
    assert resolve_model(str(run)) == str(run / "checkpoint-2")


def test_any_other_name_is_unchanged(tiny, tmp_path):
    for name in ("", "Qwen/Qwen3-VL-2B-Thinking", "~/no such folder", tiny(), str(tmp_path), str(Path(__file__))):
        assert resolve_model(name) == name
