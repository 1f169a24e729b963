"""Rewards and scores as a run calls and logs them."""

import asyncio
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.clips import r2_row, write_rows
from support.runs import SETTINGS, make_trainer, metrics, rollouts, scripted_replies, train

from open_r1_video.data.formats.files import read_lines
from open_r1_video.errors import UserError
from open_r1_video.trainer import GRPOConfig, GRPOTrainer

GRPO = {"method": "grpo", "num_generations": 2}
PAIR = ["<think>Hm.</think><answer>B</answer><|im_end|>", "A<|im_end|>"]
BARE = {"video": "short.mp4", "question": "Describe it."}
no_weights = mock.patch("open_r1_video.engine.model_setup.load_model", None)


def test_async_rewards_run_together_on_one_loop_and_log_extra_reaches_the_rollouts(tiny, media, tmp_path):
    loops, barrier = set(), asyncio.Barrier(2)

    async def first(completions, log_extra, **row_fields):
        await asyncio.wait_for(barrier.wait(), 20)  # passes only while the other one waits too
        loops.add(asyncio.get_running_loop())
        log_extra("letters", np.array([len(each[0]["content"]) for each in completions]))
        return [1, 0]

    class Second:
        async def __call__(self, completions):
            await asyncio.wait_for(barrier.wait(), 20)
            return [10, None]

    with scripted_replies(PAIR):
        train(tiny(), [r2_row(0)], media, tmp_path, **GRPO, reward_funcs=[first, Second()], max_steps=2)
    assert [(line["reward"], line["extra"]) for line in rollouts(tmp_path)] == [
        (11, {"letters": 36}),
        (0, {"letters": 1}),
    ] * 2
    assert len(loops) == 1
    assert metrics(tmp_path)[0]["rewards_applied/Second"] == 0.5


async def broken(completions):
    raise KeyError("x")


def miscounting(completions, log_extra):
    log_extra("note", ["one"])
    return [0, 0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [(broken, r"broken, given row 1 \(id 0\), raised KeyError"), (miscounting, "1 values of 'note' for 2")],
)
def test_their_faults_are_named(tiny, media, tmp_path, reward, message):
    with scripted_replies(PAIR), pytest.raises(UserError, match=message):
        train(tiny(), [r2_row(0)], media, tmp_path, **GRPO, reward_funcs=[reward])


def test_a_reward_that_applies_to_no_row_is_told(tiny, media, tmp_path, capsys):
    def mine(completions):
        return [None] * len(completions)

    rows = [{**BARE, "answer": "The flower slowly opens its petals"}]
    with scripted_replies(PAIR):
        train(tiny(), rows, media, tmp_path, **GRPO, reward_funcs=["accuracy", "temporal", "iou", mine], max_steps=2)
    said = capsys.readouterr().err
    for words in (
        "temporal applies to no row",
        "iou applies to no row",
        "mine has applied to no row",
        "rests on ROUGE-L",
    ):
        assert said.count(words) == 1
    assert "accuracy applies" not in said
    with no_weights, pytest.raises(UserError, match=r"nothing to learn from\. The reward accuracy applies to no row"):
        make_trainer(tiny(), [BARE], media, tmp_path / "other", **GRPO, reward_funcs=["accuracy"])


def test_the_trainers_keywords_reach_the_rewards(tiny, media, tmp_path):
    args = GRPOConfig(output_dir=str(tmp_path), **SETTINGS, reward_funcs=["temporal"], reward_weights=[100])
    keywords = {"reward_weights": [2, 0.5], "score_func": lambda completion, row: len(completion) / 100}
    trainer = GRPOTrainer(
        tiny(), ["accuracy", "format"], args, [BARE], video_base_dir=media, num_generations=2, **keywords
    )
    with scripted_replies(PAIR):
        trainer.train()
    assert [line["reward"] for line in rollouts(tmp_path)] == pytest.approx([2 * 0.36 + 0.5, 2 * 0.01])
    assert metrics(tmp_path)[0]["rollout_accuracy"] == pytest.approx(0.185)


def test_the_users_metric_chooses_the_best_checkpoint(tiny, media, tmp_path):
    errors = iter([0, 3, 1, 2])  # before training, which has no checkpoint, and after each step

    def score(completion, row):
        return {"score": 1, "error": next(errors)} if row["id"] == "held" else None

    settings = {
        "metric_for_best_model": "eval_error",
        "greater_is_better": False,
        "eval_steps": 1,
        "save_strategy": "steps",
    }
    extras = {"eval_dataset": [{"id": "held", **BARE, "video": "other.mp4"}], "score_func": score}
    trainer = train(
        tiny(), [r2_row(0)], media, tmp_path, max_steps=3, max_completion_length=2, extras=extras, **settings
    )
    assert (Path(trainer.state.best_model_checkpoint).name, trainer.state.best_metric) == ("checkpoint-2", 1)


def test_a_best_metric_that_the_rows_cannot_give_is_refused_before_weights_load(tiny, media, tmp_path):
    with no_weights, pytest.raises(UserError, match="must be accuracy or accuracy_gain or truncated_rate, not miou"):
        make_trainer(
            tiny(), [r2_row(0)], media, tmp_path, extras={"eval_dataset": [r2_row(1)]}, metric_for_best_model="miou"
        )


def test_each_source_of_a_mixture_has_its_own_metrics(tiny, media, tmp_path):
    files = [
        write_rows(tmp_path / "choices.jsonl", [r2_row(0)]),
        write_rows(tmp_path / "spans.jsonl", [{**BARE, "answer": [0, 4]}]),
    ]
    (tmp_path / "held").mkdir()
    held = [
        write_rows(tmp_path / "held" / Path(file).name, [read_lines(Path(file))[0] | {"video": "other.mp4"}])
        for file in files
    ]
    settings = {"jsonl_path": files, "eval_jsonl_path": held, "metric_for_best_model": "sources/spans/miou"}
    with (
        scripted_replies(["B 0 to 1<|im_end|>"] * 2),
        mock.patch("open_r1_video.generation.answering._decode") as decode,
    ):
        decode.return_value = "<answer>B, 0 to 1</answer>", False
        train(tiny(), None, media, tmp_path / "run", rows_per_step=2, max_completion_length=2, **settings)
    line = metrics(tmp_path / "run")[-1]
    for name in ("sources/{}/rollout_accuracy", "eval_sources/{}/accuracy", "eval_teacher_sources/{}/accuracy"):
        assert [line[name.format(source)] for source in ("choices", "spans")] == [1, 0.25]
    assert (line["rollout_accuracy"], line["eval_accuracy"], line["eval_miou"]) == (0.625, 0.625, 0.25)
    assert (line["sources/spans/rows"], "sources/choices/rollout_miou" in line) == (1, False)
