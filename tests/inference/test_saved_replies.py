"""`ask --output` loses no earlier file, and its lines are rows from which `sft` learns only whole replies."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clips import write_rows
from support.runs import SFT_SETTINGS
from support.sampling import replace_sampler
from support.trained import QUESTION, with_settings

from open_r1_video import ask
from open_r1_video.data.formats.saved_replies import guard, without_guards
from open_r1_video.data.messages import media_in
from open_r1_video.errors import UserError
from open_r1_video.generation import answering
from open_r1_video.inference import VideoModel
from open_r1_video.trainer import SFTConfig, SFTTrainer

NAMES = ["replies.jsonl", "replies.csv"]
WHOLE = "<think>Drops.</think><answer>Rain</answer>"
LEARNT = "<think>\nDrops.\n</think>\n<answer>\nRain\n</answer>"


@pytest.fixture
def asked(tiny, media, tmp_path, monkeypatch):
    """Run `ask` with a model that gives these replies in turn. One that ends in "..." is cut off."""
    monkeypatch.chdir(tmp_path)
    model = with_settings(tiny(), "model", prompt_template="{question}", max_video_tokens=12)

    def asked(replies, *words):
        waiting = iter(replies)

        def roll_out(model, family, prompts, features, *, stop_ids, **options):
            texts = [next(waiting) for _ in prompts]
            if KeyboardInterrupt in texts:
                raise KeyboardInterrupt
            return [family.tokenizer.encode(text) + ([] if text.endswith("...") else [stop_ids[0]]) for text in texts]

        with replace_sampler(answering, roll_out):
            ask.main([model, *map(str, words), "--dataloader_num_workers=0"])
        assert list(waiting) == []

    return asked


def questions(media, *asked):
    rows = [{"video": str(media / "short.mp4"), "question": each} for each in asked]
    return write_rows(Path("rows.jsonl"), rows)


def sft_rows(file, **settings):
    args = SFTConfig(output_dir="unused", jsonl_path=file, max_skipped_ratio=1.0, **SFT_SETTINGS, **settings)
    return SFTTrainer.load_data(args)[0].samples


def learnt(file, **settings):
    return {sample.question: sample.targets[0] for sample in sft_rows(file, **settings)}


@pytest.mark.parametrize("name", NAMES)
def test_only_whole_replies_are_learnt(name, asked, media, capsys):
    rows = questions(media, "Whole?", "Cut?", "Forced?", "Unfinished?", "=Formula?", "Quoted?")
    replies = [WHOLE, "It seems that...", "<think>Hm...", "<think>So <answer>Sun", "- rain", "'=1'", "Snow</answer>"]
    asked(replies, rows, "--output", name)
    assert "Of the replies, 2 (33%) were cut off, and 1 (17%) were made to answer." in capsys.readouterr().err
    assert learnt(name) == {"Whole?": LEARNT, "=Formula?": "- rain", "Quoted?": "'=1'"}
    if name.endswith(".csv"):
        rows = list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines(keepends=True)))
        assert (rows[4]["question"], rows[4]["response"]) == ("'=Formula?", "'- rain")


def test_a_reply_that_is_cut_off_in_its_thought_answers_unless_that_is_turned_off(asked, media, capsys):
    asked(["<think>Hm...", "Snow</answer>"], media / "short.mp4", QUESTION)
    shown = capsys.readouterr()
    assert shown.out.endswith("<answer>Snow</answer>\n") and "and made to answer" in shown.err
    asked(["<think>Hm..."], media / "short.mp4", QUESTION, "--force_answer=false")
    assert capsys.readouterr().out == "<think>Hm...\n"


@pytest.mark.parametrize("name", NAMES)
def test_with_a_teacher_its_reply_is_learnt_and_never_the_students(name, asked, media):
    rows = questions(media, "One?", "Two?", "Three?", "Four?")
    asked(["A", "B...", "C", "D", "+1 drop", "Hail", "It seems...", ""], rows, "--teacher", "--output", name)
    assert learnt(name) == {"One?": "+1 drop", "Two?": "Hail"}
    assert learnt(name, field_map="answer=response") == {"One?": "A", "Three?": "C", "Four?": "D"}


def test_files_of_the_earlier_release_and_files_with_corrections_are_read_alike(media, tmp_path):
    video, file = media / "short.mp4", tmp_path / "replies.csv"
    file.write_text(
        "id,video,question,response,prediction,truncated,error,start,end,answer\n"
        f"'-a,{video},One?,'-3 degrees,,FALSE,,,,\n"
        f"b,{video},Two?,It seems,,TRUE,,,,\n"
        f"c,{video},Three?,It seems,,True,,,,Rain\n"
        f"d,{video},Four?,Rain,,False,the teacher failed,,,\n"
    )
    assert learnt(str(file)) == {"One?": "-3 degrees", "Three?": "Rain"}
    assert sft_rows(str(file))[0].origin.id == "-a"
    line = {"video": str(video), "truncated": False, "prompt_opened_thought": True}
    lines = [line | {"question": "One?", "response": "Hm"}, line | {"question": "Two?", "response": WHOLE[7:]}]
    assert learnt(str(write_rows(tmp_path / "replies.jsonl", lines))) == {"Two?": LEARNT}


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_is_learnt_after_all_that_it_was_a_reply_to(name, asked, media):
    video, image = str(media / "long.mp4"), str(media / "still.png")
    shown = [
        {"video": video, "start": 2, "end": 4},
        {"video": video, "system": "Be brief."},
        {"image": image},
        {"video": [video, str(media / "short.mp4")]},
        {"video": [image, image], "fps": 4},
        {"video": video, "image": image},
        {"data_type": "text"},
    ]
    rows = write_rows(Path("rows.jsonl"), [{"question": QUESTION, **each} for each in shown])
    asked(["Rain"] * len(shown), rows, "--output", name)

    def seen(sample):
        texts = [(turn.role, [part for part in turn.parts if isinstance(part, str)]) for turn in sample.turns]
        return texts, [(each.kind, each.source, each.options) for each in media_in(sample.turns)]

    assert list(map(seen, sft_rows(name))) == list(map(seen, VideoModel("model", jsonl_path=str(rows)).read_files()))


def test_a_reply_in_a_chat_is_learnt_after_the_earlier_ones(asked, media):
    asked(["Rain", "Clouds"], media / "short.mp4", QUESTION, "Why?", "--chat", "--output=replies.csv")
    last = sft_rows("replies.csv")[1]
    assert ([turn.parts[-1] for turn in last.turns], last.targets) == ([QUESTION, "Rain", "Why?"], ("Clouds",))


def test_an_interrupted_command_loses_neither_its_replies_nor_the_earlier_file(asked, media):
    words = questions(media, "One?", "Two?"), "--output=replies.jsonl", "--per_device_eval_batch_size=1"
    Path("replies.jsonl").write_text("earlier")
    for number in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            asked([f"Try {number}", KeyboardInterrupt], *words, "--overwrite_output")
    with pytest.raises(KeyboardInterrupt):
        asked([KeyboardInterrupt], *words, "--overwrite_output")
    assert Path("replies.jsonl").read_text() == "earlier"
    asked(["Rain", "Snow"], *words, "--overwrite_output")
    files = sorted(Path().glob("*replies.jsonl"))
    replies = [[json.loads(line)["response"] for line in file.read_text().splitlines()] for file in files]
    assert replies == [["Rain", "Snow"], ["Try 1"], ["Try 2"]]


def test_the_questions_are_not_overwritten_under_another_name(asked, media):
    rows = questions(media, "One?")
    Path("link.jsonl").hardlink_to(rows)
    Path("mixture.yaml").write_text("mine:\n  jsonl_path: rows.jsonl\n")
    for words in ([rows, "--output=link.jsonl"], ["--mixture=mixture.yaml", "--output=rows.jsonl"]):
        with pytest.raises(UserError, match="is a file that this command reads"):
            asked([], *words, "--overwrite_output")


@given(st.text("'=+-@ \t\r\n1.a", max_size=6))
def test_the_guard_leaves_no_formula_and_is_undone_only_in_a_file_of_replies(text):
    cell = guard(text)
    assert cell.lstrip()[:1] not in ("=", "+", "@", "-") or float(cell) <= 0
    assert without_guards([cell], ["truncated"]) == [text]
    assert without_guards([cell], ["question"]) == [cell]
