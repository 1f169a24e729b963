"""Held-out rows without answers."""

import json
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import three_pass
from support.clips import noise_clip, r2_row, write_rows
from support.ranks import engine, launch, run_case
from support.runs import SETTINGS, StopAt, flags, make_trainer, metrics, train
from support.sampling import replace_sampler
from transformers import AutoModelForImageTextToText

from open_r1_video import report, sdpo
from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError
from open_r1_video.generation import answering
from open_r1_video.tasks.agreement import with_answer_of
from open_r1_video.tasks.grading import grade_reply
from open_r1_video.tasks.task import Problem

COLOURS = {"A": "red", "B": "blue"}
TRAINED = [{"prompt": "Which?", "teacher_prompt": "Which? Look."}]


def unlabelled(name, **fields):
    return {"id": name, "prompt": f"Row {name}?", "teacher_prompt": f"Row {name}? Look.", **fields}


@pytest.mark.parametrize(
    ("teacher", "student", "problem", "score"),
    [
        ("<think>Red?</think><answer>B</answer>", "It is blue.", {"options": COLOURS}, 1),
        ("B. blue", "The answer is A", {"options": COLOURS}, 0),
        ("A or B", "A", {"options": COLOURS}, None),
        ("<think>I wonder", "Red", {}, None),
        ("...", "...", {}, None),
        ("red, blue, so the answer is blue.", "blue, red, so the answer is Blue", {}, 1),
        ("red, blue, so the answer is blue.", "red, blue, so the answer is red.", {}, 0),
        ("Yes, it falls.", "yes", {}, 1),
        ("3", "There are three.", {}, 1),
        ("2 to 6", "From 4 to 6 seconds", {"problem_type": "grounding"}, 0.5),
        ("Dogs run across wet sand", "Dogs sleep on wet sand", {}, 0.6),
    ],
)
def test_a_reply_is_graded_against_the_teachers_answer(teacher, student, problem, score):
    answered = with_answer_of(teacher, Problem("", question="Well?", **problem))
    assert (answered and grade_reply(student, answered).score) == pytest.approx(score)


WORDS = ["<think>", "</think>", "<answer>", "</answer>", "A", "B.", "blue", "no", "3", "2 to 5", "answer is", "\n", "."]


@given(st.lists(st.sampled_from(WORDS) | st.text("aZ9 -,:?蓝", max_size=4), max_size=8), st.booleans(), st.booleans())
def test_a_reply_that_has_an_answer_agrees_with_itself_and_not_with_silence(words, has_options, thinking):
    reply = " ".join(words)
    if answered := with_answer_of(reply, Problem("", COLOURS if has_options else {}), thinking):
        assert [grade_reply(each, answered, thinking=thinking).score for each in (reply, "")] == [1, 0]


class Script:
    """Held-out replies by who is asked and how often: `{row: reply}` for each evaluation, of which the last stays."""

    def __init__(self, student, teacher):
        self.replies, self.asked = {"student": student, "teacher": teacher}, []
        self.patch = replace_sampler(answering, self)

    def __call__(self, model, family, prompts, *arguments, **options):
        texts = [family.tokenizer.decode(prompt.ids) for prompt in prompts]
        who = "teacher" if "Look" in texts[0] else "student"
        said = self.replies[who][min(self.asked.count(who), len(self.replies[who]) - 1)]
        self.asked.append(who)
        names = [text.partition("Row ")[2].partition("?")[0] for text in texts]
        return [family.tokenizer.encode(f"{said[name]}<|im_end|>") for name in names]


def series(folder, name):
    return [line[f"eval_{name}"] for line in metrics(folder) if "eval_rows" in line]


def test_a_command_without_answers_keeps_the_checkpoint_that_agrees_most(tiny, tmp_path, capsys):
    student = [dict(zip("abc", each, strict=True)) for each in ("xxx", "xxx", "pqx", "pxx")]
    script = Script(student, [{"a": "p", "b": "q", "c": "<think>Hm"}])
    files = {
        "jsonl_path": write_rows(tmp_path / "train.jsonl", TRAINED),
        "eval_jsonl_path": write_rows(tmp_path / "test.jsonl", [unlabelled(name) for name in "abc"]),
    }
    settings = {**SETTINGS, "save_strategy": "steps", "max_steps": 3, "eval_steps": 1, "max_completion_length": 2}
    run = tmp_path / "run"
    with script.patch:
        sdpo.main(flags(model_name_or_path=tiny(), output_dir=run, teacher="frozen", **files, **settings))
    assert (series(run, "agreement"), series(run, "agreement_rows")) == ([0, 0, 1, 0.5], [2] * 4)
    assert not any("accuracy" in name for line in metrics(run) for name in line)
    assert script.asked.count("teacher") == 1
    assert (run / "best_checkpoint").resolve().name == "checkpoint-2"
    said = capsys.readouterr()
    assert "held-out agreement of 100.0%" in said.out
    assert "3 of 3 evaluation rows have no answer" in said.err
    report.main([str(run)])
    assert "0% → 50% (best 100%)" in (run / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("on_start", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_teacher_that_follows_the_student_lends_it_no_agreement_even_after_a_resume(tiny, media, tmp_path, on_start):
    names = [f"n{number}" for number in range(8)]
    script = Script([dict.fromkeys(names, "x")], [dict.fromkeys(names, "p"), dict.fromkeys(names, "x")])
    settings = {"max_steps": 2, "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "eval_on_start": on_start}
    settings["teacher"] = "live"
    extras = {"eval_dataset": [unlabelled(name) for name in names]}
    with script.patch:
        train(tiny(), TRAINED, media, tmp_path, extras={**extras, "callbacks": [StopAt(1)]}, **settings)
        train(tiny(), TRAINED, media, tmp_path, extras=extras, resume="auto", **settings)
    assert series(tmp_path, "agreement") == [0] * (2 + on_start)
    assert series(tmp_path, "teacher_agreement") == [1] * on_start + [0, 0]
    assert [line["kind"] for line in read_lines(tmp_path / "warnings.jsonl")] == ["teacher_losing_advantage"]


@pytest.mark.slow
def test_a_run_that_stays_flat_says_so_as_an_unbroken_one_would(tiny, media, tmp_path, capsys):
    names = [f"n{number}" for number in range(8)]
    script = Script([dict.fromkeys(names, "x")], [dict.fromkeys(names, "p")])
    settings = {"max_steps": 2, "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "teacher": "frozen"}
    extras = {"eval_dataset": [unlabelled(name) for name in names]}
    with script.patch:
        train(tiny(), TRAINED, media, tmp_path, extras={**extras, "callbacks": [StopAt(1)]}, **settings)
        train(tiny(), TRAINED, media, tmp_path, extras=extras, resume="auto", **settings)
    [warning] = read_lines(tmp_path / "warnings.jsonl")
    assert (warning["step"], warning["kind"]) == (2, "student_not_learning")
    assert "near 0% since step 0" in warning["message"]
    assert "another rule" not in capsys.readouterr().err


@pytest.mark.parametrize("method", [{}, {"method": "grpo", "distillation_mode": "reweight"}], ids=["sdpo", "grpo"])
def test_mixed_rows_give_both_scores_and_the_answers_pick_the_best(tiny, media, tmp_path, method):
    rows = [unlabelled("a", answer="p"), unlabelled("b"), unlabelled("c"), {"id": "d", "prompt": "Row d?"}]
    trainer = make_trainer(tiny(), [r2_row(0)], media, tmp_path, extras={"eval_dataset": rows}, **method)
    with Script([{"a": "x", "b": "q", "c": "x"}], [{"a": "p", "b": "q", "c": "r"}]).patch:
        found = trainer.evaluate()
        assert trainer.evaluate(rows[1:2])["eval_agreement"] == 1
    expected = {"accuracy": 0, "teacher_accuracy": 1, "agreement": 0.5, "rows": 3, "unlabelled_rows": 2}
    assert {name: found[f"eval_{name}"] for name in expected} == expected
    assert "nothing more for the teacher to see" in trainer.eval_dataset.skipped[0].reason
    assert trainer.args.best_metric_name == "accuracy"


def test_the_imitation_loss_is_the_plain_cross_entropy_of_the_teachers_replies(tiny, media, tmp_path):
    rows, said = [unlabelled("a", video="short.mp4"), unlabelled("b")], {"a": "A red ball", "b": "<|image_pad|>No"}
    trainer = make_trainer(tiny(), TRAINED, media, tmp_path, extras={"eval_dataset": rows}, temperature=0.5)
    with Script([{"a": "x", "b": "x"}], [said]).patch:
        found = trainer.evaluate()["eval_imitation_loss"]
    model, losses = AutoModelForImageTextToText.from_pretrained(tiny()), []
    for sample, reply in zip(trainer.eval_dataset.samples, ("A red ball", "No"), strict=True):
        example, ids = trainer.builder(sample), trainer.family.tokenizer.encode(f"{reply}<|im_end|>")
        inputs = three_pass.processor_inputs(trainer.processing_class, example.student.turns, example.pixels)
        losses.append(-three_pass.completion_log_probs(model, inputs, ids)[range(len(ids)), ids])
    assert found == pytest.approx(torch.cat(losses).mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([unlabelled("a")], {"metric_for_best_model": "accuracy"}, "must be imitation_loss or agreement"),
        ([unlabelled("a", answer="p")], {"metric_for_best_model": "agreement"}, "must be accuracy"),
        ([{"prompt": "Which?"}], {}, "no answer to grade against, and nothing more for the teacher"),
        ([unlabelled("a")], {"method": "grpo"}, "no answer to grade against"),
    ],
)
def test_what_the_rows_cannot_measure_is_refused_before_weights_load(tiny, media, tmp_path, rows, settings, message):
    with mock.patch("open_r1_video.engine.model_setup.load_model", None), pytest.raises(UserError, match=message):
        make_trainer(tiny(), [r2_row(0)], media, tmp_path, extras={"eval_dataset": rows}, **settings)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks_measure_what_one_does(tiny, media, tmp_path):
    """Only one of them has a row without an answer."""
    clip = noise_clip(tmp_path / "new.mp4", 4, seed=9)
    rows = [unlabelled("a", video=clip), unlabelled("b", answer="p"), unlabelled("c", answer="q")]
    common = {"model": tiny(), "media": media, "eval_jsonl_path": str(write_rows(tmp_path / "test.jsonl", rows))}
    common.update(per_device_train_batch_size=1, max_steps=2, eval_steps=1, max_completion_length=4)
    broken = {"deepspeed": engine("zero3"), "save_strategy": "steps", "save_steps": 1, "stop_at": 1}
    launch({tmp_path / teacher: {**common, **broken, "teacher": teacher} for teacher in ("ema", "frozen")})
    for teacher in ("ema", "frozen"):
        run_case(tmp_path / f"{teacher} alone", **common, teacher=teacher)
        assert json.loads((tmp_path / teacher / "facts.json").read_text())["error"] is None
        for name in ("agreement", "teacher_agreement", "imitation_loss", "accuracy", "rows"):
            assert series(tmp_path / teacher, name) == pytest.approx(
                series(tmp_path / f"{teacher} alone", name), abs=1e-4
            )
        assert len(set(series(tmp_path / teacher, "imitation_loss"))) == 3
