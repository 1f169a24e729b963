"""What the report calls each metric, and which files it and the demo may replace."""

import os
import re

import pytest
from support.clips import r2_row
from support.runs import make_trainer, metrics
from transformers import TrainerCallback

from open_r1_video import demo, report
from open_r1_video.data.formats.files import write_lines
from open_r1_video.errors import UserError


def run_with(folder, *lines):
    folder.mkdir(parents=True, exist_ok=True)
    write_lines(folder / "metrics.jsonl", lines)
    return str(folder)


def facts_and_charts(folder):
    page = report.main([str(folder)]).read_text().replace("&#39;", "'")
    charts = re.findall(r'aria-label="(.*?)">(.*?)</div>', page, re.DOTALL)
    points = {title: re.findall("<title>(.*?)</title>", svg) for title, svg in charts}
    return dict(re.findall("<tr><th>(.*?)</th><td>(.*?)</td>", page)), points


def test_a_folder_of_runs_is_compared_and_equal_numbers_are_no_difference(tmp_path):
    for name, ratio, seed in (("low", "0", 1), ("more/high", "0.0", 2), ("kept-1-low", "0", 3)):
        run_with(tmp_path / name, {"step": 1, "loss": 0.5})
        (tmp_path / name / "config.yaml").write_text(f"eval_ratio: {ratio}\nseed: {seed}")
    (tmp_path / "loop").symlink_to(tmp_path)
    page = report.main([str(tmp_path)]).read_text()
    assert "<th>seed</th><td>1</td><td>2</td></tr>" in page.replace("\n", "")
    assert "more/high" in page and "eval_ratio" not in page
    run_with(tmp_path / "new", {"step": 1, "loss": 0.25})
    assert "step 1: 0.25" in report.main([str(tmp_path)]).read_text()
    assert [file.name for file in tmp_path.glob("*.html")] == ["report.html"]


def test_scores_on_trained_rows_and_scores_with_holes_are_not_shown_as_held_out(tmp_path):
    lines = [
        {"step": 0, "eval_accuracy": 0.2, "eval_trained_accuracy": 0.5},
        {"step": 5, "eval_accuracy": 0.3, "eval_trained_accuracy": 0.9},
        {"step": 9, "eval_partial_accuracy": 0.1, "eval_trained_accuracy": 1.0},
    ]
    facts, charts = facts_and_charts(run_with(tmp_path, *lines))
    assert facts["Student's held-out accuracy"] == "20% → 30% (best 30%), from step 0 to 5 only"
    assert facts["Student's accuracy on rows that were trained on"] == "50% → 100% (best 100%)"
    assert charts == {
        "Held-out accuracy": ["step 0: 20%", "step 5: 30%"],
        "eval_partial_accuracy, with some rows left ungraded": ["step 9: 0.1"],
        "eval_trained_accuracy, on rows that were trained on": ["step 0: 0.5", "step 5: 0.9", "step 9: 1"],
    }


def test_what_an_extension_logs_is_charted(tiny, media, tmp_path):
    class Logs(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            should_log = control.should_log  # which Trainer.log clears
            trainer.log({"my <b>own</b>": 10 * state.global_step})
            control.should_log = should_log

    trainer = make_trainer(tiny(), [r2_row(0)], media, tmp_path, max_steps=2, extras={"callbacks": [Logs()]})
    trainer.train()
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2]
    charts = facts_and_charts(tmp_path)[1]
    assert charts["my &lt;b&gt;own&lt;/b&gt;"] == ["step 1: 10", "step 2: 20"]
    assert "loss" not in charts and len(charts["Loss"]) == 4


def test_a_report_replaces_only_an_older_report_on_the_same_run(tmp_path):
    first, second = (run_with(tmp_path / name / "run", {"step": 1, "loss": 0.25}) for name in "ab")
    out = tmp_path / "out"
    out.mkdir()
    (out / "rows.jsonl").write_text("my rows")
    with pytest.raises(UserError, match=r"rows\.jsonl is already there, and is not a report"):
        report.main([first, f"--output={out / 'rows.jsonl'}"])
    assert (out / "rows.jsonl").read_text() == "my rows"

    report.main([first, f"--output={out / 'page.html'}"])
    run_with(tmp_path / "a/run", {"step": 1, "loss": 0.75})
    updated = report.main([first, f"--output={out / 'page.html'}"]).read_text()
    assert "step 1: 0.75" in updated
    assert "step 1: 0.25" in report.main([second, f"--output={out / 'page.html'}"]).read_text()
    assert sorted(os.listdir(out)) == ["kept-1-page.html", "page.html", "rows.jsonl"]
    assert (out / "kept-1-page.html").read_text() == updated


def test_the_demo_refuses_a_users_folders_and_keeps_its_own_earlier_results(tmp_path):
    (tmp_path / "mine/data").mkdir(parents=True)
    with pytest.raises(UserError, match="data is already there, and the demo did not make it"):
        demo.main([f"--output_dir={tmp_path / 'mine'}", "--with_answers"])
    assert os.listdir(tmp_path / "mine") == ["data"]

    folder = tmp_path / "demo"
    (folder / "train").mkdir(parents=True)
    (folder / "result.json").write_text('{"accuracy_before": 0.3}')  # an earlier release left no other mark
    with pytest.raises(UserError, match="train is among the results that this command replaces"):
        demo.main([f"--output_dir={folder}", "--with_answers", f"--model_name_or_path={folder / 'train'}"])
    demo.prepare_folder(folder)
    (folder / "before").mkdir()  # and then it is interrupted
    demo.prepare_folder(folder)
    assert sorted(os.listdir(folder)) == ["data", "kept-1", "kept-2"]
    assert sorted(os.listdir(folder / "kept-1")) == ["result.json", "train"]
    assert sorted(os.listdir(folder / "kept-2")) == ["before", "data"]
