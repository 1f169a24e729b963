"""--teacher_gap on the teacher's views, and the report of evaluation folders."""

import base64
import io
import json
import re
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from support.clips import ROOT, time_shown, write_rows
from support.runs import flags, run
from support.sampling import replace_sampler

from open_r1_video import evaluate, report
from open_r1_video.data.formats.files import read_lines, write_lines
from open_r1_video.errors import UserError
from open_r1_video.generation import answering

MARKUP = "</pre><script>alert(1)</script>{{ 7*7 }}"
STUDENT = {"max_frames": 4, "max_pixels": 4096, "prompt_template": "{question}"}


def row(name, **changes):
    asked = {"question": f"Which? {MARKUP}", "options": ["This one", "That one"], "answer": "B"}
    return {"id": name, "video": "clock.mp4", **asked, "temporal_grounding": [[6, 8]], **changes}


@pytest.fixture
def evaluating(tiny, media, tmp_path):
    """A model that says B when it is shown only what follows the fifth second, and otherwise A."""
    asked = []

    def roll_out(model, family, prompts, *arguments, **options):
        asked.extend(prompts)
        replies = ("B" if min(min(v.times) for v in prompt.visuals) > 5 else "A" for prompt in prompts)
        return [family.tokenizer.encode(f"{reply}<|im_end|>") for reply in replies]

    def evaluating(rows, folder="out", **settings):
        data = {"jsonl_path": write_rows(tmp_path / "rows.jsonl", rows), "video_base_dir": media} if rows else {}
        fixed = {"model_name_or_path": tiny(), "bf16": False, "dataloader_num_workers": 0, **STUDENT, **data}
        asked.clear()
        with replace_sampler(answering, roll_out):
            return evaluate.main(flags(output_dir=tmp_path / folder, **fixed | settings))

    evaluating.asked = asked
    return evaluating


def test_each_part_of_the_view_is_scored_alone_with_its_cost(evaluating, tmp_path, capsys):
    rows = [row("a"), row("b", temporal_grounding=None)]
    view = {"teacher_video": "evidence", "teacher_max_frames": 8, "teacher_max_pixels": 8192}
    found = evaluating(rows, teacher_gap=True, **view)["teacher_gap"]
    assert {name: (each["rows"], each["accuracy"], each["frames"]) for name, each in found.items()} == {
        "student": (2, 0, 4),
        "teacher": (2, 0.5, 6),
        "evidence": (1, 1, 4),
        "budget": (2, 0, 8),
        "more_frames": (2, 0, 8),
        "more_pixels": (2, 0, 4),
        "context": (2, 0, 4),
        "view": (2, 0.5, 6),
        "answer": (2, 0, 4),
        "temporal_video": (1, 0, 8),
    }
    assert (found["evidence"]["gap"]["difference"], found["evidence"]["agreement"]) == (1, 0)
    assert (found["budget"]["agreement"], found["budget"]["teacher_agreement"]) == (1, 0.5)
    ratios = [found[name]["token_ratio"] for name in ("student", "more_pixels", "budget")]
    assert 1 == ratios[0] < ratios[1] < ratios[2]
    assert found["student"]["prompt_tokens"] == len(evaluating.asked[0].ids)
    assert re.search(r"evidence +1 +100.0% +\+100.0% \(", capsys.readouterr().out)

    # With another budget, only the two conditions that have it are asked again.
    again = evaluating(rows, teacher_gap=True, teacher_max_frames=6)["teacher_gap"]
    assert (len(evaluating.asked), again["teacher"]["frames"], again["budget"]["frames"]) == (4, 6, 6)


def test_rows_without_answers_give_agreement_and_no_accuracy(evaluating, tmp_path):
    rows = [row("a", answer=None), row("b", answer=None, temporal_grounding=[[1, 3]])]
    summary = evaluating(rows, teacher_gap=True, teacher_video="evidence")
    teacher = summary["teacher_gap"]["teacher"]
    assert (teacher["agreement"], teacher["gap"], "accuracy" in teacher | summary) == (0.5, None, False)
    lines = read_lines(tmp_path / "out/predictions_teacher.jsonl")
    assert [(line["prediction"], line["score"]) for line in lines] == [("B", None), ("A", None)]
    assert "Another answer: 1" in report.main([str(tmp_path / "out")]).read_text()
    assert evaluate.main(["--compare", str(tmp_path / "out"), str(tmp_path / "out")])["without_answers"]["changed"] == 0

    mixed = evaluating([*rows, row("c")], "mixed", teacher_gap=True, teacher_video="evidence", include_answer=False)
    teacher = mixed["teacher_gap"]["teacher"]
    assert (mixed["rows"], teacher["accuracy"], teacher["asked_rows"], teacher["agreement"]) == (1, 1, 3, 1 / 3)
    assert evaluate.main(["--compare", str(tmp_path / "mixed"), str(tmp_path / "mixed")])["rows"] == 1


def test_footage_is_evaluated_with_a_larger_budget(evaluating, media, tmp_path):
    shutil.copy(media / "clock.mp4", tmp_path)
    (tmp_path / "prompts.txt").write_text("Describe it.")
    footage = {"video_dir": tmp_path, "prompts_path": tmp_path / "prompts.txt", "clip_seconds": 5}
    found = evaluating([], teacher_gap=True, teacher_fps=2, max_frames=32, **footage)["teacher_gap"]
    assert {name: (each["asked_rows"], each["frames"]) for name, each in found.items()} == {
        "student": (2, 4),
        "teacher": (2, 10),
        "budget": (2, 10),
    }
    assert len(evaluating.asked) == 4  # the teacher and the budget are one and the same here
    with pytest.raises(UserError, match="Nor is there a view"):
        evaluating([], teacher_gap=True, **footage)


def test_a_views_flag_that_does_nothing_is_refused(evaluating):
    with pytest.raises(UserError, match="--teacher_fps needs --teacher_gap true"):
        evaluating([row("a")], teacher_fps=2)
    with pytest.raises(UserError, match=r"--teacher_fps 2\.0 changes no row"):
        evaluating([row("a")], teacher_gap=True, teacher_fps=2)
    assert not evaluating.asked


def pictures(html):
    found = re.findall(r'base64,([^"]+)"', html)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


def test_the_report_shows_a_changed_answer_beside_the_frames_that_each_side_saw(evaluating, tmp_path):
    rows = [row("same", temporal_grounding=[[1, 2]]), row("gains", evidence_box=[0, 0, 0.5, 1])]
    evaluating(rows, teacher_gap=True, teacher_video="evidence", include_answer=False)
    page = report.main([str(tmp_path / "out")]).read_text()
    assert "1 of 2 shared rows changed" in page and "Better: 1" in page and "<h3>same</h3>" not in page
    assert "<script" not in page and "&lt;script&gt;alert(1)&lt;/script&gt;{{ 7*7 }}" in page
    _, student, teacher = page.split('<div class="side">')
    assert "student: A" in student and "teacher: B" in teacher and "(6.0 to 8.0 s), cropped" in teacher
    assert list(map(time_shown, pictures(student))) == pytest.approx([0, 3.3, 6.6, 9.9], abs=0.15)
    assert list(map(time_shown, pictures(teacher))) == pytest.approx([6, 6.7, 7.3, 8], abs=0.15)
    assert (pictures(student)[0].shape, pictures(teacher)[0].shape) == ((64, 96, 3), (64, 48, 3))

    evaluating(rows)  # which leaves the teacher's file behind
    page = report.main([str(tmp_path / "out")]).read_text()
    assert "Not right: 2" in page and "teacher: B" not in page


def stored(folder, scores, video, **settings):
    """As an earlier release wrote it, with no record of the frames."""
    folder.mkdir(parents=True)
    lines = [
        {"id": at, "response": "AB"[score], "prediction": "AB"[score], "answer": "B", "score": score, "video": video}
        for at, score in enumerate(scores)
    ]
    write_lines(folder / "predictions.jsonl", lines)
    (folder / "summary.json").write_text(json.dumps({"settings": {"model_name_or_path": "m", "fps": 1, **settings}}))
    return str(folder)


def test_two_evaluations_are_compared_and_neither_direction_crowds_out_the_other(media, tmp_path):
    video = str(media / "clock.mp4")
    folders = stored(tmp_path / "old", [1, 1, 1, 0, 1], video), stored(tmp_path / "new", [0, 0, 0, 1, 1], video, fps=2)
    page = report.main([*folders, "--max_rollouts=2"]).read_text()
    assert re.findall(r"<b>(.*?)</b>", page) == ["Worse: 3", "Better: 1"]
    assert re.findall(r"<h3>(\d)</h3>", page) == ["0", "3"]
    assert "<th>--fps</th><td>1</td><td>2</td>" in page and "changed by -40.0%" in page
    assert (len(pictures(page)), page.count("The same frames")) == (16, 2)
    with mock.patch.object(report, "_PAGE_BYTES", len(page) + 1000):
        assert len(report.main(folders).read_text()) <= len(page) + 1000


@pytest.mark.parametrize(("video", "why"), [("gone.mp4", "cannot read the video"), ("http://127.0.0.1/a.mp4", "a URL")])
def test_a_video_that_is_no_longer_a_file_costs_only_its_frames(tmp_path, video, why):
    with mock.patch("open_r1_video.data.media.urls.fetch", side_effect=AssertionError):
        page = report.main([stored(tmp_path / "out", [0], video)]).read_text()
    assert why in page and "Reply: A" in page


def test_benchmarks_are_compared_one_by_one_and_beside_a_training_run(tmp_path):
    for name, scores in (("old", [0]), ("new", [1])):
        for benchmark in ("mvbench", "videomme"):
            stored(tmp_path / name / benchmark, scores, None)
        (tmp_path / name / "summary.json").write_text('{"benchmarks": {"mvbench": {}, "videomme": {}}}')
    write_lines(tmp_path / "new/metrics.jsonl", [{"step": 1, "loss": 0.5}])
    page = report.main([str(tmp_path / "old"), str(tmp_path / "new")]).read_text()
    assert all(f"new/{name} against old/{name}" in page for name in ("mvbench", "videomme"))
    assert 'aria-label="Loss"' in page


@pytest.mark.slow
def test_the_report_starts_without_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "src/open_r1_video/report.py"]
    imported = run([*command, stored(tmp_path / "out", [0], None)]).stderr.splitlines()
    assert "torch" not in {line.rpartition("|")[2].strip() for line in imported}
