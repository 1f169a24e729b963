"""scripts/gpu_check.sh: which Python it takes, which tests it collects, and what a stage leaves behind."""

import json
import os
import shutil
import signal
import sys
import threading
import time

import gpu_check
import psutil
import pytest
import speed
from profile_step import summary
from stages import Command, Stage, StageRun
from support.clips import ROOT
from support.runs import run, started

pytestmark = pytest.mark.slow


def python(name, code, **options):
    return Command(name, [sys.executable, "-c", code], **options)


def run_stage(folder, commands, results=(), stop=None):
    return StageRun(Stage(commands, results), folder, os.environ, stop or threading.Event()).run(60, "Heading")


def outcomes(folder):
    status = json.loads((folder / "status.json").read_text())
    return status["outcome"], [command["outcome"] for command in status["commands"].values()]


class OnceWritten(threading.Event):
    """Cuts a stage off when its command has got as far as writing `file`, however slow the machine is."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def is_set(self):
        return self.file.exists() and bool(self.file.read_text())


def test_a_failed_command_leaves_its_log_and_results_and_the_next_one_runs(tmp_path):
    result, stale, folder = tmp_path / "metrics.jsonl", tmp_path / "profile.md", tmp_path / "stage"
    folder.mkdir()
    for file in (stale, folder / stale.name):
        file.write_text("an earlier run's")
    failing = python("first", f"open({str(result)!r}, 'w').write('step 1'); 1 / 0")
    assert run_stage(folder, [failing, python("second", "print(6 * 7)")], [result, stale]) == "failed"
    assert outcomes(folder) == ("failed", ["failed", "passed"])
    assert {"ZeroDivisionError: division by zero", "42"} <= set((folder / "log.txt").read_text().splitlines())
    assert (folder / result.name).read_text() == "step 1"
    assert not (folder / stale.name).exists()
    assert ",first," in (folder / "usage.csv").read_text()


def test_a_stage_that_is_cut_off_shows_where_its_ranks_were_and_ends_them(tmp_path):
    pid, rank, folder = tmp_path / "pid", tmp_path / "rank.py", tmp_path / "stage"
    rank.write_text(
        f"import os, time\ndef hang(): open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(99)\nhang()"
    )
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, {str(rank)!r}], start_new_session=True)"
    assert run_stage(folder, [python("steps", launcher), python("next", "")], [pid], OnceWritten(pid)) == "cut off"
    assert outcomes(folder) == ("cut off", ["cut off", "not run"])
    assert "line 2 in hang" in (folder / "log.txt").read_text()
    number = int((folder / "pid").read_text())
    assert not psutil.pid_exists(number) or psutil.Process(number).status() == psutil.STATUS_ZOMBIE


def test_a_command_that_saves_on_interrupt_gets_time_for_that(tmp_path):
    began, profile, folder = tmp_path / "began", tmp_path / "profile.md", tmp_path / "stage"
    code = f"""import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try: open({str(began)!r}, 'w').write('yes'); time.sleep(99)
finally: time.sleep(0.2); open({str(profile)!r}, 'w').write('so far')"""
    run_stage(folder, [python("profile", code, saves_on_interrupt=True)], [profile], OnceWritten(began))
    assert (folder / profile.name).read_text() == "so far"


def test_the_time_limit_cuts_a_stage_off(tmp_path):
    stage = Stage([python("steps", "import time; time.sleep(99)")])
    assert StageRun(stage, tmp_path, os.environ, threading.Event()).run(0.5, "Heading") == "cut off"


@pytest.mark.parametrize(("number", "outcome"), [(signal.SIGTERM, "cut off"), (signal.SIGKILL, "unfinished")])
def test_the_script_leaves_a_stages_files_when_it_is_signalled(tmp_path, number, outcome):
    command = ["bash", "scripts/gpu_check.sh", "train", "speed", "--rehearse", "--output_dir", tmp_path]
    usage = tmp_path / "train/usage.csv"
    with started([*command, "--work", tmp_path / "work"], {"VENV": sys.prefix}) as process:
        while not usage.exists() or "preflight" not in usage.read_text():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait() != 0
    assert outcomes(tmp_path / "train") == (outcome, [outcome, "not run", "not run", "not run"])
    assert "open_r1_video preflight" in (tmp_path / "train/log.txt").read_text()
    assert not (tmp_path / "speed").exists()


@pytest.mark.parametrize(
    ("complete", "chosen"),
    [((".venv/bin/python", "bin/python3"), ".venv/bin/python"), (("bin/python3",), "bin/python3"), ((), "set up")],
)
def test_the_script_takes_the_first_python_with_the_packages_and_only_otherwise_installs(tmp_path, complete, chosen):
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/gpu_check.sh", tmp_path / "scripts")
    (tmp_path / "scripts/setup.sh").write_text("echo set up")
    for name in (".venv/bin/python", "bin/python3"):
        file = tmp_path / name
        file.parent.mkdir(parents=True)
        file.write_text(f'#!/bin/sh\n[ "$1" = - ] && exit {int(name not in complete)}\necho {name}')
        file.chmod(0o755)
    environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "VENV": None}
    assert run(["bash", tmp_path / "scripts/gpu_check.sh"], environment).stdout.splitlines()[0] == chosen


def test_selecting_the_gpu_tests_imports_no_other_test(tmp_path):
    (tmp_path / "tests/gpu").mkdir(parents=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copy(ROOT / "tests/conftest.py", tmp_path / "tests")
    (tmp_path / "tests/gpu/test_kernel.py").write_text("def test_kernel(): pass")
    (tmp_path / "tests/test_browser.py").write_text("import a_package_that_the_node_lacks")
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--rehearse"]
    assert " 1 passed" in run(command, {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/src"}, tmp_path).stdout


@pytest.mark.parametrize(("gpus", "contenders"), [(0, speed.ON_CPU), (8, speed.ON_GPU)])
def test_the_stages_name_contenders_that_the_benchmark_has(tmp_path, gpus, contenders):
    stages = gpu_check.plan(tmp_path, tmp_path, gpus)
    assert tuple(stages) == gpu_check.STAGES
    for name in ("speed", "variants"):
        words = stages[name].commands[0].words
        assert set(words[words.index("--only") + 1 :]) <= set(contenders)


def test_the_profile_sums_each_kernels_time_and_puts_the_longest_first():
    events = [{"cat": "kernel", "name": name, "dur": micros} for name, micros in [("mm", 3000), *[("add", 2000)] * 2]]
    lines = summary([*events, {"ph": "M", "name": "process_name"}]).splitlines()
    assert lines[0] == "## GPU kernels: 3 calls, 7 ms"
    assert lines[-2:] == ["| 4.0 | 2 | `add` |", "| 3.0 | 1 | `mm` |"]
