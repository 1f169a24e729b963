"""The studies' tasks, shortcuts and rules are fair, and each study runs from end to end at a tiny size."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import photo_study
import pytest
import study
import torch
import view_study
from PIL import Image
from study_tasks import ball_order, brief_ball, photos, small_model
from support.clips import r2_row, write_rows
from support.runs import flags, metrics
from support.tiny import SMOL
from transformers.models.smolvlm import processing_smolvlm
from trials.curves import Point, levels_off, mean_curve
from trials.methods import TRAINERS, settings_for
from trials.plan import best_rate, next_rates

from open_r1_video.data.formats.files import read_lines
from open_r1_video.data.media.visuals import MediaReader, Visual
from open_r1_video.data.messages import Media
from open_r1_video.errors import UserError
from open_r1_video.models.loading import load_family, load_model
from open_r1_video.models.smolvlm import SmolVLM

TINY_PLAN = flags(seeds=1, replies=2, group=2, max_steps=2, search_steps=1, eval_steps=1, max_rates=1, jobs=1)


def clip_of(file, frames):
    return Visual(Media("video", str(file)), (ball_order.SIDE,) * 2, tuple(range(frames)))


def pixels_of(colour, clip):
    """How many there are in each frame."""
    frames = MediaReader().pixels([clip])[clip].astype(int)
    return (abs(frames - ball_order.COLOURS[colour]).max(-1) < 25).sum((1, 2))


@pytest.mark.parametrize(
    ("accuracies", "step"),
    [([0.3, 0.45, 0.45, 0.45], None), ([0.3, 0.45, 0.96, 1.0], 2), ([0.3, 0.9, 0.1], 1), ([1.0, 1.0], None)],
)
def test_a_low_plateau_is_not_a_level(accuracies, step):
    assert levels_off(list(enumerate(accuracies))) == step


@pytest.mark.parametrize(("peak", "tried"), [(4, {2, 4, 8}), (1, {0.5, 1, 2, 4, 8}), (999, {2, 4, 8, 16, 32})])
def test_the_search_goes_on_while_the_best_rate_is_at_an_end(peak, tried):
    scores = {}
    while rates := next_rates(scores, SimpleNamespace(learning_rate=4, max_rates=5)):
        scores.update({rate: -abs(rate - peak) for rate in rates})
    assert set(scores) == tried
    assert best_rate(scores) == min(peak, 32)


@pytest.mark.parametrize(("script", "shared"), [(study, study.SHARED), (view_study, view_study.SETTINGS)])
def test_every_method_learns_from_as_many_replies_in_a_step(script, shared):
    for method in script.METHODS.values():
        args = TRAINERS[method.trainer].config_class(**settings_for(method, shared, 8, 4), use_cpu=True)
        assert args.step_rows * args.num_generations == 8, method.label


def test_a_seed_that_has_stopped_stays_in_the_mean():
    runs = [[Point(step, 0, 0, accuracy) for step, accuracy in enumerate(run)] for run in ([0, 1], [0, 0, 0.5])]
    assert [point.accuracy for point in mean_curve(runs)] == [0, 0.5, 0.75]


def test_the_balls_come_in_the_order_that_the_rows_say(tmp_path):
    ball_order.write(tmp_path, {"train": 6})
    for row in read_lines(tmp_path / "train.jsonl"):
        clip, asked = clip_of(tmp_path / row["video"], ball_order.BALLS), row["question"].split()[-2]
        assert pixels_of(row["answer"], clip).argmax() == pixels_of(asked, clip).argmax() + 1


def test_only_the_evidence_shows_the_answer_and_unlabelled_rows_lack_it(tmp_path):
    brief_ball.write(tmp_path, {"train": 4})
    for row in read_lines(tmp_path / "train.jsonl"):
        shown = pixels_of(row["answer"], clip_of(tmp_path / row["video"], brief_ball.SECONDS))
        assert np.flatnonzero(shown).tolist() == [row["temporal_grounding"][0][0]]
    assert not [colour for colour in brief_ball.COLOURS if f'"{colour}"' in (tmp_path / "unlabelled.jsonl").read_text()]


@pytest.mark.parametrize(
    ("reply", "score"), [("The ball is red.", 1), ("Red", 1), ("Red or blue.", 0), ("It is coloured.", 0), ("", 0)]
)
def test_a_reply_must_name_the_colour_and_no_other(reply, score):
    assert brief_ball.score(reply, {"answer": "red"}) == score


@pytest.mark.slow
@pytest.mark.exhaustive
def test_features_that_are_looked_up_are_the_towers(tmp_path, monkeypatch):
    ball_order.write(tmp_path, {"train": 3})
    small_model.save_features(SMOL, tmp_path, ["train"], tmp_path / "features")
    family, model = load_family(SMOL), load_model(SMOL, torch.float32, "sdpa")
    clips = [clip_of(tmp_path / f"clips/train-{number}.mp4", ball_order.BALLS) for number in (2, 0)]
    plain = family.encode(model, clips, MediaReader().pixels(clips))
    # So that what `economise` replaces is put back.
    monkeypatch.setattr(SmolVLM, "encode", SmolVLM.encode)
    for name in small_model.PROSE:
        monkeypatch.setattr(processing_smolvlm, name, getattr(processing_smolvlm, name))
    small_model.economise(tmp_path / "features")
    torch.testing.assert_close(family.encode(model, clips, {}), plain, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--teacher", "live"], "the study sets teacher itself"),
        (["--replies", "6"], "must be a multiple of --group 4"),
        (["--train", __file__], "give all of --train, --validation and --test"),
    ],
)
def test_wrong_settings_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        study.main(words)


@pytest.mark.exhaustive
def test_a_study_on_a_users_model_and_rows_goes_on_where_it_stopped(tiny, media, tmp_path):
    files = {
        split: write_rows(tmp_path / f"{split}.jsonl", [r2_row(number, video) for number in range(count)])
        for split, video, count in (("train", "short.mp4", 4), ("validation", "other.mp4", 2), ("test", "long.mp4", 3))
    }
    work = tmp_path / "work"
    trainers = flags(video_base_dir=media, max_completion_length=8, bf16=False, dataloader_num_workers=0)
    words = [*TINY_PLAN, *flags(work=work, model_name_or_path=tiny(), **files), *trainers, "--methods", "ema", "grpo"]
    study.main(words)
    results = json.loads((work / "results.json").read_text())
    assert results["questions"] == 3
    assert metrics(work / "search-ema-4e-06")[-1]["eval_rows"] == 2
    assert [point[:2] for point in results["methods"]["grpo"]["runs"][0]["curve"]] == [[0, 0], [1, 2], [2, 4]]
    assert results["methods"]["ema"]["runs"][0]["teacher_at_end"] is not None
    assert Image.open(work / "curves.png").width > 1000

    shutil.rmtree(work / "grpo-seed1")
    study.main(words)
    again = json.loads((work / "results.json").read_text())
    assert again["methods"]["ema"] == results["methods"]["ema"]  # its seconds too, so it did not run again
    assert len(metrics(work / "grpo-seed1")) == 2
    with pytest.raises(UserError, match="was run with another temperature"):
        study.main([*words, "--temperature", "0.5"])


@pytest.mark.exhaustive
def test_sft_learns_from_the_replies_of_the_teacher_with_the_view(tiny, tmp_path, monkeypatch):
    # A random model's broken bytes take three tokens each once they are text.
    with_room = view_study.METHODS["sft_teacher"]._replace(settings={"max_completion_length": 32})
    monkeypatch.setitem(view_study.METHODS, "sft_teacher", with_room)
    brief_ball.write(tmp_path / "data", dict.fromkeys(brief_ball.ROWS, 2))
    trainers = flags(model_name_or_path=tiny("smol"), bf16=False, min_pixels=64, max_pixels=32**2)  # 96 px at most
    view_study.main([*TINY_PLAN, f"--work={tmp_path}", *trainers, "--methods", "view", "sft_teacher"])
    replies = json.loads((tmp_path / "label-sft_teacher/done.json").read_text())["replies"]
    targets = read_lines(tmp_path / "data/sft_teacher-targets.jsonl")
    assert {row["id"]: row["messages"][-1]["content"] for row in targets} == replies
    assert "sft_teacher-targets.jsonl" in (tmp_path / "sft_teacher-seed1/config.yaml").read_text()
    assert list(replies) == ["train-0", "train-1"]
    results = json.loads((tmp_path / "results.json").read_text())
    assert [list(method["runs"][0]["probes"]) for method in results["methods"].values()] == [["Reading"]] * 2


@pytest.mark.parametrize(
    ("reply", "things", "score"),
    [
        ("Two Cups.", ["cup"], 1),
        ("A cupboard", ["cup"], 0),
        ("lamp crab cup", ["cup"], 0),
        ("a crab, a crab, a bird, a cup", ["crab", "lamp", "cup"], 2 / 3),
        ("a cup, a crab", ["crab", "cup"], 1 / 2),
        ("a cup", None, None),
    ],
)
def test_a_reply_must_name_what_was_shown_in_order_and_gains_nothing_by_naming_more(reply, things, score):
    assert photos.score(reply, {"things": things, "kinds": ["crab", "cup", "lamp"]}) == score


@pytest.fixture
def photographs(tmp_path):
    lines = ["image,label,split"]
    for at, (label, split) in enumerate(itertools.product(("cat", "dog", "cup", "bus"), photos.SPLITS)):
        Image.fromarray(np.random.default_rng(at).integers(0, 256, (96, 96, 3), np.uint8)).save(tmp_path / f"{at}.png")
        lines.append(f"{at}.png,{label},{split}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    return tmp_path


def test_clips_keep_to_their_splits_pictures_and_no_training_row_has_a_label(photographs):
    pictures = photos.read_pictures(photographs)
    files = photos.write_clips(photographs / "clips", pictures, "What?")
    for split, file in files.items():
        labels = dict(pictures.get(split, pictures["test"]))
        for row in read_lines(file):
            assert row.get("things") == (None if split == "train" else [labels[path] for path in row["video"]])
            assert set(row["video"]) <= labels.keys()
    shown = [path for row in read_lines(files["test"]) for path in row["video"]]
    assert len(shown) == len(set(shown)) > 0
    assert {name for row in read_lines(files["train"]) for name in row} == {"id", "video", "question"}


def test_frames_that_are_encoded_once_give_the_clips_features(tiny, photographs, monkeypatch):
    family, model = load_family(tiny("smol")), load_model(tiny("smol"), torch.float32, "sdpa")
    clip = Visual(Media("video", tuple(str(photographs / f"{at}.png") for at in range(3))), (64, 64), (0, 1, 2))
    pixels = MediaReader().pixels([clip])
    plain = family.encode(model, [clip], pixels)
    monkeypatch.setattr(SmolVLM, "encode", SmolVLM.encode)  # so that it is put back
    family.cache_features(str(photographs / "features"), 1e9)
    photos.encode_frames_once()
    torch.testing.assert_close(family.encode(model, [clip], pixels), plain, atol=1e-5, rtol=1e-4)


@pytest.mark.exhaustive
def test_the_study_on_photographs_compares_each_method_with_sft(tiny, photographs):
    plan = flags(work=photographs / "work", seeds=1, replies=4, seconds=0.5, max_rates=1, jobs=1, tasks="closed")
    trainers = flags(model_name_or_path=tiny("smol"), bf16=False, min_pixels=64, max_pixels=32**2)
    photo_study.main([str(photographs), *plan, *trainers, "--methods", "sharp", "replies"])
    [results] = json.loads((photographs / "work/results.json").read_text()).values()
    assert [method["margin"] and method["margin"]["rows"] for method in results["methods"].values()] == [4, None]
    assert results["methods"]["sharp"]["runs"][0]["swapped"] is not None
    assert metrics(photographs / "work/closed/sharp-seed1")[-1]["step"] < 100  # the clock ended it
