"""docs/tutorial.md, word for word, with a tiny model in the place of the one that it names."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.clips import ROOT
from support.runs import metrics, run

from open_r1_video.__main__ import dispatch

SETUP, VARIABLES, WITHOUT_ANSWERS, ON_A_GPU, *STEPS = re.findall(
    r"^```bash\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S
)
# Each process takes longer to import torch than to do its step, so the shell only spells the commands out.
SPELL_OUT = r"""open-r1-video() { printf '%s\t' "$@"; echo; }
"""


@pytest.fixture
def folder(tmp_path):
    """After the first step, in a checkout whose environment is already set up."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name in ("scripts/setup.sh", ".venv/bin/activate"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    return Path(run(["bash", "-ec", f"{SETUP}pwd"], {"PYTHONPATH": ROOT / "src"}, tmp_path).stdout.strip())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "score"),
    [
        pytest.param("", "eval_accuracy", id="as written"),
        pytest.param(WITHOUT_ANSWERS, "eval_agreement", id="no answers", marks=pytest.mark.exhaustive),
    ],
)
def test_the_tutorial_leads_to_an_export_that_answers_as_the_run_does(
    changes, score, tiny, folder, monkeypatch, capsys
):
    script = "".join([SPELL_OUT, VARIABLES, changes, *STEPS, "echo $MODEL"])
    *commands, model = run(["bash", "-ec", script], cwd=folder).stdout.splitlines()
    monkeypatch.chdir(folder)
    Path(model).parent.mkdir()
    Path(model).symlink_to(tiny())
    for command in commands:
        monkeypatch.setattr(sys, "argv", ["open-r1-video"])
        capsys.readouterr()
        dispatch(command.split("\t")[:-1])
    from_export = capsys.readouterr().out

    assert "teacher" in json.loads(Path("gap/summary.json").read_text())["teacher_gap"]
    assert [line["step"] for line in metrics("run") if score in line] == [0, 16, 32]
    assert "comparison" in json.loads(Path("after/summary.json").read_text())
    assert all(Path(name).exists() for name in ("run/report.html", "before/report.html", "my-model/README.md"))
    dispatch([word.replace("my-model", "run/best_checkpoint") for word in commands[-1].split("\t")[:-1]])
    assert capsys.readouterr().out == from_export != "\n"


def test_the_samples_never_replace_a_users_files(tmp_path):
    (tmp_path / "test.csv").write_text("mine")
    result = run([sys.executable, "examples/sample_videos.py", tmp_path], succeeds=False)
    assert "test.csv is already there" in result.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["test.csv"]
