import importlib.util
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clips import ROOT, r2_row
from support.runs import run

from open_r1_video.rewards import REWARDS
from open_r1_video.rewards.multi_tag_format import (
    InstructionExtractorEnhanced,
    RuleBasedFormatRewardManager,
    score_format,
)
from open_r1_video.tasks.timestamps import cited_times

COT, EDIT = "<CoT>\nThink.\n</CoT>", "<Re_edit>Do it.</Re_edit>"


def reply(*lengths, thoughts=1):
    return COT * thoughts + "".join(f"\n<Re_edit> {'x' * length}\n</Re_edit>" for length in lengths)


@pytest.mark.parametrize(
    ("lengths", "thoughts", "score"),
    [
        ([26], 1, 5),
        ([18, 23], 1, 5),
        ([34, 24, 23], 1, 5),
        ([9, 9, 9], 3, 5),
        ([17, 153], 1, 4.5),
        ([26], 0, 0),
        ([], 1, 0),
        *(
            ([length], 1, score)
            for length, score in ((50, 5), (51, 4.5), (100, 4.5), (101, 3.5), (150, 3.5), (151, 2.5))
        ),
        ([50, 51], 1, 4.5),
    ],
)
def test_the_multi_tag_cases(lengths, thoughts, score):
    assert score_format(reply(*lengths, thoughts=thoughts)) == {
        "format_score": score,
        "cot_count": thoughts,
        "re_edit_count": len(lengths),
        "re_edit_content_length": sum(lengths) / max(len(lengths), 1),
    }


@pytest.mark.parametrize(
    "text",
    [
        f"Sure! {COT}{EDIT}",
        f"{COT} and {EDIT}",
        f"{COT}{EDIT}.",
        reply(160, 0, 0, 0),
        f"{reply(160)}<Re_edit>\u200b</Re_edit>",
        f"<CoT> </CoT>{EDIT}",
        f"<CoT>a{EDIT}</CoT>",
        f"<CoT>a<CoT>b</CoT></CoT>{EDIT}",
        f"<CoT>a<re_edit>{'x' * 200}</re_edit></CoT>{EDIT}",
        f"{COT}{EDIT}<Re_edit>more",
        f"{COT}{EDIT}<CoT>",
        f"{COT}{EDIT}</CoT>",
        f"{COT}<Re_edit>a</CoT>{EDIT}",
        f"<cot>a</cot>{EDIT}",
        pytest.param("<CoT>" * 300_000 + EDIT, id="unclosed tags, for which a quadratic scan would take hours"),
    ],
)
def test_loopholes_score_nothing(text):
    assert score_format(text)["format_score"] == 0
    assert not RuleBasedFormatRewardManager().check_hard_requirements(text)


@given(
    st.lists(st.tuples(st.sampled_from(["CoT", "Re_edit"]), st.text("ab \n<", max_size=70), st.text(" \n", max_size=2)))
)
def test_blocks_in_any_order_are_scored_and_extracted(blocks):
    text = "".join(f"<{tag}>{content}</{tag}>{gap}" for tag, content, gap in blocks)
    sound = len({tag for tag, _, _ in blocks}) == 2 and all(content.strip() for _, content, _ in blocks)
    assert (score_format(text)["format_score"] > 0) == sound
    edits = [" ".join(content.split()) for tag, content, _ in blocks if tag == "Re_edit" and content.strip()]
    assert InstructionExtractorEnhanced().extract(text.replace("Re_edit", "RE_EDIT")) == "; ".join(edits)


def test_the_manager_scores_a_batch_and_answers_for_one_text():
    manager = RuleBasedFormatRewardManager()
    scores, means = manager([reply(10), reply(200, 100), "No tags"])
    assert (scores, means["re_edit_count"], means["format_score"]) == ([5, 3.5, 0], 1, pytest.approx(8.5 / 3))
    checks = manager.has_required_tags, manager.check_no_external_content, manager.check_hard_requirements
    found = [[check(text) for check in checks] for text in (EDIT + COT, f"Hi {COT}{EDIT}", COT)]
    assert found == [[True, True, True], [True, False, False], [False, True, False]]


def test_verl_and_easyr1_can_load_the_file_by_its_path():
    path = ROOT / "src/open_r1_video/rewards/multi_tag_format.py"
    run([sys.executable, "-I", "-S", path])  # no package is needed
    spec = importlib.util.spec_from_file_location("custom_module", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)  # verl leaves it out of sys.modules
    expected = score_format(reply(60))
    found = module.compute_score(data_source="x", solution_str=reply(60), ground_truth=None, extra_info={})
    assert found == {"score": 4.5, **expected}
    inputs = [{"response": reply(60), "response_length": 9, "ground_truth": ""}]
    assert (module.REWARD_TYPE, module.compute_score_batch(inputs)) == ("batch", [{"overall": 4.5, **expected}])


def test_rewards_import_neither_torch_nor_transformers():
    code = "import sys, open_r1_video.rewards; print({'torch', 'transformers'} & set(sys.modules))"
    assert run([sys.executable, "-c", code]).stdout == "set()\n"


@pytest.mark.parametrize(
    ("text", "opened", "score"),
    [
        ("<think>a\nb</think>\n<answer>B</answer>\n", False, 1),
        ("a</think><answer>B</answer>", True, 1),
        ("a</think><answer>B</answer>", None, 1),
        ("a</think><answer>B</answer>", False, 0),
        ("<think>\n<think>a</think><answer>B</answer>", True, 0),
        ("<think></think><answer>B</answer>", False, 0),
        ("<think>a</think><answer>B</answer><answer>C</answer>", False, 0),
        ("<think>a</think>So<answer>B</answer>", False, 0),
        ("<answer>B</answer><think>a</think>", None, 0),
        ("<think>a</think><answer>B", False, 0),
    ],
)
def test_format(text, opened, score):
    completions = [text, [{"role": "assistant", "content": text}]]
    assert REWARDS["format"](prompts=["?"] * 2, completions=completions, thought_opened=opened) == [score] * 2


def test_accuracy_reads_other_trainers_columns():
    columns = {
        "solution": ["<answer>B</answer>", "<answer>10</answer>", None, None],
        "options": [["x", "y"], None, None, None],
        "problem_type": [None, "regression", None, None],
        "conversations": [None, None, r2_row(0)["conversations"], None],
    }
    assert REWARDS["accuracy"](["?"] * 4, ["y", "11.2", "The left one", "B"], **columns) == [1, 0.8, 1, None]
    assert REWARDS["accuracy"](["?<think>\n"], ["B"], answer=["B"]) == [0]


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("At 00:06, then 00:08-00:11.", [(6, 6), (8, 11)]),
        ("from 3 to 5 seconds, and at 7.5s", [(3, 5), (7.5, 7.5)]),
        ("between 2 s and 4 s", [(2, 4)]),
        ("at 0:02 and 0:09", [(2, 2), (9, 9)]),
        ("<12.0 seconds> onwards 3 stars, 2 men, 1-2 of them", [(12, 12)]),
        ("0:05 onwards; 第3秒到5秒", [(5, float("inf")), (3, 5)]),
    ],
)
def test_times_are_found_in_running_text(text, spans):
    assert cited_times(text) == spans


def test_temporal_is_the_overlap_and_citing_everything_does_not_pay():
    thoughts = ["0:10-0:20", "0:15-0:25, and again 0:15-0:25", "0:00-1:40", "no time", "0:10-0:20"]
    completions = [f"<think>{thought}</think><answer>0:10-0:20</answer>" for thought in thoughts]
    grounding = [{"00:10-00:20": "x", "00:50": None}] * 4 + [None]
    assert REWARDS["temporal"](None, completions, temporal_grounding=grounding) == pytest.approx(
        [1, 1 / 3, 0.1, 0, None]
    )
    assert REWARDS["temporal"](None, ["at 6 s, 30 s onwards"], temporal_grounding=[{"0:06": "x", "0:30-End": "y"}]) == [
        1
    ]
