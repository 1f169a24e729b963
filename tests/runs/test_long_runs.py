"""The logs of a long run are neither held in memory nor put whole into a page."""

import json
import re
import shutil
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1_video import report
from open_r1_video.data.formats.files import read_lines, write_lines
from open_r1_video.runs.files import RunFiles
from open_r1_video.runs.long_log import drop_steps_after, line_offsets, records_at


def write_run(folder, steps, reply_length):
    folder.mkdir()
    write_lines(folder / "metrics.jsonl", ({"step": step, "loss": 1 / step} for step in range(1, steps + 1)))
    lines = ({"step": step, "id": f"row-{step}", "completion": "视" * reply_length} for step in range(1, steps + 1))
    write_lines(folder / "rollouts.jsonl", lines)
    return folder


def steps_shown(page):
    return [int(step) for step in re.findall(r"<h3>row-(\d+)", page.read_text(encoding="utf-8"))]


@settings(max_examples=40)
@given(
    lines=st.lists(
        st.tuples(
            st.integers(0, 2), st.text("a}\n\u2028视", max_size=30), st.sampled_from([b"", b"", b"\n", b'{"st\n'])
        )
    ),
    cut=st.integers(0, 12),
    step=st.integers(0, 12),
)
def test_a_resume_keeps_exactly_the_whole_lines_up_to_its_step(tmp_path_factory, lines, cut, step):
    path, data, reached = tmp_path_factory.getbasetemp() / "log.jsonl", b"", 0
    for rise, text, debris in lines:
        reached += rise
        data += debris + json.dumps({"step": reached, "text": text}, ensure_ascii=False).encode()
        data += (b"\n", b"\r\n", b",\n")[rise]
    path.write_bytes(data[: len(data) - cut])
    whole = read_lines(path)
    assert list(records_at(path, line_offsets(path))) == whole

    drop_steps_after(path, step)
    write_lines(path, [{"step": step + 1}], "a")
    assert read_lines(path) == [*(line for line in whole if line["step"] <= step), {"step": step + 1}]


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts.jsonl"])
@pytest.mark.parametrize("edited", [{"step": "2"}, {"step": None}, {"note": "restarted here"}], ids=str)
def test_a_resume_keeps_a_line_whose_step_is_no_number(tmp_path, name, edited):
    write_lines(tmp_path / name, [{"step": 1}, edited, {"step": 3}, {"step": 4}])
    RunFiles(str(tmp_path), 3)
    assert read_lines(tmp_path / name) == [{"step": 1}, edited, {"step": 3}]


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts.jsonl"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda lines: json.dumps(lines, indent=1).encode(),
        lambda lines: "\n".join(map(json.dumps, lines)).encode("utf-16"),
    ],
    ids=["array", "utf-16"],
)
def test_a_resume_sets_aside_a_log_that_it_cannot_read(tmp_path, capsys, name, resave):
    folder = write_run(tmp_path / "run", 3, 1)
    (folder / name).write_bytes(saved := resave(read_lines(folder / name)))
    RunFiles(str(folder), 2).add(name, 3, [{}])
    assert [(path.name, path.read_bytes()) for path in folder.glob("kept-*")] == [(f"kept-1-{name}", saved)]
    assert read_lines(folder / name) == [{"step": 3}]
    assert f"kept as kept-1-{name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "job",
    [
        lambda folder: RunFiles(str(folder), 150),
        lambda folder: report.main([str(folder)]),
        lambda folder: report.main([str(folder), "--max_rollouts", "0"]),
    ],
    ids=["resume", "report", "report of all"],
)
def test_the_rollouts_are_never_all_in_memory(tmp_path, job):
    folder = write_run(tmp_path / "run", 300, 30_000)
    size = (folder / "rollouts.jsonl").stat().st_size
    tracemalloc.start()
    try:
        job(folder)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    shutil.rmtree(folder)
    assert peak < size / 4


def test_the_page_is_bounded_and_spans_each_run_unless_a_number_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_PAGE_BYTES", 400_000)
    runs = [str(write_run(tmp_path / name, 500, 3000)) for name in "ab"]
    page = report.main(runs)
    steps = steps_shown(page)
    assert 360_000 < page.stat().st_size <= 400_000
    assert steps == 2 * (of_one := sorted(set(steps), reverse=True))
    assert of_one[0] == 500
    assert max(a - b for a, b in zip(of_one, [*of_one[1:], 0], strict=True)) < 3 * 500 / len(of_one)
    assert f"{len(of_one)} of 500 are shown" in page.read_text(encoding="utf-8")
    assert len(steps_shown(report.main([runs[0], "--max_rollouts", "400"]))) == 400
