from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from open_r1_video.data.text import extract_question_and_options
from open_r1_video.tasks.grading import caveats, grade, grade_reply, summarize
from open_r1_video.tasks.number import mean_relative_accuracy
from open_r1_video.tasks.numerals import in_digits
from open_r1_video.tasks.task import Problem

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
        "What passes the gate is B. Two dogs. They run fast.",
        "The best fit for this clip is B. Both have collars.",
        "It is not A. It is B.",
        "Option 2",
        "**Caption B**: they run.",
        "The answer is Option 2.",
        "Sentence B matches the video.",
        "2 dogs",
        "The two dogs.",
        "The line that fits is:\n\nCaption B: Two dogs.\n\nThey never stop. Caption A is incorrect, as no car passes.",
        "The best match is:\nOption 2: Two dogs\nOption 1 and Option 3 describe something else.",
        "B. Two dogs\n\nWhy not the others:\nA. A red car\nThere is no car.\nC. Nothing moves: false.",
        "What passes is B. Two dogs. They run fast. It is never a red car.",
        "The clip shows two dogs, not a red car.",
        "The clip shows two dogs and does not show a red car.",
        "The clip shows two dogs rather than a red car.",
        "It is not a red car but two dogs.",
        "I see two dogs, which rules out a red car.",
        "I see two dogs; a red car isn't there.",
        "Option B fits because no car is seen. Option A and Option C are wrong.",
        "Option: B; Reason: A red car would have wheels.",
        "Reason: they bark.\n**Choice:** B",
        "Option: [B]; Reason: [they bark]",
        '{"answer": "B", "reason": "The answer is not A."}',
        "```json\n{\n  'reason': 'They bark.',\n  'selected_option': 'Two dogs'\n}\n```",
        "<think>A?</think>It is <|begin_of_box|>B<|end_of_box|>, and not a red car.",
        "B<|im_end|>\n<|endoftext|>",
        "B</s>",
        "B<｜end▁of▁sentence｜>",
        "Two dogs<end_of_utterance>\nUser: A red car",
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
        "2",
        "Option 7",
        "Option 1 or Option 2",
        "Option 2 is wrong.",
        "The first is A. The second is B.",
        "I do not think that it is B.",
        "Option A and Option B are wrong.",
        "Option A is wrong. Option B is unlikely.",
        "Perhaps two dogs, but I cannot tell.",
        "One might say two dogs, which is wrong.",
        "I cannot tell because two dogs are in the way.",
        "Is it two dogs, not a red car?",
        "The clip shows two dogs or a red car, not nothing moves.",
        "B. Two dogs: no.\nA. A red car: no.",
        "B. Two dogs\nC. Nothing moves",
        "The one that does not fit is:\nB. Two dogs\nA red car is there.",
        '{"answer": ["A", "B"]}',
        '[{"option": "A"}, {"option": "B"}]',
        "Option: A; Option: B",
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
        ("Yes, it does.", "yes", "", "yes", 1),
        ('{"answer": false, "confidence": 0.9}', "no", "", "no", 1),
        ('{"answer": 3, "confidence": 0.9}', "3", "", "3", 1),
        ("Answer: red; Reason: it glows.", "red", "", "red", 1),
        ("chess\n\nThe sport is", "chess", "", "chess", 1),
        ("Table tennis. Two people play it.", "table tennis", "", "table tennis", 1),
        ("Chess? No, go.", "chess", "", "chess? no, go", 0),
        ("Red<|im_end|>", "red", "", "red", 1),
        ("STOP here now", "stop there now please", "ocr", "stop here now", 0.5),
        ("a man cooks", "a man slowly cooks rice", "free-form", "a man cooks", 0.75),
        ("他在做饭", "他在跑步", "free-form", "他在做饭", 0.5),
    ],
)
def test_numbers_and_text(response, answer, kind, prediction, score):
    assert grade(response, answer, {}, problem_type=kind) == (prediction, score)


def table(text):
    """Each line is a reference, then the replies that are right, then those that are wrong."""
    rows = [line.strip().split(" | ") for line in text.strip().splitlines()]
    return [(reference, right.split(" ; "), wrong.split(" ; ")) for reference, right, wrong in rows]


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    table(r"""
    5 degrees | 5 ; five degrees ; 5° ; It reads 5 degrees Celsius. ; +5 | -5 degrees ; −5 ; minus five ; 5 meters ; 50
    -5 | –5 ; minus 5 ; negative five | 5 ; five
    Three | 3 ; three swans ; There are **3**. | 4 ; not 3 ; more than 3 ; >3 ; 3 or 4 ; thirty-three ; third
    Four trays. | 4 ; four trays ; I see 4 on the table. ; 4 metal trays | 4 cups ; fourteen trays ; trays
    2 red cars | two cars ; 2 | 2 blue cars
    125 | one hundred and twenty-five ; a hundred twenty five | one hundred ; twenty-five
    2.5 million | 2,500,000 ; two and a half million | 2.5
    1.5 m | 1.5 metres ; 1.50m ; one point five ; 3/2 | 1.5 cm ; 1.5 square meters ; 15 m
    12 m² | 12 square meters ; 12 ; 12 m^2 | 12 m
    50% | 50 percent ; 50 ; 50\% | 50 dollars ; 0.5
    $5 | 5 dollars ; $5.00 ; 5 | €5 ; -$5
    0 | None. ; zero ; nobody | one
    1 | one ; There is one dog. | I see no one.
    twice | 2 ; two times | once
    Answer: 7 | 7 | 8
    Answer: B | B ; (b) | C
    The answer is red. | Red | blue
    x < 2 | x<2 ; $x < 2$ | x > 2 ; x 2 ; x ≤ 2 ; x < -2
    a + b - c = 2 d | a+b - c=2d | a + b + c = 2 d
    C# | c# ; **C#** | C++ ; C
    A- | a- | A+ ; A
    car | A car. ; the car ; - car | cart ; no car
    The big red car | a big red car | the big blue car
    vitamin A | Vitamin A. | vitamin
    T-shirt | t shirt | shirt
    salt & pepper | salt and pepper | salt
    channel 5 | Channel five | channel 5.5
    3D | 3d | 3
    काम | काम | कम
    No, the ball sinks. | No ; no it does not ; **No**. It falls. ; It falls, so no. ; False | Yes, the ball sinks.
    Yes | yes it does ; Answer: yes ; True ; 是的，它会。 | Yes and no. ; Yes/No ; yesterday ; No, yes is wrong.
    no | No. ; The answer is no because it sinks. | No idea ; nobody ; No. 5
    No entry | no entry | No ; No, it is open.
    """),
)
def test_what_counts_in_a_short_answer(reference, right, wrong):
    scores = {reply: grade(f"<answer>{reply}</answer>", reference, {})[1] for reply in (*right, *wrong)}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(("reply", "letter"), [("ten", "A"), ("-10", "B"), ("It is -10", "B"), ("It is 10.25", None)])
def test_signs_count_in_options(reply, letter):
    assert grade(reply, "A", {"A": "10", "B": "-10"})[0] == letter


@pytest.mark.parametrize(("word", "labels"), [("Option", "12"), ("Caption", "AB"), ("Sentence", "AB")])
@pytest.mark.parametrize("gap", ["\n", " "])
def test_worded_labels_are_options(word, labels, gap):
    question = f"Which fits?\n{word} {labels[0]}: It dims.{gap}{word} {labels[1]}: It glows."
    stem, options = extract_question_and_options(question)
    assert (stem, options) == ("Which fits?", {"A": "It dims.", "B": "It glows."})
    problem = Problem(f"{word} {labels[1]}: It glows.", options, question=question)
    replies = [f"{word} {labels[1]}", "It glows.", f"{word} {labels[0]}: It dims.", labels[0]]
    assert [grade_reply(reply, problem).prediction for reply in replies] == ["B", "B", "A", "A"]
    assert grade_reply(replies[0], problem).score == 1


def test_labels_that_the_options_talk_about_are_not_theirs():
    assert grade("Caption 2", "A", {"A": "Caption 2", "B": "Caption 1"}) == ("A", 1)
    assert extract_question_and_options("Sentence 1: It dims.\nSentence 2: It glows.\nDo they agree?")[1] == {}


def test_the_best_of_several_references_counts():
    problem = Problem("a couple", references=("a couple", "2", "No entry"))
    assert [grade_reply(reply, problem).score for reply in ("two", "no entry", "Couple", "3")] == [1, 1, 1, 0]


def test_a_score_that_rests_on_rouge_l_is_told():
    problem = Problem("The flower slowly opens its petals")
    grades = [grade_reply(f"The flower slowly {verb} its petals", problem) for verb in ("closes", "opens")]
    assert [each.score for each in grades] == [pytest.approx(5 / 6), 1]
    summary = summarize(each.fields() for each in grades)
    assert summary == {"rouge_l_rows": 2, "rouge_l": pytest.approx(11 / 12)}
    assert caveats(summary, 3)[0].startswith("2 of 3 answers are sentences")
    assert caveats(summarize([grade_reply("opens", Problem("opens")).fields()]), 1) == []


def spelled(number):
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    small += "seventeen eighteen nineteen"
    for size, word in ((10**6, "million"), (1000, "thousand"), (100, "hundred")):
        if number >= size:
            return f"{spelled(number // size)} {word}" + (f" {spelled(number % size)}" if number % size else "")
    if number < 20:
        return small.split()[number]
    tens = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"][number // 10 - 2]
    return f"{tens}-{spelled(number % 10)}" if number % 10 else tens


@given(st.integers(0, 10**9 - 1) | st.integers(0, 2000))
def test_any_whole_number_is_read_from_words(number):
    assert in_digits(f"I count {spelled(number)} swans") == f"i count {number} swans"


@pytest.mark.parametrize(("found", "truth", "score"), [("3", "4", 0.6), ("3", "2", 0.1), ("90", "100", 0.9)])
def test_regression_counts_an_error_that_equals_a_tolerance(found, truth, score):
    assert grade(found, truth, {}, problem_type="regression")[1] == score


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
    "Option 9",
    " to ",
    "1:99",
    "yes",
    "a hundred ",
    "<time_range>",
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(pieces) | st.text(max_size=3)).map("".join),
    st.sampled_from(["B", "3", "a b c d e", "No", "2 - 7.5", "5 m"]),
    st.sampled_from(["", "regression", "ocr"]),
)
def test_any_reply_gets_a_score_and_only_an_answer_scores(response, answer, kind):
    prediction, score = grade(response, answer, OPTIONS if answer == "B" else {}, problem_type=kind)
    assert 0 <= score <= (prediction is not None)


@given(st.permutations("ABC"), st.sampled_from([", not {}.", ". It is never {}.", "; {} is wrong.", " instead of {}."]))
def test_an_option_counts_when_the_reply_goes_on_to_rule_another_out(letters, denial):
    options = {"A": "a cat that does not move", "B": "bread and butter", "C": "a wrong turn, then a stop"}
    stated, other = (options[letter] for letter in letters[:2])
    assert grade(f"The clip shows {stated}{denial.format(other)}", letters[0], options) == (letters[0], 1)
