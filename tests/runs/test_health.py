"""Health metrics, evaluation during training, and warnings."""

import json
import os
import signal
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clips import r2_row, unlike_rows
from support.runs import (
    assert_same_weights,
    make_trainer,
    metrics,
    rollouts,
    saved_weights,
    scripted_replies,
    train,
    weights,
)
from support.sampling import replace_sampler
from transformers import AutoProcessor, TrainerCallback

from open_r1_video.checkpoint import checkpoints
from open_r1_video.data.formats.files import read_lines
from open_r1_video.engine.preemption import Preempted
from open_r1_video.errors import UserError
from open_r1_video.generation import answering
from open_r1_video.runs.health import Health
from open_r1_video.runs.rollout_results import token_texts
from open_r1_video.trainer import SDPOTrainer

HEALTHY = {
    "entropy": 1.0,
    "teacher_entropy": 0.8,
    "completion_length": 200,
    "truncated_rate": 0.05,
    "context_leak_rate": 0.0,
    "rollout_accuracy": 0.4,
}


@pytest.mark.parametrize(
    ("family", "thought", "rest"),
    [
        ("qwen3_thinking", "By the Reference\nAnswer</think>", "<answer>B</answer>"),
        ("qwen2", "<think>By the Reference\nAnswer</think>", " B"),
    ],
)
def test_metrics_follow_the_replies(tiny, media, tmp_path, family, thought, rest):
    rows = [r2_row(0), r2_row(1), r2_row(2, question="Which key moment?\nA. x\nB. y"), unlike_rows()[2]]
    replies = [f"{thought}{rest}<|im_end|>", "<think>B", "</think>The key moment: A<|im_end|>", "</think>4<|im_end|>"]
    with scripted_replies(replies):
        trainer = train(
            tiny(family), rows, media, tmp_path, rows_per_step=4, log_rollouts=4, train_sampling_strategy="sequential"
        )
    [line], logged = metrics(tmp_path), [each["token_divergence"] for each in rollouts(tmp_path)]
    assert (line["truncated_rate"], line["context_leak_rate"], line["rollout_accuracy"]) == (0.25, 0.25, 1 / 3)
    cut, opened = len(trainer.family.tokenizer.encode(thought)), int(family == "qwen3_thinking")
    thinking = logged[0][:cut] + logged[1] + logged[2][:opened] + logged[3][:opened]
    answer = logged[0][cut:] + logged[2][opened:] + logged[3][opened:]
    assert line["thinking_divergence"] == pytest.approx(sum(thinking) / len(thinking))
    assert line["answer_divergence"] == pytest.approx(sum(answer) / len(answer))
    assert 0 < line["entropy"] != line["teacher_entropy"] > 0
    with scripted_replies(replies):
        train(
            tiny(family),
            rows,
            media,
            tmp_path / "own",
            rows_per_step=4,
            leak_phrases=["b", "4"],
            train_sampling_strategy="sequential",
        )
    assert metrics(tmp_path / "own")[0]["context_leak_rate"] == 0.25


def test_tokens_join_to_the_reply_although_a_character_spans_several(tiny):
    tokenizer = AutoProcessor.from_pretrained(tiny()).tokenizer

    @given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
    def check(text):
        ids = tokenizer.encode(text)
        pieces = token_texts(tokenizer, ids)
        assert (len(pieces), "".join(pieces)) == (len(ids), tokenizer.decode(ids))

    check()


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({}, []),
        ({"entropy": 0.1}, ["entropy_collapse"]),
        ({"completion_length": 20}, ["length_collapse"]),
        ({"entropy": 0.1, "completion_length": 20, "rollout_accuracy": 0.8}, []),
        ({"context_leak_rate": 0.05}, []),
        ({"context_leak_rate": 0.3}, ["leaks_rising"]),
        ({"truncated_rate": 0.6}, ["truncation_rising"]),
    ],
)
def test_a_lasting_change_warns_once_with_a_remedy(change, kinds):
    health = Health(32, "live")
    steps = [HEALTHY] * 8 + [{}] + [{**HEALTHY, **change}] * 20
    alarms = [alarm for step in steps for alarm in health.after_step(step)]
    assert [alarm.kind for alarm in alarms] == kinds
    assert all(" --" in alarm.message for alarm in alarms)


@pytest.mark.parametrize(
    ("history", "kinds"),
    [
        ([(0.3, 1.0), (0.6, 0.97), (1.0, 1.0)], []),
        ([(0.3, 0.32)], ["no_teacher_advantage"]),
        ([(0.3, 1.0), (0.3, 0.6)], ["teacher_losing_advantage"]),
        ([(0.3, 1.0), (0.0, 0.0), (0.0, 0.0)], ["teacher_losing_advantage", "student_worse"]),
        ([(0.5, None), (0.45, None)], []),
    ],
)
def test_accuracies_warn_beyond_chance(history, kinds):
    health = Health(32, "ema")
    assert [alarm.kind for pair in history for alarm in health.after_evaluation(*pair, 64)] == kinds


def test_the_teacher_is_evaluated_with_its_context_and_its_own_weights(tiny, media, tmp_path, capsys):
    start, seen = saved_weights(tiny())["model.language_model.norm.weight"], []

    def reply(model, family, prompts, *arguments, **options):
        told = ["[Correct Answer]" in family.tokenizer.decode(prompt.ids) for prompt in prompts]
        seen.append((told[0], model.model.language_model.norm.weight.equal(start)))
        return [family.tokenizer.encode("B<|im_end|>" if each else "A<|im_end|>") for each in told]

    rows = [r2_row(number, video) for number, video in enumerate(["short.mp4", "other.mp4", "long.mp4"] * 2)]
    with replace_sampler(answering, reply):
        train(tiny(), rows, media, tmp_path, teacher="frozen", eval_ratio=0.01, eval_steps=2, logging_steps=5)
    assert seen == [(False, True), (True, True), (False, False)]  # a frozen teacher is asked once
    found = [
        [line[name] for name in ("step", "eval_accuracy", "eval_teacher_accuracy", "eval_rows")]
        for line in metrics(tmp_path)
    ]
    assert found == [[0, 0, 1, 2], [2, 0, 1, 2]]
    assert metrics(tmp_path)[1]["rows"] == 4
    assert "Warning" not in capsys.readouterr().err


def accuracies(student, teacher):
    """Held-out accuracy as a function of the step."""

    def measured(self, data):
        step = self.state.global_step
        return {"accuracy": student[step], "teacher_accuracy": teacher[step], "rows": 100}

    return mock.patch.object(SDPOTrainer, "evaluation_metrics", measured)


EVALUATED = {"extras": {"eval_dataset": [r2_row(0, "clock.mp4")]}, "eval_steps": 1, "max_steps": 5}


@pytest.mark.slow
@pytest.mark.parametrize("load_best", [False, True])
def test_the_best_checkpoint_is_kept_between_the_regular_ones(tiny, media, tmp_path, load_best):
    saving = {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 2, "load_best_model_at_end": load_best}
    with accuracies([0.5, 0.5, 0.7, 0.6, 0.7, 0.6], [1] * 6):
        trainer = train(tiny(), unlike_rows(), media, tmp_path, **EVALUATED, **saving)
    assert [path.name for path in checkpoints.all_checkpoints(tmp_path)] == [f"checkpoint-{n}" for n in (2, 4, 5)]
    assert (tmp_path / "best_checkpoint").resolve() == tmp_path / "checkpoint-2"
    assert_same_weights(weights(trainer.model), saved_weights(tmp_path / f"checkpoint-{2 if load_best else 5}"), 0)


class Preempt(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        os.kill(os.getpid(), signal.SIGUSR1)


@pytest.mark.slow
def test_a_run_preempted_at_every_step_evaluates_and_warns_as_an_unbroken_one(tiny, media, tmp_path):
    run, settings = (tiny(), unlike_rows(), media), {**EVALUATED, "eval_steps": 2, "save_strategy": "steps"}
    with accuracies([0.3, 0.9, 0.6, 0.9, 0.3, 0.3], [1, 1, 1, 1, 0.5, 0.5]):
        train(*run, tmp_path / "whole", **settings)
        settings["extras"] = {**settings["extras"], "callbacks": [Preempt()]}
        for _ in range(4):
            with pytest.raises(Preempted):
                train(*run, tmp_path / "broken", resume="auto", **settings)
        train(*run, tmp_path / "broken", resume="auto", **settings)
    for folder in (tmp_path / "whole", tmp_path / "broken"):
        assert [line.get("eval_accuracy") for line in metrics(folder)] == [0.3, None, 0.6, None, 0.3, 0.3]
        assert [(line["step"], line["kind"]) for line in read_lines(folder / "warnings.jsonl")] == [
            (4, "teacher_losing_advantage")
        ]
        assert json.loads((folder / "best_checkpoint/trainer_state.json").read_text())["global_step"] == 2


def test_a_warning_can_stop_the_run(tiny, media, tmp_path, capsys):
    trainer = make_trainer(tiny(), unlike_rows(), media, tmp_path, stop_on_warning=True, **EVALUATED)
    with accuracies([0.3] * 6, [0.3] * 6), pytest.raises(UserError, match=r"step 0 .*no_teacher_advantage"):
        trainer.train()
    with accuracies([0.3] * 6, [1, 1, 0.5]), pytest.raises(UserError, match=r"step 2 .*saved in .*checkpoint-2"):
        trainer.train()
    assert "Warning at step 2: The teacher is losing its advantage" in capsys.readouterr().err
    assert checkpoints.read_manifest(tmp_path / "checkpoint-2")
