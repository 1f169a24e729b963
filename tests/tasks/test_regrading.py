"""`evaluate --predictions`, from files to scores."""

import json

import pytest
from support.clips import SHARED, needs_shared, write_rows

from open_r1_video import evaluate
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError

EXPECTED = {
    file.with_name(name): case
    for file in sorted(SHARED.glob("*cases/expected.json"))
    for name, case in json.loads(file.read_text()).items()
    if case["check"] == "regrade"
}
CHOICE = {"video": "short.mp4", "question": "What does it lift?", "options": ["A pipe", "A crate"], "answer": "B"}
CLOSED, CUT = "Hm.</think><answer>B</answer>", "Perhaps the answer is B. Or"


def run(folder, rows, replies, *flags):
    """The summary, and each row's score."""
    data = write_rows(folder / "rows.jsonl", [{"id": at, **row} for at, row in enumerate(rows)])
    lines = [{"id": at, **(each if isinstance(each, dict) else {"response": each})} for at, each in enumerate(replies)]
    given = write_rows(folder / "replies.jsonl", lines)
    evaluate.main([f"--jsonl_path={data}", f"--predictions={given}", f"--output_dir={folder}/out", *flags])
    scores = [line["score"] for line in read_lines(folder / "out/predictions.jsonl")]
    return json.loads((folder / "out/summary.json").read_text()), scores


@needs_shared
@pytest.mark.parametrize("rows", EXPECTED, ids=lambda rows: rows.name)
def test_inputs_that_were_graded_wrong(rows, tmp_path):
    case = EXPECTED[rows]
    replies = rows.with_name(case["predictions"])
    evaluate.main([f"--jsonl_path={rows}", f"--predictions={replies}", f"--output_dir={tmp_path}"])
    scores = {line["id"]: line["score"] for line in read_lines(tmp_path / "predictions.jsonl")}
    assert scores == pytest.approx(case["scores"], abs=0.005)


@pytest.mark.parametrize(
    ("replies", "flags", "scores", "told"),
    [
        ([CLOSED, CUT], [], [1, 0], "taken to have opened one"),
        ([CLOSED, CUT, CUT], [], [1, 1, 1], "Only 1 of 3"),
        ([f"<think>{CLOSED}", CUT], [], [1, 1], ""),
        ([CLOSED, CUT], ["--prompt_opened_thought=false"], [1, 1], ""),
        ([CUT, CUT], ["--prompt_opened_thought=true"], [0, 0], ""),
        ([{"response": each, "prompt_opened_thought": False} for each in (CLOSED, CUT)], [], [1, 1], ""),
        ([{"response": CUT, "prompt_opened_thought": "TRUE"}], [], [0], ""),
        ([{"response": CUT, "prompt_opened_thought": True}], ["--prompt_opened_thought=false"], [1], ""),
    ],
)
def test_an_unfinished_thought_is_no_answer_in_another_tools_file(tmp_path, capsys, replies, flags, scores, told):
    assert run(tmp_path, [CHOICE] * len(replies), replies, *flags)[1] == scores
    said = capsys.readouterr().err
    assert told in said
    assert ("--prompt_opened_thought" in said) == bool(told)


def test_a_row_that_was_skipped_stays_skipped_and_one_that_was_lost_is_wrong(tiny, media, tmp_path):
    rows = [{"id": name, **CHOICE} for name in ("here", "lost")] + [{**CHOICE, "id": "gone", "video": "gone.mp4"}]
    data = [f"--jsonl_path={write_rows(tmp_path / 'rows.jsonl', rows)}", f"--output_dir={tmp_path}/run"]
    data.append("--allow_partial")
    model = [f"--model_name_or_path={tiny()}", "--max_completion_length=2", "--dataloader_num_workers=0"]
    first = evaluate.main([*data, *model, f"--video_base_dir={media}"])
    assert (first["rows"], first["skipped"]) == (2, 1)
    for _ in range(2):  # regrading in place leaves the list as it was
        write_rows(tmp_path / "run/predictions.jsonl", [{"id": "here", "response": "B"}])
        again = evaluate.main([*data, f"--predictions={tmp_path}/run"])
        assert (again["accuracy"], again["rows"], again["skipped"]) == (0.5, 2, 1)
    assert "gone.mp4 does not exist" in read_lines(tmp_path / "run/skipped.jsonl")[0]["reason"]


def test_repeats_are_regraded_and_compared_as_replies_to_the_same_row(tmp_path):
    lines = [{"id": name, "repeat": repeat, "response": "AB"[name * repeat]} for repeat in (0, 1) for name in (0, 1)]
    summary, scores = run(tmp_path, [CHOICE] * 2, lines)
    assert (scores, summary["rows"], summary["repeats"]["accuracies"]) == ([0, 0, 0, 1], 2, [0, 0.5])
    assert evaluate.main(["--compare", f"{tmp_path}/out", f"{tmp_path}/out"])["rows"] == 2


def test_the_summary_has_groundings_metrics(tmp_path, capsys):
    rows = [{"video": "a.mp4", "question": "a door opens.", "answer": [10, 20]}] * 4
    summary, scores = run(tmp_path, rows, ["10 to 17", "15 - 20", "[10, 13]", "At the start."])
    assert scores == [0.7, 0.5, 0.3, 0]
    assert [summary[name] for name in ("miou", "recall@0.3", "recall@0.5", "recall@0.7")] == [0.375, 0.75, 0.5, 0.25]
    assert "miou 0.375" in capsys.readouterr().out


def test_the_summary_says_when_a_score_rests_on_rouge_l(tmp_path, capsys):
    rows = [CHOICE, {"video": "a.mp4", "question": "What happens?", "answer": "The flower opens its petals"}]
    summary = run(tmp_path, rows, ["B", "The flower closes its petals"])[0]
    assert [summary[name] for name in ("accuracy", "rows", "rouge_l", "rouge_l_rows")] == [1, 1, 0.8, 1]
    assert "1 of 2 answers are sentences" in capsys.readouterr().err


def score_file(folder, body, arguments="completion, row"):
    (folder / "mine.py").write_text(f"def score({arguments}):\n    return {body}\n")
    return f"--score_func={folder}/mine.py:score"


def test_the_users_function_scores_the_rows_that_it_wants_even_without_answers(tmp_path):
    body = "{'score': row['word'] in final_answer, 'length': len(completion)} if 'word' in row else None"
    rows = [{"video": "a.mp4", "question": "Describe it.", "word": "cat"}] * 2 + [CHOICE]
    replies = ["<answer>a cat</answer>", "<think>a cat", "B"]
    summary, scores = run(tmp_path, rows, replies, score_file(tmp_path, body, "completion, row, final_answer"))
    assert (scores, summary["length"]) == ([1, 0, 1], 17)


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ("1 / 0", "completion, row", r"given .*rows.jsonl, line 1 \(id 0\), raised ZeroDivisionError"),
        ("5", "completion, row", "from 0 to 1"),
        ("{'f1': 1}", "completion, row", "must give a `score`"),
        ("'1'", "completion, row", "not a finite number"),
        ("{'score': 1, 'f1': float('nan')}", "completion, row", "`f1` of nan"),
        ("{'score': 1, 'accuracy': 1}", "completion, row", "rename it"),
        ("1", "completion", r"must be a function of \(completion, row\)"),
    ],
)
def test_a_faulty_function_is_named_with_the_row(tmp_path, body, arguments, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, [CHOICE], ["B"], score_file(tmp_path, body, arguments))
