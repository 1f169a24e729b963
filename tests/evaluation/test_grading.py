from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1_video.tasks.grading import grade
from open_r1_video.tasks.number import mean_relative_accuracy

OPTIONS = {"A": "A red car", "B": "Two dogs", "C": "Nothing moves", "D": "Two dogs and a cat"}


@pytest.mark.parametrize(
    "response",
    [
        "B",
        "b",
        " **B** ",
        "(B)",
        "[B]",
        "B.",
        "B) Two dogs",
        "B - Two dogs",
        "B Two dogs",
        "two dogs.",
        "Option B",
        "B\n\nA dog runs by, and then another.",
        "<think>A? No.</think><answer>B</answer>",
        "<think>A?</think><answer>A</answer> No: <answer>B",
        "<think]A?</think\n<answer]B</answer",
        "The answer is A.</think>\nB",
        "The answer is **B**.",
        "The correct answer is: (B) Two dogs",
        "**Answer:** B",
        "**Final answer**: B, because A is wrong.",
        "The answer is A. Wait, no. The answer is B.",
        "The answer is B because the answer is visible.",
        "The best option is B.",
        "The answer is two dogs.",
        "The answer is option B",
        "A car passes. I choose B.",
        "So B is the correct answer.",
        "It is $\\boxed{B}$",
        "\\boxed{\\text{(B) Two dogs}}",
        "答案是B。",
        "答案：Ｂ",
        "A不对，所以选B",
        "正确答案为（B）",
        "A. A red car: no.\nC. Nothing moves: no.\n\nB",
        "The video shows two dogs.",
        "I looked twice. It must be (B).",
        "We see them early on.\nB. Two dogs",
    ],
)
def test_the_committed_option_is_found(response):
    assert grade(response, "B", OPTIONS) == ("B", 1)
    assert grade(response, "A red car", OPTIONS) == ("B", 0)


@pytest.mark.parametrize(
    "response",
    [
        "",
        "A dog runs by.",
        "I cannot tell.",
        "Plan B was filmed in D.C.",
        "Vitamin C is shown.",
        "The answer is a dog.",
        "The answer is A man with a hat.",
        "The answer is not B.",
        "The answer is A or B.",
        "<answer>A, B</answer>",
        "<answer>A/C</answer>",
        "<answer>E</answer>",
        "<answer></answer>",
        "A. A red car\nB. Two dogs",
        "A. A red car B. Two dogs",
        "Option B is wrong.",
        "It is not two dogs.",
        "Either (A) or (B).",
        "<think>The answer is B",
        "<think><answer>B</answer>",
    ],
)
def test_nothing_is_guessed(response):
    assert grade(response, "B", OPTIONS) == (None, 0)


def test_a_thought_that_the_prompt_opened_must_be_closed():
    assert grade("The answer is B", "B", OPTIONS, thinking=True) == (None, 0)
    assert grade("Hm.</think>Two dogs and a cat, I see.", "D", OPTIONS, thinking=True) == ("D", 1)


@pytest.mark.parametrize(
    ("response", "answer", "kind", "prediction", "score"),
    [
        ("There are three chairs.", "3", "", "3", 1),
        ("<answer>1,200.00 m</answer>", "1200", "numerical", "1200", 1),
        ("2 + 2 = 4", "4", "numerical", "4", 1),
        ("At 5 s I count 2, so the answer is 3 (not 4).", "3", "numerical", "3", 1),
        ("\\boxed{\\frac{1}{3}}", "0.33", "numerical", "0.333333333333", 1),
        ("答案是5个", "5", "", "5", 1),
        ("-3", "3", "numerical", "-3", 0),
        ("0", "0.004", "numerical", "0", 0),
        ("3 or 4", "3", "numerical", None, 0),
        ("about 11.2 meters", "10", "regression", "11.2", 0.8),
        ("15", "10", "regression", "15", 0.1),
        ("0", "0", "regression", "0", 1),
        (" Red.", "red", "", "red", 1),
        ("reddish", "red", "", "reddish", 0),
        ("not red", "red", "", "not red", 0),
        ("Yes, it does.", "yes", "", "yes, it does", 1),
        ("STOP here now", "stop there now please", "ocr", "stop here now", 0.5),
        ("a man cooks", "a man slowly cooks rice", "free-form", "a man cooks", 0.75),
        ("他在做饭", "他在跑步", "free-form", "他在做饭", 0.5),
    ],
)
def test_numbers_and_text(response, answer, kind, prediction, score):
    assert grade(response, answer, {}, problem_type=kind) == (prediction, score)


@given(st.integers(1, 999), st.integers(0, 2000))
def test_mean_relative_accuracy_is_the_published_formula(truth, found):
    passed = [100 * abs(found - truth) <= (100 - confidence) * truth for confidence in range(50, 100, 5)]
    assert mean_relative_accuracy(Fraction(found), Fraction(truth)) == sum(passed) / 10


pieces = [
    "<think>",
    "</think>",
    "<answer>",
    "\\boxed{",
    "}",
    "answer is ",
    "B",
    "(",
    "1/0",
    "9" * 70,
    "٣",
    "1e9",
    "\n",
    "*",
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(pieces) | st.text(max_size=3)).map("".join),
    st.sampled_from(["B", "3", "a b c d"]),
    st.sampled_from(["", "regression", "ocr"]),
)
def test_any_reply_gets_a_score_and_only_an_answer_scores(response, answer, kind):
    prediction, score = grade(response, answer, OPTIONS if answer == "B" else {}, problem_type=kind)
    assert 0 <= score <= (prediction is not None)
