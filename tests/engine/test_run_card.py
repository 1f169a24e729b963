"""A card shows whole scores of its own weights, on rows that they were not trained on."""

import pytest

from open_r1_video.checkpoint.run_card import scores_section
from open_r1_video.checkpoint.weights_record import WeightsRecord

BEFORE = {"step": 0, "eval_accuracy": 0.25, "eval_rows": 8}
AFTER = {"step": 4, "eval_accuracy": 0.5, "eval_rows": 8}
TRAINED = {"eval_trained_accuracy": 0.99, "eval_trained_rows": 3, "eval_trained_judge_failures": 1}


def section(*evaluations, **fields):
    return scores_section(WeightsRecord(4, evaluations=list(evaluations), **fields))


def test_scores_on_trained_rows_are_left_out():
    text = section(BEFORE | TRAINED, AFTER | TRAINED)
    assert text.startswith("## Held-out scores\n\n|  | Before training | Step 4 |\n")
    assert "| accuracy | 25.0% | 50.0% |" in text and "99" not in text


@pytest.mark.parametrize(
    "own",
    [
        {"step": 4, **TRAINED},
        {"step": 4, "eval_partial_accuracy": 0.5, "eval_rows": 8},
        AFTER | {"eval_judge_failures": 2},
        AFTER | {"step": 3},
    ],
)
def test_without_a_whole_score_of_these_weights_there_is_none(own):
    assert section(BEFORE, own) == "## Held-out scores\n\nNone were recorded for these weights.\n"


@pytest.mark.parametrize("before", [BEFORE | {"eval_rows": 9}, BEFORE | {"eval_judge_failures": 1}])
def test_a_score_before_training_that_does_not_compare_is_left_out(before):
    assert "| accuracy | 50.0% |\n" in section(before, AFTER | {"eval_judge_failures": 0})


def test_an_earlier_releases_scores_are_not_called_held_out():
    text = section(BEFORE, AFTER, excludes_trained_videos=False)
    assert "| accuracy | 25.0% | 50.0% |" in text and "held-out" not in text.lower()
