"""Times, tags, options and grades."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1_video.tasks.replies import split_reply
from open_r1_video.trainer.teacher_context_builder import (
    extract_answer_from_conversation,
    extract_question_and_options,
    extract_reasoning_from_conversation,
    extract_temporal_grounding_text,
    parse_timestamp,
)

INF = math.inf
OPTIONS = {"A": "A red car", "B": "Two dogs", "C": "None"}
words = st.text("abcxyz 中,", min_size=1, max_size=12).map(str.strip).filter(bool)


@pytest.mark.parametrize(
    ("text", "span"),
    {
        "00:20-00:48": (20, 48),
        "01:06": (66, 66),
        "01:30:00": (5400, 5400),
        "75:00": (4500, 4500),
        "00:05.5": (5.5, 5.5),
        "00:00:05,250": (5.25, 5.25),
        "12": (12, 12),
        "00:26-End": (26, INF),
        "00:12 onwards": (12, INF),
        "00:12 and onward": (12, INF),
        "00:12 - onwards": (12, INF),
        "00:12 to the end of the video": (12, INF),
        "[00:12+]": (12, INF),
        "Start - 00:04": (0, 4),
        "（００：０５～００：０８）": (5, 8),
        "<5.0 seconds>": (5, 5),
        "5-10s": (5, 10),
        "1-2 min": (60, 120),
        "1m30s to 2 minutes": (90, 120),
        "From 3 seconds until 4.5 sec.": (3, 4.5),
        "between 00:01 and 00:02": (1, 2),
        "00:01 --> 00:02": (1, 2),
        "[00:01] - [00:02]": (1, 2),
        "5秒至1分10秒": (5, 70),
    }.items(),
)
def test_times(text, span):
    assert parse_timestamp(text) == span


@pytest.mark.parametrize("text", ["", " ", "End", "soon", "-5", "nan", "inf", "1:2:3:4", "00:75", "9-3", "1-2-3", None])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match=r"time|before it starts"):
        parse_timestamp(text)


@given(
    st.lists(st.integers(0, 20000), min_size=2, max_size=2).map(sorted),
    st.sampled_from(["{t}", "{t}s", "{m:02d}:{s:02d}", "{h}:{mm:02d}:{s:02d}", "{m} min {s} s"]),
    st.sampled_from(["-", " - ", "–", " — ", " to ", "~"]),
    st.sampled_from(["{}", "[{}]", " ({}) "]),
)
def test_a_range_survives_any_spelling(span, form, joint, wrap):
    sides = (form.format(t=t, h=t // 3600, m=t // 60, mm=t // 60 % 60, s=t % 60) for t in span)
    assert parse_timestamp(wrap.format(joint.join(sides))) == tuple(span)


@given(st.text("0123456789:.-– tosEnd[]", max_size=14) | st.text(max_size=8))
def test_any_text_is_an_ordered_span_or_a_value_error(text):
    try:
        start, end = parse_timestamp(text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert 0 <= start <= end


@given(words, words, st.lists(st.sampled_from([">", "]", "\n", ">\n"]), min_size=4, max_size=4))
def test_untidy_tags_give_the_same_reply(reasoning, answer, ends):
    text = "<think{}{reasoning}</think{}<answer{}{answer}</answer{}".format(*ends, reasoning=reasoning, answer=answer)
    assert split_reply(text) == (reasoning, answer)


@pytest.mark.parametrize(
    ("reply", "answer", "reasoning"),
    [
        ("<think>Hm.</think><answer>B. Two dogs</answer>", ("B. Two dogs", "B"), "Hm."),
        ("<think>Put it in <answer> tags.</think><answer>(c)</answer>", ("(c)", "C"), "Put it in <answer> tags."),
        ("<think>Never closed.\n<answer>B", ("B", "B"), "Never closed."),
        ("<answer>two dogs.</answer>", ("two dogs.", "B"), ""),
        ("<answer>A cauliflower</answer>", ("A cauliflower", None), ""),
        ("It wilts.", ("It wilts.", None), ""),
        ("<think>Only a thought.</think>", ("", None), "Only a thought."),
    ],
)
def test_answer_and_reasoning(reply, answer, reasoning):
    question = "What?\nA. A red car\nB. Two dogs\nC. None"
    conversations = [{"from": "human", "value": question}, {"from": "gpt", "value": reply}]
    assert extract_answer_from_conversation(conversations) == answer
    assert extract_reasoning_from_conversation(conversations) == reasoning


@given(
    st.lists(words, min_size=2, max_size=26),
    st.sampled_from(["\n{}. {}", "\n({}) {}", "\n{}) {}", "\r\n {}: {}", " {}. {}", "\n{}、{}"]),
    st.sampled_from(["", "\nOptions:"]),
    st.sampled_from(
        ["", "\nAnswer briefly.", "\nPlease think about this question as if you were a human pondering deeply. Go."]
    ),
)
def test_options_in_any_usual_form(texts, form, heading, tail):
    options = {chr(65 + at): text for at, text in enumerate(texts)}
    text = "<video>\nWhy?" + heading + "".join(form.format(*option) for option in options.items()) + tail
    assert extract_question_and_options(text) == ("Why?", options)


def test_a_question_without_options_stays_whole():
    assert extract_question_and_options("Is it plan A. or not?") == ("Is it plan A. or not?", {})


def test_moments_are_in_time_order_and_none_with_a_description_is_lost():
    grounding = {"later": "c", "10:00": "b", "00:30": None, "9:00-End": "a", "00:01": " "}
    assert extract_temporal_grounding_text(grounding) == "1. [9:00-End]: a\n2. [10:00]: b\n3. [later]: c"
