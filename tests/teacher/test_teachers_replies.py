"""Greedy rollouts, and `--lmbda`: the teacher's own replies in their place."""

from unittest import mock

import pytest
import torch
from support import three_pass
from support.clips import r2_row
from support.runs import assert_same_weights, largest_change, make_trainer, metrics, rollouts, train, weights
from transformers import AutoModelForImageTextToText

from open_r1_video.engine.step import Step
from open_r1_video.errors import UserError
from open_r1_video.teacher import replies
from open_r1_video.trainer import GRPOConfig, SDPOConfig

ROWS = [r2_row(0), r2_row(1, "long.mp4", "What happens?"), r2_row(2, "other.mp4"), r2_row(3, question="Why?")]
STEP = {"max_completion_length": 5, "rows_per_step": 4, "log_rollouts": 4}


def greedy(model, inputs, count):
    ids = []
    for _ in range(count):
        ids.append(three_pass.completion_log_probs(model, inputs, [*ids, 0])[-1].argmax().item())
    return ids


def inputs_of(trainer, side):
    examples = map(trainer.builder, trainer.train_dataset.samples)
    return [three_pass.processor_inputs(trainer.processing_class, getattr(e, side).turns, e.pixels) for e in examples]


def test_at_zero_with_a_sharp_teacher_a_step_is_sft_on_its_greedy_replies(tiny, media, tmp_path):
    settings = {"lmbda": 0, "divergence": "forward_kl", "teacher_temperature": 1e-5, "freeze_vision": False}
    trainer = train(tiny(tied=False), ROWS, media, tmp_path, max_steps=1, **settings, **STEP)
    model = AutoModelForImageTextToText.from_pretrained(tiny(tied=False))
    with torch.no_grad():
        targets = [greedy(model, inputs, 5) for inputs in inputs_of(trainer, "teacher")]
    assert [line["completion_ids"] for line in rollouts(tmp_path)] == targets
    pairs = zip(inputs_of(trainer, "student"), targets, strict=True)
    losses = [-three_pass.completion_log_probs(model, inputs, ids)[range(5), ids] for inputs, ids in pairs]
    torch.cat(losses).mean().backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert_same_weights(weights(trainer.model), weights(model), 1e-5)
    assert "rollout_accuracy" not in metrics(tmp_path)[0]  # the student has answered nothing


@pytest.mark.parametrize(("teacher", "passes"), [("frozen", 4), ("ema", 12)])
def test_a_frozen_teacher_answers_and_scores_a_row_once_for_all_epochs(tiny, media, tmp_path, teacher, passes):
    settings = {"lmbda": 0, "teacher": teacher, "num_train_epochs": 3, **STEP}
    with (
        mock.patch.object(Step, "score", autospec=True, side_effect=Step.score) as score,
        mock.patch.object(Step, "greedy_replies", autospec=True, side_effect=Step.greedy_replies) as answer,
    ):
        train(tiny(), ROWS, media, tmp_path, **settings)
    assert [sum(len(call.args[1]) for call in each.mock_calls) for each in (score, answer)] == [passes] * 2


def test_a_mixture_has_both_kinds_of_reply_and_learns_the_same_with_no_states_kept(tiny, media, tmp_path):
    settings = {"lmbda": 0.5, "num_train_epochs": 3, "num_generations": 2, **STEP, "log_rollouts": 8}
    kept = weights(train(tiny(), ROWS, media, tmp_path / "kept", **settings).model)
    with mock.patch.object(replies, "KEPT_BYTES", 0):
        assert_same_weights(weights(train(tiny(), ROWS, media, tmp_path / "again", **settings).model), kept, 1e-5)
    lines = rollouts(tmp_path / "kept")
    assert 4 <= sum(line.get("from_teacher", 0) for line in lines) <= len(lines) - 4
    assert largest_change(weights(AutoModelForImageTextToText.from_pretrained(tiny())), kept) > 1e-3


def test_greedy_rollouts_are_the_likeliest_and_the_loss_is_on_the_raw_distribution(tiny, media, tmp_path):
    trainer = make_trainer(tiny(tied=False), ROWS, media, tmp_path, temperature=0, max_steps=1, **STEP)
    trainer.train()
    model, divergences = AutoModelForImageTextToText.from_pretrained(tiny(tied=False)), []
    with torch.no_grad():
        sides = zip(inputs_of(trainer, "student"), inputs_of(trainer, "teacher"), rollouts(tmp_path), strict=True)
        for student, teacher, line in sides:
            ids = greedy(model, student, 5)
            assert line["completion_ids"] == ids
            both = (three_pass.completion_log_probs(model, inputs, ids) for inputs in (student, teacher))
            divergences.append(three_pass.js_divergence(*both))
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(torch.cat(divergences).mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (SDPOConfig, {"lmbda": 1.5}, "between 0 and 1"),
        (SDPOConfig, {"lmbda": 0.5, "steps_per_generation": 2}, "needs --lmbda 1"),
        (SDPOConfig, {"lmbda": 0.5, "divergence_method": "sampled"}, "needs tokens that the student sampled"),
        (SDPOConfig, {"temperature": 0, "divergence_method": "top_k_sampled"}, "needs tokens that the student sampled"),
        (GRPOConfig, {"temperature": 0}, "rollouts all the same"),
    ],
)
def test_what_would_be_biased_or_useless_is_refused(kind, settings, message):
    with pytest.raises(UserError, match=message):
        kind(use_cpu=True, **settings)
