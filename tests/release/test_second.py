"""What fc99280 stored still opens, and its runs resume with the defaults of their time. `make_second.py` made them."""

import html
import json
import shutil
import tarfile

import pytest
import torch
import yaml

from release import runs, second_runs
from release.test_stored import TOLERANCE, assert_ends_as_released, assert_same_predictions, weights

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(tmp_path):
    for folder in (tmp_path / "work", tmp_path / "released"):
        with tarfile.open(second_runs.ARCHIVE) as archive:
            archive.extractall(folder, filter="data")
    return tmp_path / "work"


def released(stored, name):
    return stored.with_name("released") / name


def as_if_killed(run):
    (run / "model.safetensors").unlink()
    shutil.rmtree(run / "adapter", ignore_errors=True)


def scores(run):
    return {
        (line["step"], name): value
        for line in runs.read_lines(run / "metrics.jsonl")
        for name, value in line.items()
        if name.startswith("eval_")
    }


@pytest.mark.parametrize(
    "way", ["the same command", pytest.param("the folder alone", marks=pytest.mark.exhaustive, id="folder")]
)
@pytest.mark.parametrize("name", second_runs.TRAINING)
def test_a_run_resumes_with_the_settings_that_it_recorded(name, way, stored):
    command, settings = second_runs.TRAINING[name]
    as_if_killed(stored / name)
    if way == "the same command":  # as a requeued job would after an upgrade
        runs.run(command, stored, output_dir=name, resume_from_checkpoint="auto", **settings)
    else:
        runs.run(command, stored, resume_from_checkpoint=name)

    assert_ends_as_released(stored / name, released(stored, name))
    lines, before = (runs.read_lines(run / "metrics.jsonl") for run in (stored / name, released(stored, name)))
    assert lines[0] == before[0]  # it holds timings, so the run did not start afresh
    was, now = (yaml.safe_load((run / "config.yaml").read_bytes()) for run in (released(stored, name), stored / name))
    kept = ["teacher", "learning_rate", "eval_ratio", "min_pixels"]
    if name != "driving":
        kept.append("prompt_template")
    assert [now.get(each) for each in kept] == [was.get(each) for each in kept]
    if command == "sdpo":
        expected = scores(released(stored, name))
        assert {key: scores(stored / name).get(key) for key in expected} == pytest.approx(expected, abs=1e-4)


def test_an_export_answers_as_it_did(stored):
    runs.run("evaluate", stored, output_dir="again", **second_runs.EVALUATION)
    now, was = (runs.read_lines(stored / name / "predictions.jsonl") for name in ("again", "evaluation"))
    assert [line["response"] for line in now] == [line["response"] for line in was]


def test_a_run_exports_the_weights_that_it_did(stored):
    runs.run("export held_out", stored, output_dir="again")
    torch.testing.assert_close(weights(stored / "again"), weights(stored / "export"), atol=TOLERANCE, rtol=0)


def test_saved_replies_are_graded_again_and_compared(stored, capsys):
    rows = second_runs.EVALUATION["jsonl_path"]
    runs.run("evaluate", stored, predictions="evaluation/predictions.jsonl", jsonl_path=rows, output_dir="again")
    now, was = (json.loads((stored / name / "summary.json").read_bytes()) for name in ("again", "evaluation"))
    assert (now["accuracy"], now["rows"]) == (was["accuracy"], was["rows"])
    capsys.readouterr()
    runs.run("evaluate --compare evaluation again", stored)
    assert "0 better" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["held_out", "evaluation"])
def test_the_report_opens_it(name, stored):
    runs.run(f"report {name}", stored, output="report.html")
    page = html.unescape((stored / "report.html").read_text(encoding="utf-8"))
    lines = runs.read_lines(stored / name / ("rollouts.jsonl" if name == "held_out" else "predictions.jsonl"))
    assert any(line["id"] in page for line in lines)


def test_a_driving_model_of_format_2_predicts_as_it_did(stored):
    assert json.loads((stored / "driving/driving.json").read_bytes())["format_version"] == 2
    assert_same_predictions(runs.predict_in_python(stored), runs.read_lines(stored / "predicted.jsonl"), 1e-4)
