"""No evaluation loses an earlier result, pairs a reply with another row, or passes off part of a score as the whole."""

import csv
import json
import shutil
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import benchmark_files
from support.chat_server import chat_server
from support.clips import r2_row, write_rows
from support.hub_server import hub_server
from support.runs import StopAt, flags, train
from support.sampling import replace_sampler

from open_r1_video import evaluate, report
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError
from open_r1_video.evaluation.local import LocalModel
from open_r1_video.evaluation.matching import match
from open_r1_video.generation import answering
from open_r1_video.models import loading
from open_r1_video.scores.records import Record

VIDEOS = ["short.mp4", "long.mp4", "other.mp4", "clock.mp4"]
ROWS = [{"video": video, "question": f"Say {letter}.", "answer": letter} for video in VIDEOS for letter in "AB"]


def obeying(model, family, prompts, *arguments, **options):
    said = (family.tokenizer.decode(prompt.ids).partition("Say ")[2][:1] for prompt in prompts)
    return [family.tokenizer.encode(f"{letter}<|im_end|>") for letter in said]


@pytest.fixture
def run(tiny, media, tmp_path):
    def run(rows=ROWS, **settings):
        settings = {"jsonl_path": write_rows(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "out"} | settings
        if "predictions" not in settings:
            settings = {"model_name_or_path": tiny(), "video_base_dir": media, "dataloader_num_workers": 0} | settings
        with replace_sampler(answering, obeying):
            return evaluate.main(flags(**settings))

    return run


def summary(folder):
    return json.loads((folder / "summary.json").read_bytes())


def test_another_models_or_tools_result_is_kept_and_can_still_be_compared(run, tiny, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/predictions.jsonl").write_text("theirs")
    run()
    run()  # the same result needs no keeping
    run(model_name_or_path=tiny(seed=1))
    assert (tmp_path / "out/kept-1/predictions.jsonl").read_text() == "theirs"
    assert summary(tmp_path / "out/kept-2")["settings"]["model_name_or_path"] == tiny()
    assert not (tmp_path / "out/kept-3").exists()
    assert evaluate.main(["--compare", f"{tmp_path}/out/kept-2", f"{tmp_path}/out"])["rows"] == len(ROWS)


def test_regrading_in_place_keeps_the_teacher_gap_and_the_settings(run, tiny, tmp_path):
    before = run(teacher_gap=True, max_frames=2)
    after = run([row | {"answer": "A"} for row in ROWS], predictions=tmp_path / "out")
    assert after["teacher_gap"].keys() == before["teacher_gap"].keys()
    assert (before["accuracy"], after["accuracy"], after["teacher_gap"]["teacher"]["accuracy"]) == (1, 0.5, 0.5)
    settings = summary(tmp_path / "out")["settings"]
    assert (settings["model_name_or_path"], settings["max_frames"]) == (tiny(), 2)
    assert summary(tmp_path / "out/kept-1")["accuracy"] == 1


def test_a_second_benchmark_joins_the_table(media, tmp_path):
    with chat_server(lambda body: "A") as server, hub_server() as hub, benchmark_files.as_published():
        hub.repos = benchmark_files.repositories((media / "short.mp4").read_bytes())
        for name in ("videomme", "tempcompass_mc"):
            evaluate.main(
                flags(benchmark=name, benchmark_dir=tmp_path, api_base=server.url, output_dir=tmp_path / "out")
            )
    assert list(summary(tmp_path / "out")["benchmarks"]) == ["videomme", "tempcompass_mc"]
    assert "| videomme " in (tmp_path / "out/table.md").read_text()
    assert not list((tmp_path / "out").glob("kept-*"))


def test_sorted_rows_without_ids_keep_their_replies_and_other_rows_are_refused(run, tmp_path):
    run()
    with (tmp_path / "sorted.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(ROWS[0]), *sorted(list(row.values()) for row in ROWS)[::-1]])
    saved = {"predictions": tmp_path / "out", "output_dir": tmp_path / "again"}
    assert run(jsonl_path=tmp_path / "sorted.csv", **saved)["accuracy"] == 1
    with pytest.raises(UserError, match="cannot be matched with a row"):
        run([row | {"question": "Who?"} for row in ROWS], **saved)


@given(st.permutations(range(6)))
def test_lines_follow_their_question_and_video_in_any_order(order):
    def record(place, row):
        return Record(place, f"Question {row % 2}?", f"/data/{row // 4}/{row // 2 % 2}.mp4", response=str(row))

    pairs = match([record(at, at) for at in range(6)], [record(at, row) for at, row in enumerate(order)])
    assert [int(pairs[str(at)].response) for at in range(6)] == list(order)


@pytest.mark.parametrize("video", ["gone.mp4", "broken.mp4"])
def test_a_lost_video_fails_the_score_unless_a_partial_one_is_asked_for(run, tmp_path, video, capsys):
    rows = [*ROWS * 2, ROWS[0] | {"video": video}]
    run()
    with pytest.raises(UserError, match=f"no score, as 1 rows were skipped.*{video}.*--allow_partial true"):
        run(rows)
    assert (summary(tmp_path / "out")["rows"], len(read_lines(tmp_path / "out/unscored.jsonl"))) == (len(ROWS), 1)
    assert run(rows, allow_partial=True)["partial"] == ["1 rows were skipped"]
    assert "[PARTIAL: 1 rows were skipped]" in capsys.readouterr().out
    assert "PARTIAL" in report.main([str(tmp_path / "out")]).read_text()
    assert evaluate.main(["--compare", f"{tmp_path}/out/kept-1", f"{tmp_path}/out"])["partial"]
    assert run(rows, max_skipped_ratio=0.1)["partial"] == ["1 rows were skipped"]


def test_a_missing_video_is_refused_before_the_weights_load(run):
    with mock.patch.object(LocalModel, "answer") as answer, pytest.raises(UserError, match="--video_base_dir"):
        run([*ROWS, ROWS[0] | {"video": "gone.mp4"}])
    assert not answer.called


def test_questions_on_one_video_do_not_narrow_the_interval(run):
    rows = [row | {"answer": "A" if row["video"] < "m" else "B"} for row in ROWS if row["answer"] == "A"]
    few, many = run(rows), run([row | {"question": f"Say A. {at}"} for row in rows for at in range(20)])
    assert (many["rows"], many["videos"], many["interval"]) == (80, 4, pytest.approx(few["interval"]))


@pytest.mark.slow
def test_a_run_is_scored_by_its_newest_weights_and_apart_on_what_it_trained_on(run, tiny, media, tmp_path):
    given, saving = (tiny(), [r2_row(0)], media, tmp_path / "run"), {"save_strategy": "steps", "save_steps": 1}
    train(*given, **saving, max_steps=1).save_model()
    train(*given, **saving, max_steps=3, resume="auto", extras={"callbacks": [StopAt(2)]})
    rows = [*ROWS[2:], ROWS[0] | {"video": str(shutil.copy(media / "short.mp4", tmp_path / "copy.mp4"))}]
    with mock.patch("open_r1_video.models.loading.load_model", wraps=loading.load_model) as load:
        found = run(rows, model_name_or_path=tmp_path / "run")
    assert load.call_args.args[0] == str(tmp_path / "run/checkpoint-2")
    assert (found["rows"], found["trained"]["rows"]) == (6, 1)
    compared = run(rows, output_dir=tmp_path / "base", compare=tmp_path / "out")["comparison"]
    assert (compared["rows"], compared["trained"]["rows"]) == (6, 1)


def test_a_password_in_the_servers_address_is_not_saved(run, tmp_path):
    with chat_server(lambda body: "A") as server:
        run(api_base=server.url.replace("//", "//me:PASSWORD@"))
    assert not [file for file in (tmp_path / "out").rglob("*.*") if b"PASSWORD" in file.read_bytes()]


def test_a_log_that_pairs_by_place_is_refused_for_rows_in_another_order(run, tmp_path):
    lines = [{"doc_id": at, "target": row["answer"], "filtered_resps": [row["answer"]]} for at, row in enumerate(ROWS)]
    log = write_rows(tmp_path / "samples.jsonl", lines)
    assert run(predictions=log)["accuracy"] == 1
    with pytest.raises(UserError, match=r"8 of 8 lines .* must be in their original order"):
        run(ROWS[::-1], predictions=log)
