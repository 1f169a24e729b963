"""A changed flag, a second experiment, a tidied or moved folder: nothing finished is lost, and nothing is ignored."""

import dataclasses
import shutil
from unittest import mock

import pytest
import torch
import yaml
from peft import LoraConfig
from support.clips import write_rows
from support.runs import (
    SETTINGS,
    SignalAt,
    StopAt,
    assert_same_weights,
    flags,
    largest_change,
    metrics,
    saved_weights,
    train,
    weights,
)
from transformers import TrainerCallback, TrainingArguments

from open_r1_video import sdpo, sft
from open_r1_video.checkpoint import changes, checkpoints, resuming
from open_r1_video.checkpoint.changes import Effect
from open_r1_video.driving.config import DrivingConfig
from open_r1_video.engine import command
from open_r1_video.engine.preemption import Preempted
from open_r1_video.errors import UserError
from open_r1_video.trainer import GRPOConfig, SDPOConfig, SDPOTrainer, SFTConfig

ROWS = [
    {"id": str(at), "question": f"What is {at} + 1?", "answer": str(at + 1), "teacher_context": f"It is {at + 1}."}
    for at in range(4)
]
SHORT = {"max_completion_length": 3, "max_steps": 4, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 0}
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear", "warmup_steps": 0}


def names(folder):
    return [path.name for path in checkpoints.all_checkpoints(folder)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scores(*accuracies):
    """The held-out accuracy after each step."""

    def measure(trainer, data):
        return {"accuracy": accuracies[trainer.state.global_step - 1], "rows": 2}

    return mock.patch.object(SDPOTrainer, "evaluation_metrics", measure)


@pytest.fixture
def go(tiny, media, tmp_path):
    def run(output="run", *callbacks, model=None, extras=None, **settings):
        extras = {"callbacks": list(callbacks), **(extras or {})}
        if "eval_steps" in settings:
            extras["eval_dataset"], settings["eval_on_start"] = (
                [row | {"question": f"And {row['id']}?"} for row in ROWS[:2]],
                False,
            )
        return train(model or tiny(), ROWS, media, tmp_path / output, extras=extras, **SHORT | settings)

    return run


@pytest.fixture(scope="module")
def halfway(tiny, tmp_path_factory):
    """The folders of two commands' runs that stopped after step 2 of 4."""
    folder = tmp_path_factory.mktemp("halfway")
    common = (
        SETTINGS | SHORT | ADAM | {"model_name_or_path": tiny(), "jsonl_path": write_rows(folder / "r.jsonl", ROWS)}
    )
    for name, own in {"full": {}, "lora": {"use_peft": True, "lora_target_modules": "q_proj,v_proj"}}.items():
        sdpo.main(flags(**common, **own, output_dir=folder / name))
        shutil.copytree(folder / name, folder / f"{name}-finished")
        for path in (*checkpoints.all_checkpoints(folder / name)[2:], *checkpoints.final_model(folder / name)):
            checkpoints.remove(path)
    return folder


@pytest.fixture
def copy(halfway, tmp_path):
    return lambda name: shutil.copytree(halfway / name, tmp_path / "moved")


def resume(folder, **settings):
    sdpo.main(flags(resume_from_checkpoint=folder, **settings))


def test_a_limit_of_one_keeps_the_newest_and_the_best(go, tmp_path):
    with scores(0.9, 0.1, 0.2, 0.3):
        with pytest.raises(Preempted):
            go("run", SignalAt(3), save_total_limit=1, eval_steps=1)
        assert names(tmp_path / "run") == ["checkpoint-1", "checkpoint-3"]
        go(save_total_limit=1, eval_steps=1, resume="auto")
    assert names(tmp_path / "run") == ["checkpoint-1", "checkpoint-4"]
    for folder in (tmp_path / "run", tmp_path / "run/checkpoint-4"):
        assert yaml.safe_load((folder / "config.yaml").read_bytes())["save_total_limit"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("removed", ["optimizer.pt", "checkpoint.json"])
def test_a_tidied_checkpoint_is_never_deleted(copy, removed):
    run = copy("full-finished")
    for step in (1, 4):
        (run / f"checkpoint-{step}" / removed).unlink()
    before = [contents(run / f"checkpoint-{step}") for step in (1, 4)]
    resume(run, save_total_limit=1)
    assert names(run) == ["checkpoint-1", "checkpoint-4"]
    assert [contents(run / name) for name in ("checkpoint-1", "kept-1-checkpoint-4")] == before


def test_a_deletion_that_is_cut_short_is_finished_later(copy):
    run = copy("full")
    with mock.patch("pathlib.Path.unlink", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        checkpoints.rotate(run, 1, [])
    assert checkpoints.read_manifest(run / "checkpoint-1") is None
    checkpoints.rotate(run, 1, [])
    assert names(run) == ["checkpoint-2"]


@pytest.mark.parametrize("flag", ["model_name_or_path", "teacher_model_path"])
@pytest.mark.parametrize("inside", ["", "checkpoint-2", "link"])
def test_a_run_never_overwrites_the_weights_that_it_reads(copy, tmp_path, flag, inside):
    run = copy("full-finished")
    (tmp_path / "link").symlink_to(run)
    before, source = contents(run), tmp_path / "link" if inside == "link" else run / inside
    with pytest.raises(UserError, match=f"would overwrite its own --{flag}"):
        sdpo.main(flags(config=run / "config.yaml", output_dir=run, overwrite_output_dir=True, **{flag: source}))
    assert contents(run) == before


def test_a_checkpoint_that_is_also_the_model_outlasts_the_limit(copy):
    run = copy("full")
    resume(run, model_name_or_path=run / "checkpoint-2", save_total_limit=1)
    assert names(run) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.slow
@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_moved_run_keeps_its_best_checkpoint(go, tmp_path, move):
    settings = {"eval_steps": 1, "save_total_limit": 1, "load_best_model_at_end": True}
    with scores(0.9, 0.1, 0.2, 0.3):
        go("run", StopAt(2), **settings)
        move(tmp_path / "run", tmp_path / "moved", **({"symlinks": True} if move is shutil.copytree else {}))
        go("moved", resume="auto", **settings).save_model()
    assert (tmp_path / "moved/best_checkpoint").resolve() == tmp_path / "moved/checkpoint-1"
    assert_same_weights(saved_weights(tmp_path / "moved"), saved_weights(tmp_path / "moved/checkpoint-1"), 0)


def test_where_the_best_was_deleted_a_new_one_is_chosen(go, tmp_path, capsys):
    with scores(0.9, 0.1, 0.3, 0.2):
        go("run", StopAt(2), eval_steps=1)
        shutil.rmtree(tmp_path / "run/checkpoint-1")
        go(resume="auto", eval_steps=1)
    assert "the best checkpoint, of step 1, is gone" in capsys.readouterr().err
    assert (tmp_path / "run/best_checkpoint").resolve().name == "checkpoint-3"


@pytest.mark.slow
def test_a_preempted_run_is_resumable_even_with_save_only_model(go, tmp_path):
    settings = {"save_only_model": True, "teacher": "ema", **ADAM}
    with pytest.raises(Preempted):
        go("run", SignalAt(2), **settings)
    assert_same_weights(weights(go(resume="auto", **settings).model), weights(go("whole", **settings).model), 0)
    assert [path.parent.name for path in (tmp_path / "run").glob("*/optimizer.pt")] == ["checkpoint-2"]
    assert yaml.safe_load((tmp_path / "run/checkpoint-2/config.yaml").read_bytes())["save_only_model"]


def test_a_command_saves_its_model_before_it_closes_the_logs(copy):
    run, saved = copy("full"), []
    with mock.patch("open_r1_video.engine.run_log.RunLog.close", lambda *_: saved.extend(checkpoints.final_model(run))):
        resume(run)
    assert saved == [run / "model.safetensors"]


class SetAt(TrainerCallback):
    """What a changed setting should amount to: the same change, by hand, in a run that is never stopped."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, optimizer, lr_scheduler, **kwargs):
        if state.global_step == self.step:
            for group, decays in zip(optimizer.param_groups, (True, False), strict=True):
                group.update(betas=(0.5, 0.9), eps=0.1, weight_decay=0.3 * decays, lr=0.04 * 2 / 4)
            lr_scheduler.base_lrs = [0.04, 0.04]


def test_new_optimizer_settings_apply_from_the_resumed_step(go, copy, capsys):
    run = copy("full")
    resume(run, learning_rate=0.04, adam_beta1=0.5, adam_beta2=0.9, adam_epsilon=0.1, weight_decay=0.3)
    assert "--learning_rate was 0.01 and is now 0.04" in capsys.readouterr().err
    assert [line["learning_rate"] for line in metrics(run)] == pytest.approx([0.01, 0.0075, 0.02, 0.01])
    go("by hand", SetAt(2), **ADAM).save_model()
    assert_same_weights(saved_weights(run), saved_weights(run.with_name("by hand")), 0)


def test_a_longer_run_takes_its_new_schedule_at_once(copy):
    run = copy("full-finished")
    resume(run, max_steps=5)
    assert metrics(run)[-1]["learning_rate"] == pytest.approx(0.01 / 5)  # the old schedule had reached 0


def test_new_intervals_apply(go, tmp_path):
    with scores(0.9, 0.1, 0.1, 0.1, 0.1, 0.1):
        go("run", StopAt(1), max_steps=6, eval_steps=1)
        go(resume="auto", max_steps=6, eval_steps=3, save_steps=2, logging_steps=4)
    assert names(tmp_path / "run") == [f"checkpoint-{step}" for step in (1, 2, 4, 6)]
    assert {line["step"]: "eval_rows" in line for line in metrics(tmp_path / "run")} == {1: 1, 3: 1, 4: 0, 6: 1}


# Another value for each setting that is refused, as `halfway` has them.
OTHER = {
    "use_peft": False,
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_modules": "q_proj",
    "freeze_vision": False,
    "teacher": "ema",
    "optim": "adafactor",
    "optim_args": "a=1",
    "optim_target_modules": "mlp",
}


@pytest.mark.parametrize("name", [each.name for each in dataclasses.fields(SDPOConfig) if each.init])
def test_each_setting_has_the_effect_that_is_declared(halfway, name, recorded_args):
    folder, effect = halfway / "lora/checkpoint-2", changes.effect_of(name)
    if name not in recorded_args.recorded():
        assert effect is Effect.HARMLESS
        return
    with mock.patch.object(recorded_args, "recorded", return_value=recorded_args.recorded() | {name: "other"}):
        if effect is Effect.REFUSED:
            with pytest.raises(UserError, match=f"was saved with --{name} "):
                resuming.find_resume(recorded_args, str(folder))
            return
        assert resuming.find_resume(recorded_args, str(folder)) == folder
        announced = resuming.changes_since(folder, recorded_args, len(ROWS))
    assert [each.split()[0] for each in announced] == [f"--{name}"] * (effect is Effect.APPLIES)


@pytest.fixture(scope="module")
def recorded_args(halfway):
    return command.parse(SDPOConfig, flags(resume_from_checkpoint=halfway / "lora"), None)


@pytest.mark.parametrize("kind", [SDPOConfig, GRPOConfig, SFTConfig, DrivingConfig])
def test_every_group_of_settings_is_declared(kind):
    """A new group must be given its place in `RULES`. A method's own settings apply."""
    declared = {name for _, where in changes.RULES if isinstance(where, str) for name in where.split()}
    declared |= {
        each.name for _, where in changes.RULES if isinstance(where, type) for each in dataclasses.fields(where)
    }
    assert {each.name for each in dataclasses.fields(kind)} - declared <= set(kind.__annotations__)
    assert changes.RULES[-1][1] is TrainingArguments


@pytest.mark.parametrize("name", OTHER)
def test_a_refused_change_is_named_before_the_model_loads(halfway, name):
    before = contents(halfway / "lora")
    with pytest.raises(UserError, match=f"was saved with --{name} .* Resume with the same"):
        command.parse(SDPOConfig, flags(resume_from_checkpoint=halfway / "lora", **{name: OTHER[name]}), None)
    assert contents(halfway / "lora") == before


def test_another_spelling_is_no_change(halfway):
    same = {"lora_target_modules": "v_proj,q_proj", "optim": "adamw_torch_fused"}
    args = command.parse(SDPOConfig, flags(resume_from_checkpoint=halfway / "lora", **same), None)
    assert changes.changed_settings(halfway / "lora/checkpoint-2", args) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"lora_alpha": 3}, "--lora_alpha 8"),
        ({"use_rslora": True}, "use_rslora"),
        ({"target_modules": ["k_proj"]}, "target"),
    ],
)
def test_another_peft_config_is_refused(go, tmp_path, other, said):
    same = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj"]}
    go("run", StopAt(1), extras={"peft_config": LoraConfig(**same)})
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())["lora_r"] == 2
    with pytest.raises(UserError, match=said):
        go(resume="auto", extras={"peft_config": LoraConfig(**same | other)})


def test_another_group_size_is_refused_only_while_rollouts_are_pending(go):
    go("run", StopAt(1), steps_per_generation=2, num_generations=2)
    with pytest.raises(UserError, match="was saved with --num_generations 2"):
        go(resume="auto", steps_per_generation=2)
    go("run", StopAt(2), resume="auto", steps_per_generation=2, num_generations=2)
    assert go(resume="auto", steps_per_generation=2).state.global_step == 4


@pytest.mark.slow
def test_the_starting_model_may_move_but_another_is_refused_unless_it_is_used(go, copy, tiny, tmp_path, capsys):
    go("live", StopAt(3), teacher="live")
    for other in (tiny(seed=1), tiny(width=64)):
        with pytest.raises(UserError, match=r"is not the model that .* was trained from"):
            go("live", resume="auto", teacher="live", model=other)
    resume(copy("full"), model_name_or_path=shutil.copytree(tiny(), tmp_path / "model"))
    assert "does not go on as it began" not in capsys.readouterr().err
    go("frozen", StopAt(3), teacher="frozen")
    go("frozen", resume="auto", teacher="frozen", model=tiny(seed=1))
    assert "has other weights than the run began with" in capsys.readouterr().err


def test_a_second_experiment_in_a_finished_runs_folder_is_trained_or_refused(copy):
    run = copy("full-finished")
    before, first = contents(run), saved_weights(run)
    template = flags(config=run / "config.yaml", resume_from_checkpoint="auto", temperature=0.5)
    with pytest.raises(UserError, match=r"nothing would be trained, although --temperature was 1\.0"):
        sdpo.main(template)
    assert contents(run) == before
    sdpo.main([*template, "--overwrite_output_dir=true"])
    assert largest_change(first, saved_weights(run)) > 0


def test_overwriting_an_unfinished_run_needs_a_clear_wish(copy):
    run = copy("full")
    template, lines = (
        flags(config=run / "config.yaml", resume_from_checkpoint="auto", overwrite_output_dir=True),
        metrics(run),
    )
    with pytest.raises(UserError, match=r"unfinished run, in which --temperature .* --resume_from_checkpoint none"):
        sdpo.main([*template, "--temperature=0.5"])
    sdpo.main(template)
    assert metrics(run)[:2] == lines[:2]  # lines hold their timings, so it has resumed


@pytest.mark.slow
@pytest.mark.parametrize("requested", ["auto", None])
def test_a_requeued_job_never_overwrites_itself(go, tmp_path, monkeypatch, requested):
    def start(job, restarts, *callbacks):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        go("run", *callbacks, resume=requested, overwrite_output_dir=True, max_steps=2).save_model()
        return metrics(tmp_path / "run")

    stopped = start("7", "0", StopAt(1))
    finished = start("7", "1")
    assert finished[:1] == stopped
    assert start("7", "2") == finished
    assert start("8", "1")[0] != finished[0]  # another job, requeued before it had saved anything


@pytest.mark.slow
@pytest.mark.parametrize("given", ["", "checkpoint-2", "auto", "config"])
def test_a_moved_runs_folder_is_enough_to_resume_it(copy, halfway, given):
    run, before = copy("lora"), contents(halfway / "lora")
    words = {
        "auto": flags(resume_from_checkpoint="auto", output_dir=run),
        "config": flags(resume_from_checkpoint="auto", config=run / "config.yaml"),
    }
    sdpo.main(words.get(given, flags(resume_from_checkpoint=run / given)))
    assert_same_weights(saved_weights(run), saved_weights(halfway / "lora-finished"), 0)
    assert contents(halfway / "lora") == before


def test_the_wrong_command_names_the_runs_method(halfway):
    with pytest.raises(UserError, match="belongs to a run of SDPO"):
        sft.main(flags(resume_from_checkpoint=halfway / "full"))


def test_a_resumed_runs_config_repeats_it_from_the_start(copy, tmp_path):
    run = copy("full")
    resume(run / "checkpoint-2")
    sdpo.main(flags(config=run / "config.yaml", output_dir=tmp_path / "again"))
    assert [line["step"] for line in metrics(tmp_path / "again")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("first", "flag", "expected"),
    [
        ({}, {"warmup_ratio": 0.5}, {"warmup_steps": 0.5}),
        ({"warmup_steps": 7}, {"warmup_ratio": 0.5}, {"warmup_steps": 0.5}),
        ({"warmup_steps": 7}, {"seed": 1}, {"warmup_steps": 7}),
        ({"rows_per_step": 8}, {"per_device_train_batch_size": 1}, {"step_rows": 8}),
        ({"gradient_accumulation_steps": 3}, {"rows_per_step": 4}, {"step_rows": 4}),
        ({"gradient_accumulation_steps": 3}, {"seed": 1}, {"step_rows": 6}),
        ({}, {"eval_ratio": 0.5}, {"eval_strategy": "steps", "eval_on_start": True}),
        ({"eval_ratio": 0.5}, {"eval_ratio": 0}, {"eval_strategy": "no", "eval_on_start": False}),
        ({"eval_ratio": 0.5, "eval_on_start": False}, {"seed": 1}, {"eval_on_start": False}),
        ({"torch_dtype": "bfloat16"}, {"bf16": False}, {"compute_dtype": torch.float32}),
        ({"dataset_train_split": "a"}, {"dataset_split": "b"}, {"dataset_split": "b"}),
        ({"teacher_model_path": "other"}, {"teacher": "ema"}, {"teacher": "ema", "teacher_model_path": None}),
    ],
    ids=str,
)
def test_a_flag_wins_over_what_a_recorded_config_derived(tmp_path, first, flag, expected):
    recorded = SDPOConfig(model_name_or_path="m", output_dir=str(tmp_path / "out"), **first).recorded()
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(recorded))
    args = command.parse(SDPOConfig, flags(config=tmp_path / "saved.yaml", **flag), None)
    assert {name: getattr(args, name) for name in expected} == expected
