"""A teacher that looks at the video in its own way."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.clips import r2_row, time_shown
from support.runs import assert_same_weights, largest_change, make_trainer, metrics, train, weights
from support.tiny import ALL_FAMILIES
from trainer.test_oracle import check_against_oracle

from open_r1_video.data.evidence import read_evidence
from open_r1_video.data.media import decoder
from open_r1_video.errors import UserError
from open_r1_video.models.qwen import Qwen2VL
from open_r1_video.teacher.view import _shares
from open_r1_video.trainer import GRPOConfig, SDPOConfig, SDPOTrainer
from open_r1_video.trainer.teacher_context_builder import TeacherContextBuilder, TeacherContextConfig

BOX = [0.25, 0, 0.75, 0.5]
CHEAP = {"max_frames": 2, "max_pixels": 32 * 64, "min_pixels": 32 * 32}
EVIDENCE = {"teacher_video": "evidence"}


def row(name="row", video="clock.mp4", **fields):
    return {"id": name, "video": video, "question": "What happens?", **fields}


@pytest.fixture(scope="module")
def family(tiny):
    from open_r1_video.models.loading import load_family

    return load_family(tiny())


@pytest.fixture
def build(family, media, tmp_path):
    """Rows to examples, as a run would, with no weights."""

    def examples(*rows, **settings):
        args = SDPOConfig(output_dir=str(tmp_path), use_cpu=True, report_to="none", video_base_dir=media, **settings)
        data, _ = SDPOTrainer.load_data(args, list(rows))
        builder = SDPOTrainer.make_builder(args, family)
        examples.warnings = " ".join([*data.warnings, *builder.check_rows(data.samples)])
        return [builder(sample) for sample in data.samples]

    return examples


def times(example):
    return [time for visual in example.teacher.visuals for time in visual.times]


def test_the_teacher_sees_only_the_spans_on_the_whole_videos_clock(build, family):
    [example] = build(row(temporal_grounding=[[7, 9], [2, 3]]), **EVIDENCE, teacher_fps=4)
    assert [(v.times[0], v.times[-1], len(v.times)) for v in example.teacher.visuals] == [(2, 3, 4), (7, 9, 8)]
    shown = [time_shown(frame) for visual in example.teacher.visuals for frame in example.pixels[visual]]
    assert shown == pytest.approx(times(example), abs=0.15)
    assert "<8.8 seconds>" in family.tokenizer.decode(example.teacher.ids).replace("8.9", "8.8")
    assert example.student.visuals[0].times[-1] > 9.8


@pytest.mark.parametrize("frames", [1, 2, 5, 12])
def test_spans_share_the_teachers_budget(build, frames):
    spans = [[0, 1], [2, 6], [7, 8], [9, 9.5]]
    budget = {"teacher_max_frames": frames, "max_video_tokens": 24, "min_pixels": 32 * 32}
    [example] = build(row(video="clock.mp4", temporal_grounding=spans), **EVIDENCE, **budget)
    assert len(times(example)) == max(frames // 2 * 2, 1)
    assert sum(math.ceil(len(v.frames) / 2) * math.prod(v.size) for v in example.teacher.visuals) <= 24 * 32 * 32
    assert all(any(start <= time <= end for start, end in spans) for time in times(example))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 60))
def test_shares_spend_the_budget_and_leave_no_span_out_while_it_lasts(wanted, total):
    shares = _shares(wanted, total)
    assert sum(shares) == min(total, sum(wanted))
    assert all(share <= own for share, own in zip(shares, wanted, strict=True))
    assert sum(map(bool, shares)) == min(total, len(wanted))


def test_a_box_shows_those_pixels_of_an_image_or_a_video(build, media, tmp_path):
    picture = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    Image.fromarray(picture).save(tmp_path / "picture.png")
    rows = (
        {"image": str(tmp_path / "picture.png"), "question": "What?", "evidence_box": BOX},
        row(video="long.mp4", evidence_box=[0.5, 0, 1, 2 / 3]),
    )
    still, clip = build(*rows, **EVIDENCE, min_pixels=32 * 32)
    assert np.array_equal(still.pixels[still.teacher.visuals[0]][0], picture[:64, 32:96])
    whole, part = (clip.pixels[prompt.visuals[0]] for prompt in (clip.student, clip.teacher))
    assert np.array_equal(part, whole[:, :64, 64:])


def test_a_video_is_opened_once_and_a_shared_frame_is_decoded_once(family, media, build, monkeypatch):
    [example] = build(row(video="long.mp4"), **CHEAP, teacher_max_pixels=96 * 128)
    calls, call = [], decoder._call
    monkeypatch.setattr(decoder, "_call", lambda *given: calls.append(given[2].__name__) or call(*given))
    monkeypatch.setattr("open_r1_video.teacher.prompts.check_view", lambda *given: [])
    build(row(video="long.mp4"), **CHEAP, teacher_max_pixels=96 * 128)
    assert calls == ["index_video", "read_frames"]  # which decodes each frame once, whatever its sizes
    assert example.teacher.visuals[0].frames == example.student.visuals[0].frames
    assert example.teacher.visuals[0].size == (96, 128) != example.student.visuals[0].size


@pytest.mark.parametrize(
    "family_name",
    [name if name == "qwen3" else pytest.param(name, marks=pytest.mark.exhaustive) for name in ALL_FAMILIES],
)
def test_flags_train_as_the_same_view_written_by_hand(tiny, media, tmp_path, family_name):
    item = {"type": "video", "video_start": 2, "video_end": 5, "max_frames": 4, "crop": BOX}
    asked = {"video": "long.mp4", "prompt": "What happens?"}
    by_hand = {**asked, "teacher_prompt": [{"role": "user", "content": [item, "What happens?"]}]}
    annotated = {**asked, "temporal_grounding": [[2, 5]], "evidence_box": BOX}
    model = tiny(family_name)
    before = weights(make_trainer(model, [by_hand], media, tmp_path / "none").model)
    plain = train(model, [by_hand], media, tmp_path / "hand", max_frames=2, teacher_temperature=0.3)
    flagged = train(model, [annotated], media, tmp_path / "flags", max_frames=2, teacher_max_frames=4, **EVIDENCE)
    assert largest_change(before, weights(plain.model)) > 1e-4
    assert_same_weights(weights(flagged.model), weights(plain.model), 0)


@pytest.mark.parametrize(
    ("family_name", "teacher"),
    [
        pytest.param(
            name, teacher, marks=pytest.mark.slow if (name, teacher) == ("qwen3", "live") else pytest.mark.exhaustive
        )
        for name in ALL_FAMILIES
        for teacher in ("live", "ema", "frozen")
    ],
)
def test_a_view_with_every_section_equals_the_oracle(tiny, media, tmp_path, monkeypatch, family_name, teacher):
    rows = [
        r2_row("sections", "long.mp4", evidence_box=BOX),
        row("two spans", "long.mp4", temporal_grounding=[[1, 2], [5, 7]]),
        row("no evidence", "other.mp4"),
        {"id": "image", "prompt": "What is this?", "image": "still.png", "evidence_box": BOX},
        {"id": "text", "prompt": "What is 2 + 2?", "teacher_context": "It is 4."},
        row("prebuilt", "short.mp4", temporal_grounding=[[1, 2]], teacher_context="Look closely."),
    ]
    monkeypatch.setattr("trainer.test_oracle.unlike_rows", lambda: rows)
    view = {**EVIDENCE, "max_frames": 2, "teacher_max_frames": 6}
    check_against_oracle(tiny(family_name), media, tmp_path, 2, teacher=teacher, learning_rate=0.1, **view)


def test_grpo_uses_the_view_and_refuses_it_without_a_teacher(tiny, media, tmp_path):
    settings = {"num_generations": 2, "reward_funcs": ["format"], "distillation_weight": 1.0, **EVIDENCE}
    train(tiny(), [row(temporal_grounding=[[2, 3]])], media, tmp_path, method="grpo", **settings)
    [line] = metrics(tmp_path)
    assert line["js_divergence"] > 1e-4 and line["teacher_prompt_length"] < line["prompt_length"]
    with pytest.raises(UserError, match="--distillation_weight"):
        GRPOConfig(use_cpu=True, teacher_fps=2)


def test_bad_evidence_is_named_by_row_and_the_rest_is_used(tiny, media, tmp_path, capfd):
    rows = [
        row("late", temporal_grounding=[[8, 14]]),
        row("past", temporal_grounding=[[11, 14]]),
        row("reversed", temporal_grounding=[[5, 4], [1, 2]]),
        row("pixels", temporal_grounding={"00:01-00:02": ""}, evidence_box=[10, 10, 50, 50]),
        row("bare"),
    ]
    trainer = train(tiny(), rows, media, tmp_path, per_device_train_batch_size=5, **EVIDENCE)
    said = capfd.readouterr().err
    assert "(id late): its evidence at 8 to 14 s is clamped to the video, which runs from 0 to 10 s" in said
    assert "(id past): its evidence at 11 to 14 s lies outside the video" in said
    assert "(id reversed): in `temporal_grounding`, [5, 4] ends before it starts" in said
    assert "(id pixels): `evidence_box` [10, 10, 50, 50] lies outside 0 to 1" in said
    assert "1 of 5 rows have no evidence" in said and "1 of 5 rows give the teacher no context" in said
    seen = [times(trainer.builder(sample)) for sample in trainer.train_dataset.samples]
    assert [(own[0], round(own[-1])) for own in seen] == [(8, 10), (0, 10), (1, 2), (1, 2), (0, 10)]
    [line] = metrics(tmp_path)
    counts = {"evidence_clamped": 1, "evidence_unused": 1, "rows_without_evidence": 2, "rows_without_context": 2}
    assert {name: line[name] for name in counts} == counts


@pytest.mark.parametrize(
    "grounding",
    [
        [2, 7.5],
        [[2, 7.5]],
        "[[2, 7.5]]",
        "2-7.5",
        "2, 7.5",
        "2 7.5",
        ["00:02-00:07.5"],
        [["2", "7.5"]],
        [{"start": 2, "end": 7.5}],
        {"00:02-00:07.5": "A door opens.", "00:09": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("box", [[0.1, 0, 0.5, 1], "[0.1, 0, 0.5, 1]", "(0.1 0 0.5 1)", "0,1; 0; 0,5; 1"], ids=str)
def test_evidence_reads_as_people_write_it(grounding, box):
    assert read_evidence(grounding, box) == (((2, 7.5),), (0.1, 0, 0.5, 1), ())


@given(
    *[
        st.recursive(
            st.none() | st.booleans() | st.floats() | st.integers() | st.text("0123456789.,-:[] e", max_size=12),
            lambda inner: (
                st.lists(inner, max_size=4) | st.dictionaries(st.text("012:-", max_size=5), inner, max_size=2)
            ),
            max_leaves=8,
        )
    ]
    * 2
)
def test_any_evidence_is_usable_or_named(grounding, box):
    evidence = read_evidence(grounding, box)
    assert all(0 <= start <= end for start, end in evidence.spans)
    assert not evidence.box or 0 <= evidence.box[0] < evidence.box[2] <= 1


def test_a_moment_is_widened_and_spans_that_touch_are_one(build):
    [example] = build(row(temporal_grounding={"00:05": "A flash.", "00:05.5-00:07": "Smoke."}), **EVIDENCE)
    [visual] = example.teacher.visuals
    assert (visual.times[0], visual.times[-1]) == (4, 7)


def test_evidence_stays_inside_the_rows_own_clip(build):
    [example] = build(row(start=3, end=8, temporal_grounding=[[1, 4]]), **EVIDENCE)
    assert (times(example)[0], times(example)[-1]) == (3, 4)
    assert "clamped" in example.view_notes["evidence_clamped"]


def test_a_grounding_rows_answer_is_evidence_only_on_request(build):
    asked = {"video": "clock.mp4", "question": "When does it open?", "answer": [2, 4], "problem_type": "grounding"}
    with pytest.raises(UserError, match="--grounding_as_evidence true"):
        build(asked, **EVIDENCE)
    [example] = build(asked, **EVIDENCE, grounding_as_evidence=True)
    assert (times(example)[0], times(example)[-1]) == (2, 4)


@pytest.mark.parametrize(
    ("given_row", "settings", "message"),
    [
        (row(), EVIDENCE, "--teacher_video evidence changes no row: no row has usable spans"),
        (row(temporal_grounding=[[20, 30]]), EVIDENCE, "--teacher_video evidence changes no row"),
        ({"image": "still.png", "question": "What?"}, {"teacher_fps": 2}, "no row has media that it applies to"),
        (row(), {"teacher_fps": 1}, "--teacher_fps 1 changes no row"),
        (row(), {"teacher_fps": 2, "teacher_max_frames": 64}, "--teacher_max_frames 64 changes no row"),
        (row(), {"teacher_max_pixels": 10**6}, "the picture's own size"),
        (row(), {"teacher_max_video_tokens": 4096}, "--teacher_max_video_tokens 4096 changes no row"),
    ],
)
def test_a_flag_that_changes_no_row_is_refused(build, given_row, settings, message):
    with pytest.raises(UserError, match=message):
        build(given_row, **settings)


def test_the_plain_context_builder_refuses_a_view():
    with pytest.raises(UserError, match="only a trainer can apply it"):
        TeacherContextBuilder(TeacherContextConfig(teacher_fps=2))


def test_a_view_that_the_limit_takes_away_is_counted(build):
    settings = {"fps": 0.5, "min_pixels": 96 * 128, "teacher_fps": 4}
    [whole] = build(row(video="long.mp4"), **settings)
    [roomy] = build(row(video="long.mp4"), **settings, max_prompt_length=len(whole.student.ids) + 60)
    [tight] = build(row(video="long.mp4"), **settings, max_prompt_length=len(whole.student.ids))
    assert roomy.context_truncated and not roomy.view_notes
    assert "no more than the student's" in tight.view_notes["views_shrunk"]
    assert tight.teacher == tight.student


@pytest.fixture
def encoded(monkeypatch):
    """How many visuals each call of the tower took."""
    encoded, encode = [], Qwen2VL.encode

    def counted(self, model, visuals, pixels):
        encoded.append(len(visuals))
        return encode(self, model, visuals, pixels)

    monkeypatch.setattr(Qwen2VL, "encode", counted)
    return encoded


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_the_other_methods_use_the_feature_cache_too(method, encoded, tiny, media, tmp_path):
    settings = {"method": method, "num_train_epochs": 2, "per_device_train_batch_size": 6, "learning_rate": 0.05}
    rows = [r2_row("a"), r2_row("b", "long.mp4"), {"question": "What is 2 + 2?", "answer": "4"}]
    plain = weights(train(tiny(), rows, media, tmp_path / "plain", **settings).model)
    assert encoded == [2, 2]
    cached = train(tiny(), rows, media, tmp_path / "cached", **settings, feature_cache_dir=str(tmp_path / "features"))
    assert encoded == [2, 2, 2]
    assert_same_weights(weights(cached.model), plain)


def test_cached_features_give_the_same_run_and_the_tower_runs_once_for_each_view(encoded, tiny, media, tmp_path):
    rows = [row("a", "long.mp4"), row("b", "short.mp4")]
    settings = {**CHEAP, "teacher_max_frames": 4, "num_train_epochs": 2, "teacher": "frozen"}
    plain = weights(train(tiny(), rows, media, tmp_path / "plain", **settings).model)
    assert encoded == [2] * 4  # a call for the students' views and one for the teachers', in each epoch
    settings["feature_cache_dir"] = str(tmp_path / "features")
    for name, model, calls in (("first", tiny(), 2), ("again", tiny(), 0), ("other tower", tiny(seed=5), 2)):
        encoded.clear()
        trainer = train(model, rows, media, tmp_path / name, **settings)
        assert len(encoded) == calls
        if model == tiny():
            assert_same_weights(weights(trainer.model), plain)
    with pytest.raises(UserError, match="needs --freeze_vision true"):
        make_trainer(tiny(), rows, media, tmp_path / "refused", **settings, freeze_vision=False)


def test_the_feature_cache_keeps_to_its_size_and_survives_a_damaged_file(tiny, family, tmp_path):
    from open_r1_video.models.feature_cache import FeatureCache
    from open_r1_video.models.loading import load_model

    model, cache = load_model(tiny(), torch.float32, "sdpa"), FeatureCache(str(tmp_path), 10_000, family.in_tower, "")
    calls = Counter()

    def features(level):
        visual = type("Shown", (), {"kind": "image"})()
        pixels = {visual: np.full((1, 2, 2, 3), level, np.uint8)}
        encode = lambda missing: {each: torch.full((1000,), float(calls.update([level]) or level)) for each in missing}  # noqa: E731
        return cache.features(model, pixels, encode)[visual][0].item()

    assert [features(level) for level in (1, 2, 3, 3)] == [1, 2, 3, 3] and calls[3] == 1
    files = list(tmp_path.glob("*.features"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:2000])
    assert features(3) == 3 and calls[3] == 2
