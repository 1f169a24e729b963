"""Signals, dead ranks, and running out of memory or disk, on real processes."""

import contextlib
import os
import re
import resource
import signal
import sys

import psutil
import pytest
from support.clips import unlike_rows, write_rows
from support.runs import (
    SDPO,
    SETTINGS,
    SignalAt,
    assert_same_weights,
    deepspeed_command,
    flags,
    metrics,
    run,
    saved_weights,
    skipped,
    started,
    train,
    weights,
)
from support.slurm import wait_for

from open_r1_video import sdpo
from open_r1_video.checkpoint import checkpoints
from open_r1_video.engine.preemption import Preempted
from open_r1_video.errors import UserError

LONG = {**SETTINGS, "learning_rate": 0.05, "teacher": "ema", "rows_per_step": 4, "dataloader_num_workers": 1}
LONG["eval_ratio"] = 0


@pytest.fixture
def inputs(tiny, media, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", unlike_rows() * 4)
    return flags(model_name_or_path=tiny(), jsonl_path=data, video_base_dir=media)


def wait_for_a_step(process, output):
    wait_for(lambda: metrics(output) or process.poll() is not None, "a step")
    assert process.poll() is None, process.communicate()[1]


def test_a_signal_saves_at_the_end_of_the_step_unless_that_is_the_last(tiny, media, tmp_path):
    before, run = signal.getsignal(signal.SIGUSR1), (tiny(), unlike_rows(), media, tmp_path)
    with pytest.raises(Preempted) as stop:
        train(*run, extras={"callbacks": [SignalAt(2)]})
    assert (stop.value.code, signal.getsignal(signal.SIGUSR1)) == (75, before)
    assert checkpoints.read_manifest(tmp_path / "checkpoint-2")
    assert train(*run, extras={"callbacks": [SignalAt(3)]}, resume="auto").state.global_step == 3


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_resuming_a_finished_run_takes_no_step_and_refuses_what_it_cannot_apply(tiny, media, tmp_path, strategy):
    run, settings = (tiny(), unlike_rows(), media, tmp_path), {"max_steps": 2, "save_strategy": strategy}
    first = train(*run, **settings)
    written = (tmp_path / "checkpoint-2/checkpoint.json").stat().st_mtime_ns
    with pytest.raises(UserError, match=r"although --temperature was 1\.0 and is now 0\.5\. "):
        train(*run, resume="auto", temperature=0.5, save_steps=7, **settings)
    again = train(*run, resume="auto", save_steps=7, **settings)
    assert_same_weights(weights(again.model), weights(first.model), 0)
    assert (len(metrics(tmp_path)), (tmp_path / "checkpoint-2/checkpoint.json").stat().st_mtime_ns) == (2, written)


@pytest.mark.slow
@pytest.mark.parametrize("how", [pytest.param("python", marks=pytest.mark.exhaustive), "template"])
def test_sigterm_to_every_process_saves_and_the_next_start_goes_on(inputs, tmp_path, how):
    settings, output = flags(**LONG, max_steps=12), tmp_path / "my run"
    command = [sys.executable, SDPO, "--resume_from_checkpoint=auto"]
    if how == "template":
        command = ["bash", "scripts/train_sdpo_2b.sh"]
    command += [*inputs, *settings, f"--output_dir={output}"]
    env = {"NUM_GPUS": 2, "VENV": sys.prefix, "NODE_CACHE_DIR": tmp_path / "cache"}
    with started(command, env) as process:
        wait_for_a_step(process, output)
        for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        said = process.communicate(timeout=120)[1]
    assert (process.returncode, said.count("Asked to stop"), "Traceback" in said) == (75, 1, False), said
    assert not (output / "model.safetensors").exists()
    run(command, env)
    sdpo.main([*inputs, *settings, f"--output_dir={tmp_path}/whole"])
    assert_same_weights(saved_weights(output), saved_weights(tmp_path / "whole"))
    assert ([line["step"] for line in metrics(output)], skipped(output)) == (list(range(1, 13)), [])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_kill_during_a_save_leaves_a_run_that_goes_on_with_other_ranks(inputs, tmp_path):
    settings = flags(**{**LONG, "save_strategy": "steps"}, save_steps=1, save_total_limit=1, max_steps=8)
    command, output = [SDPO, *inputs, *settings, "--resume_from_checkpoint=auto"], tmp_path / "run"
    with started([*deepspeed_command(), *command, f"--output_dir={output}"]) as process:
        wait_for_a_step(process, output)
        [first] = [p for p in psutil.Process(process.pid).children()[0].children() if "--local_rank=0" in p.cmdline()]

        def caught_saving():
            first.suspend()
            wait_for(lambda: first.status() == psutil.STATUS_STOPPED, "the rank to stop", pause=0.001)
            if any(output.glob("*/checkpoint.json")) and any(output.glob("*/checkpoint.json.tmp")):
                return True
            return first.resume()

        wait_for(caught_saving, "a save", pause=0.003)
        first.kill()
        process.communicate(timeout=120)
    assert process.returncode != 0
    whole, cut = map(checkpoints.read_manifest, checkpoints.all_checkpoints(output))
    assert (whole["ranks"], cut) == (2, None)
    for folder in (output, tmp_path / "whole"):
        sdpo.main([*command[1:], f"--output_dir={folder}"])
    assert_same_weights(saved_weights(output), saved_weights(tmp_path / "whole"))
    assert [line["step"] for line in metrics(output)] == list(range(1, 9))


FAILING_RANK = """
import os
from open_r1_video import cli, sdpo
from open_r1_video.engine import step

def fail(*arguments, **options):
    raise {error}

if os.environ["RANK"] == "1":
    step.BuiltInSampler = fail
cli.run(sdpo.main)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "message"),
    [
        pytest.param("KeyError('only here')", "KeyError: 'only here'", marks=pytest.mark.exhaustive),
        ("__import__('torch').OutOfMemoryError('CUDA')", "error on rank 1: out of memory. These would help"),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_its_error(inputs, tmp_path, error, message):
    (tmp_path / "failing.py").write_text(FAILING_RANK.format(error=error))
    settings = flags(**LONG, output_dir=tmp_path / "out", deepspeed="ds_configs/zero3.json")
    said = run([*deepspeed_command(), tmp_path / "failing.py", *inputs, *settings], succeeds=False, timeout=150).stderr
    assert "error on rank 1" in said
    assert message in said


@pytest.mark.slow
def test_out_of_memory_names_the_settings_that_would_help(inputs, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, hard))
    try:
        with pytest.raises(UserError, match=r"out of memory.*--rollout_batch_size below 2.*--max_completion_length"):
            sdpo.main([*inputs, *flags(**{**SETTINGS, "max_completion_length": 10**7}, output_dir=tmp_path / "out")])
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


@pytest.mark.slow
@pytest.mark.parametrize(
    "room",
    [pytest.param(0.1, marks=pytest.mark.exhaustive), 0.3, pytest.param(0.7, marks=pytest.mark.exhaustive)],
    ids=["in a log", "in the weights", "in the optimizer"],
)
def test_a_full_disk_is_one_line_and_leaves_the_previous_checkpoint_whole(inputs, tmp_path, room):
    settings = flags(**{**SETTINGS, "save_strategy": "steps", "optim": "adamw_torch"}, save_steps=1)
    sdpo.main([*inputs, *settings, "--max_steps=1", f"--output_dir={tmp_path}/sized"])
    size = sum(checkpoints.read_manifest(tmp_path / "sized/checkpoint-1")["files"].values())
    (tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount"]
    if os.system(" ".join([*private, "true"])):
        pytest.skip("no private mount namespace can be made here, for a small disk")
    script = 'mount -t tmpfs -o size="$1" none disk && ! "${@:2}" && cp -r disk copy'
    command = [sys.executable, SDPO, *inputs, *settings, "--output_dir=disk"]
    said = run([*private, "bash", "-c", script, "-", int(size * (1.1 + room)), *command], cwd=tmp_path).stderr
    assert re.match(r"error: cannot write disk(/checkpoint-2)?, with 0.0 GB free", said.splitlines()[-1])
    assert checkpoints.read_manifest(tmp_path / "copy/checkpoint-1")
