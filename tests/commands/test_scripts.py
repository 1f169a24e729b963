"""The shell scripts, with stand-ins for the programs that they start."""

import re
import shutil
import subprocess

import pytest
from support.clips import ROOT

# As SLURM does, it takes an array's own id to mean all of the array's tasks.
SCONTROL = """
echo "$*" >>"$CALLS"
[[ $1 == requeue ]] && exit "${REQUEUE_CODE:-0}"
[[ $3 == "${SLURM_ARRAY_JOB_ID:-}" ]] && printf 'JobId=8 JobState=RUNNING\\n BatchFlag=1\\n   Command=%s\\n' "$SCRIPT"
printf 'JobId=7 JobState=%s\\n BatchFlag=%s\\n   Command=%s\\n' "${STATE:-RUNNING}" "${BATCH_FLAG:-1}" "$SCRIPT"
"""
ARRAY = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}


def stand_in(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/usr/bin/env bash\n{body}\n")
    file.chmod(0o755)


def bash(folder, script, *words, **variables):
    """The finished script, and the calls that the stand-ins noted."""
    calls = folder / "calls"
    calls.write_text("")
    env = {"PATH": f"{folder}/bin:/usr/bin:/bin", "CALLS": str(calls), **variables}
    done = subprocess.run(["bash", script, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=60)
    return done, calls.read_text().splitlines()


@pytest.fixture
def preempted_job(tmp_path):
    """Runs a template as SLURM does, from a copy outside the checkout. Its training saves and stops at once."""
    stand_in(tmp_path / "bin/scontrol", SCONTROL)
    stand_in(tmp_path / "bin/srun", 'echo "srun $*" >>"$CALLS"; touch "$OPEN_R1_VIDEO_STOP_DIR/saved"')
    stand_in(tmp_path / "bin/python", "")

    def submit(*words, template="sdpo_2b", **variables):
        script = ROOT / f"slurm/{template}.sbatch"
        copy = shutil.copy(script, tmp_path / "slurm_script")
        return bash(tmp_path, copy, *words, SLURM_JOB_ID="7", SCRIPT=str(script), VENV=str(tmp_path), **variables)

    return submit


@pytest.mark.parametrize(
    ("variables", "requeued"),
    [
        ({}, ["7"]),
        ({"BATCH_FLAG": "2"}, ["7"]),
        ({"BATCH_FLAG": "0"}, []),
        ({"STATE": "CANCELLED"}, []),
        (ARRAY, ["7_0"]),
        ({**ARRAY, "STATE": "CANCELLED"}, []),  # though another task still runs
        ({"REQUEUE_CODE": "1"}, ["7"]),
    ],
)
def test_a_preempted_batch_job_requeues_itself_alone(preempted_job, variables, requeued):
    done, calls = preempted_job(**variables)
    assert done.returncode == 75, done.stderr
    assert [call.split()[1] for call in calls if call.startswith("requeue")] == requeued
    assert ("submit it again" in done.stderr) == ("REQUEUE_CODE" in variables)


@pytest.mark.parametrize("template", [file.stem for file in sorted(ROOT.glob("slurm/*.sbatch"))])
def test_a_template_finds_its_checkout_in_an_array_and_puts_the_users_flags_last(preempted_job, template):
    _, calls = preempted_job("--overwrite_output_dir", "true", template=template, **ARRAY)
    [start] = [call for call in calls if call.startswith("srun")]
    assert start.endswith("--resume_from_checkpoint=auto --overwrite_output_dir true")


def test_every_documented_job_without_a_template_asks_for_memory():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("scripts/*.sh")]
    jobs = [job for file in files for job in re.findall(r"sbatch .*--wrap", file.read_text())]
    assert jobs
    assert [job for job in jobs if "--mem " not in job] == []


@pytest.fixture
def setup(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/setup.sh", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path / name)
    stand_in(tmp_path / ".venv/bin/python", '[[ $1 == -c ]] || { echo "$*" >>"$CALLS"; exit "${PIP_CODE:-0}"; }')
    return lambda **variables: bash(tmp_path, "scripts/setup.sh", **variables)


def test_setup_installs_another_build_of_torch_and_keeps_it(setup):
    pins = re.findall(r"^torch.*", (ROOT / "requirements.txt").read_text(), re.M)
    assert ["--index-url" in call for call in setup()[1]] == [False]
    torch, rest = setup(TORCH_INDEX="cu126")[1]
    assert torch.endswith(f"--force-reinstall --index-url https://download.pytorch.org/whl/cu126 {' '.join(pins)}")
    assert "--requirement requirements.txt" in rest
    assert setup(TORCH_INDEX="cu126")[1] == setup()[1] == []
    assert setup(TORCH_INDEX="file:///mirror", PIP_CODE="1")[0].returncode == 1
    assert "--index-url file:///mirror torch" in setup(TORCH_INDEX="file:///mirror")[1][0]


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"TORCH_INDEX": "12.6"}, "such as cu126"), ({"TORCH_INDEX": "cpu", "WHEELS": "."}, "both")],
)
def test_setup_refuses_a_build_that_it_cannot_install(setup, variables, message):
    done, calls = setup(**variables)
    assert (done.returncode, calls) == (1, [])
    assert message in done.stderr
