"""The driving model, its training and its commands."""

import dataclasses
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from support import three_pass
from support.clips import ROOT, write_rows
from support.driving import arc, scene_row, smooth_adaptors, uneven_scenes, write_turn
from support.ranks import SEQUENTIAL, engine, launch
from support.runs import (
    DRIVE_SETTINGS,
    StopAt,
    assert_same_weights,
    deepspeed_command,
    flags,
    largest_change,
    make_trainer,
    metrics,
    run,
    saved_weights,
    skipped,
    train,
    weights,
)
from support.tiny import FAMILIES
from transformers import AutoModelForImageTextToText

from open_r1_video import drive, report
from open_r1_video.data.formats.files import read_lines
from open_r1_video.driving import evaluation, tasks
from open_r1_video.driving.adaptors import QUERIES, AdaptorList
from open_r1_video.driving.geometry import TIMES, straight_ahead
from open_r1_video.driving.model import DrivingModel, Prediction
from open_r1_video.errors import RowError, UserError
from open_r1_video.generation.sampler import BuiltInSampler

DRIVE = str(ROOT / "src/open_r1_video/drive.py")
DESIGNS = {
    "text": {},
    "speed_token": {"speed_as_text": False},
    "base": {"variant": "base"},
    "picture": {"variant": "base", "route_encoder": "picture"},
    "video": {"history_frames": 1, "speed_prior": True, "full_vision": True, "turn_weight": 2.0},
}


def unlike_scenes():
    """Placeholders at the start, in the middle and absent, in different numbers, and frames of unlike sizes."""
    wide = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 160, 3), np.uint8))
    own = "<TARGET_POINT> then at <SPEED> go <TARGET_POINT><TARGET_POINT>"
    return [
        scene_row("plain"),
        scene_row("own", 3.0, -20, image=wide, prompt=own, target_points=arc([4, 9, 30], -20), reply="Gladly."),
        scene_row("one", 12.0, 90, target_points=arc([15], 90)),
    ]


def driving_model(folder, media, output, **settings):
    trainer = make_trainer(folder, unlike_scenes(), media, output, method="drive", **settings)
    model, scenes = DrivingModel(trainer.step.student, trainer.builder), trainer.train_dataset.samples
    asked = [tasks.driving(scene) for scene in scenes]
    if model.speaks:
        scenes = [*scenes, scenes[0], scenes[0]]
        asked += [tasks.instruction(scenes[0], scenes[0].instructions[0], mode) for mode in tasks.MODES]
        asked[-1] = asked[-1]._replace(by_command=True)
    return model, [model.builder.inputs(model.builder.look(s), task) for s, task in zip(scenes, asked, strict=True)]


def all_weights(folder):
    return saved_weights(folder) | load_file(folder / "driving.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("design", ["speed_token", "base", "picture"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_equals_its_unbatched_output_and_gradients_reach_each_encoder(tiny, media, tmp_path, family, design):
    model, rows = driving_model(tiny(family), media, tmp_path, **DESIGNS[design])
    states, together = model(rows)
    alone = [model([row]) for row in rows]
    assert [tuple(each.shape) for each in together] == [(len(rows), 20, 2), (len(rows), 10, 2)]
    for head in (0, 1):
        torch.testing.assert_close(together[head], torch.cat([own[head] for _, own in alone]), atol=2e-5, rtol=1e-4)
    if model.speaks:
        torch.testing.assert_close(states, torch.cat([own for own, _ in alone]), atol=2e-5, rtol=1e-4)
    sum(each.square().sum() for each in together).backward()
    assert all(p.grad.any() for p in model.backbone.adaptors.parameters())
    assert any(p.grad.any() for name, p in model.backbone.named_parameters() if model.family.in_tower(name))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_equals_that_of_the_backbones_own_forward(tiny, media, tmp_path, family):
    """The plain way: the processor's inputs, with a hook that writes values and queries over the embeddings."""
    settings = {"speed_as_text": False, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = make_trainer(tiny(family), unlike_scenes(), media, tmp_path, method="drive", learning_rate=0, **settings)
    with mock.patch.object(trainer.builder, "inputs", wraps=trainer.builder.inputs) as built:
        trainer.train()
    backbone, processor = trainer.step.student.eval(), trainer.family.processor
    language, driving = backbone.adaptors.language, backbone.adaptors.driving
    text, route, speed = [], [], []
    for row in (trainer.builder.inputs(*call.args) for call in built.call_args_list):
        inputs = three_pass.processor_inputs(processor, row.prompt.turns, {row.seen.visual: row.seen.pixels})
        assert inputs["input_ids"][0].tolist() == row.prompt.ids
        values = {
            "<TARGET_POINT>": iter(language.points(row.values["<TARGET_POINT>"])),
            "<SPEED>": iter(language.speed(row.values["<SPEED>"])),
            **{mode: iter(language.modes.weight[at, None]) for at, mode in enumerate(tasks.MODES)},
        }

        def write(module, arguments, embeds, row=row, values=values):
            if embeds.ndim == 3:
                for at, token in enumerate(processor.tokenizer.convert_ids_to_tokens(row.prompt.ids)):
                    embeds[0, at] = next(values[token]) if token in values else embeds[0, at]
                embeds[0, -QUERIES:] = driving.queries.weight

        states = []
        with (
            torch.no_grad(),
            backbone.get_input_embeddings().register_forward_hook(write),
            backbone.lm_head.register_forward_pre_hook(lambda _, given, states=states: states.append(given[0][0])),
        ):
            logits = three_pass.completion_logits(backbone, inputs, row.reply + [0] * QUERIES)[:-QUERIES]
        text.append(F.cross_entropy(logits, torch.tensor(row.reply), reduction="none"))
        steps = driving.route_head(states[0][-30:-10]), driving.speed_head(states[0][-10:])
        for losses, own, true in zip((route, speed), steps, row.task.trajectory, strict=True):
            losses.append(F.smooth_l1_loss(own.cumsum(0), torch.tensor(true).float()).item())
    [line] = metrics(tmp_path)
    expected = {
        "cross_entropy": torch.cat(text).mean().item(),
        "route_loss": np.mean(route),
        "speed_loss": np.mean(speed),
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert line["loss"] == pytest.approx(sum(expected.values()), rel=1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5"])
@torch.no_grad()
def test_queries_read_from_the_cache_equal_a_whole_pass_over_the_reply(tiny, media, tmp_path, family):
    model, rows = driving_model(tiny(family), media, tmp_path, speed_as_text=False)
    replies, sample = {}, BuiltInSampler.__call__

    def recorded(*arguments, **options):
        for reply in sample(*arguments, **options):
            replies[reply.number] = reply.ids
            yield reply

    with mock.patch.object(BuiltInSampler, "__call__", recorded):
        found = model.eval().answer(rows, 15)
    states, whole = model([dataclasses.replace(row, reply=replies[at]) for at, row in enumerate(rows)])
    np.testing.assert_allclose([each.route for each in found], whole.route, atol=1e-4)
    np.testing.assert_allclose([each.waypoints for each in found], whole.waypoints, atol=1e-4)
    greedy = three_pass.log_probs(model.backbone.lm_head(states), model.backbone, 1.0).argmax(-1)
    assert greedy.tolist() == [token for at in range(len(rows)) for token in replies[at]]


@given(st.lists(st.lists(st.booleans(), min_size=7, max_size=7), min_size=1, max_size=4))
def test_joining_moves_padding_out_in_order_and_splitting_undoes_it(masks):
    mask = torch.tensor(masks)
    values = torch.arange(len(masks) * 9.0).view(-1, 9, 1)
    joined = AdaptorList([(values[:, :4], mask[:, :4]), (values[:, 4:7], mask[:, 4:]), (values[:, 7:], None)])
    real = F.pad(mask, (0, 2), value=True)
    for row, length in enumerate(joined.row_lengths):
        assert torch.equal(joined.embeds[row, :length], values[row, real[row]])
    assert torch.equal(torch.cat(joined.split(joined.embeds), 1)[real], values[real])


def test_a_count_that_does_not_match_names_the_row_and_a_labels_placeholder_stays_text(tiny, media, tmp_path):
    model, rows = driving_model(tiny(), media, tmp_path)
    short = dataclasses.replace(rows[1], values={"<TARGET_POINT>": torch.zeros(2, 2)})
    with pytest.raises(RowError, match=r"row 2 \(id own\): the prompt has 3 of <TARGET_POINT>, and 2 values"):
        model([rows[0], short])
    asked = model.builder.inputs(rows[0].seen, tasks.question(rows[0].seen.scene, "<SAFETY><TARGET_POINT>?", "<SPEED>"))
    tokens = model.family.tokenizer.convert_ids_to_tokens(asked.prompt.ids + asked.reply)
    assert [token for token in tokens if token in tasks.TOKENS] == ["<TARGET_POINT>"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "design", "lora"),
    [
        ("qwen3", "speed_token", False),
        ("smol", "base", True),
        pytest.param("intern", "text", True, marks=pytest.mark.exhaustive),
        pytest.param("qwen2", "picture", False, marks=pytest.mark.exhaustive),
    ],
)
def test_a_resumed_run_and_a_reloaded_model_equal_the_first(tiny, media, tmp_path, family, design, lora):
    settings = {"method": "drive", "use_peft": lora, "max_steps": 3, "optim": "adamw_torch", "learning_rate": 1e-3}
    settings |= {"save_strategy": "steps", "save_steps": 1, "lora_dropout": 0.1, **DESIGNS[design]}
    whole = train(tiny(family), unlike_scenes(), media, tmp_path / "whole", **settings)
    train(tiny(family), unlike_scenes(), media, tmp_path / "cut", **settings, extras={"callbacks": [StopAt(1)]})
    resumed = train(tiny(family), unlike_scenes(), media, tmp_path / "cut", **settings, resume="auto")
    assert_same_weights(weights(resumed.model), weights(whole.model))

    whole.save_model()
    scenes = whole.train_dataset.samples
    expected = DrivingModel(whole.step.student.eval(), whole.builder).predict(scenes)
    for folder in (tmp_path / "whole", tmp_path / "whole/checkpoint-3"):
        for found, wanted in zip(DrivingModel.from_pretrained(folder).predict(scenes), expected, strict=True):
            assert found.text == wanted.text
            np.testing.assert_allclose(found.waypoints, wanted.waypoints, atol=1e-4)
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path / "whole", output_loading_info=True)[1]
    assert not any(loaded.values())

    further = make_trainer(str(tmp_path / "whole"), unlike_scenes(), media, tmp_path / "further", **settings)
    assert_same_weights(weights(further.step.student.adaptors), weights(whole.step.student.adaptors))
    other = {**settings, "speed_as_text": design == "speed_token"}
    with pytest.raises(UserError, match="was trained with --speed_as_text"):
        make_trainer(str(tmp_path / "whole"), unlike_scenes(), media, tmp_path / "other", **other)


def test_scores_follow_the_words_and_the_waypoints(tiny, media, tmp_path):
    model, rows = driving_model(tiny(), media, tmp_path)
    scene = rows[0].seen.scene
    other = dataclasses.replace(scene, target_points=np.ones((2, 2)))
    trials = evaluation.Trials([scene, other], model.builder, False, False, 0)[0]
    assert trials[1].values["<TARGET_POINT>"].tolist() == [[1, 1], [1, 1]]
    right = [Prediction(row.task.reply, *row.task.trajectory) for row in trials]
    rates = ("question_accuracy", "instruction_followed_rate", "safe_followed_rate", "unsafe_refused_rate")

    def summary(found):
        return evaluation.summarise([evaluation.score(trials, found)])

    perfect = summary(right)
    assert [perfect[name] for name in (*rates, "ade", "route_fde")] == [1, 1, 1, 1, 0, 0]
    gaps = np.linalg.norm(straight_ahead(8 * TIMES) - arc(8 * TIMES, 40), axis=1)
    assert [perfect["ade_constant_velocity"], perfect["fde_constant_velocity"]] == pytest.approx(
        [gaps.mean(), gaps[-1]]
    )
    silent = summary([each._replace(text="Waypoints:", waypoints=each.waypoints + np.array([3, 4])) for each in right])
    assert [silent[name] for name in (*rates, "ade")] == pytest.approx([0, 0, 0, 0, 5])
    swerving = summary([each._replace(waypoints=scene.instructions[0].trajectory.waypoints) for each in right])
    assert [swerving[name] for name in rates] == [1, 0.5, 0, 0]


@pytest.mark.slow
def test_train_evaluate_and_predict_as_commands(tiny, media, tmp_path, capsys):
    for name, radius in (("left", -30), ("right", 30)):
        write_turn(tmp_path / "set/data" / name, radius, frames=27)
    (tmp_path / "set/data/left/rgb/0011.jpg").write_bytes(b"no picture")
    for name, radius in (("left", -31), ("right", 31)):
        write_turn(tmp_path / "held/data" / name, radius, frames=27)
    (tmp_path / "held/data/left/rgb/0011.jpg").write_bytes(b"no picture")
    folder, data = tmp_path / "run", {"data_dir": tmp_path / "held"}
    settings = {**DRIVE_SETTINGS, "data_dir": tmp_path / "set", "eval_data_dir": tmp_path / "held"}
    settings |= {"eval_steps": 2, "save_strategy": "steps"}
    drive.main(["train", *flags(model_name_or_path=tiny(), output_dir=folder, **settings)])
    assert [line["id"] for line in skipped(folder)] == ["data/left/0011"]
    errors = {line["step"]: line["eval_ade"] for line in metrics(folder) if "eval_ade" in line}
    assert errors[4] < errors[0]
    assert (folder / "best_checkpoint").resolve().name == f"checkpoint-{min(errors, key=errors.get)}"
    report.main([str(folder)])
    assert "Waypoint" in (folder / "report.html").read_text()

    evaluation = ["evaluate", *flags(model_name_or_path=folder, max_new_tokens=6, num_workers=0, **data)]
    with pytest.raises(UserError, match="no score, as 1 rows were skipped"):
        drive.main(evaluation)
    assert sorted(path.name for path in (folder / "evaluate").iterdir()) == ["predictions.jsonl", "skipped.jsonl"]
    drive.main([*evaluation, "--allow_partial"])
    result = json.loads((folder / "evaluate/result.json").read_text())
    assert (result["rows"], result["skipped_rows"], result["partial"]) == (7, 1, ["1 rows were skipped"])
    assert result["ade"] == pytest.approx(errors[4], abs=1e-4)
    drive.main([*evaluation, f"--data_dir={shutil.copytree(tmp_path / 'set/data/right', tmp_path / 'copy/a')}"])
    assert json.loads((folder / "evaluate/kept-1/result.json").read_text()) == result
    assert {"ade", "trained_ade"} & json.loads((folder / "evaluate/result.json").read_text()).keys() == {"trained_ade"}

    rows = write_rows(tmp_path / "new.jsonl", [{"image": str(media / "still.png"), "speed": 4, "command": "go left"}])
    for option in ({"use_cot": True}, {"question": "Wet?"}, {"instruction": "Stop."}):
        drive.main(["predict", *flags(model_name_or_path=folder, jsonl_path=rows, num_workers=0, **option)])
        [line] = read_lines(folder / "predict/predictions.jsonl")
        assert np.shape(line["waypoints"]) == (10, 2)
        assert (213, 94, 0) in {
            colour for _, colour in Image.open(folder / "predict" / line["picture"]).getcolors(2**20)
        }
    assert len(list((folder / "predict").rglob("*.png"))) == 3
    with pytest.raises(UserError, match=r"new\.jsonl, line 1 .* no `waypoints`"):
        drive.main(["evaluate", *flags(model_name_or_path=folder, jsonl_path=rows)])
    with pytest.raises(UserError, match="is not a driving model"):
        drive.main(["evaluate", *flags(model_name_or_path=tiny(), **data)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "design", "lora"),
    [
        ("zero3", "video", True),
        pytest.param("zero3", "speed_token", False, marks=pytest.mark.exhaustive),
        pytest.param("zero3", "picture", True, marks=pytest.mark.exhaustive),
        pytest.param("zero2", "text", True, marks=pytest.mark.exhaustive),
        pytest.param("ddp", "base", False, marks=pytest.mark.exhaustive),
        pytest.param("ddp", "video", True, marks=pytest.mark.exhaustive),
    ],
)
def test_two_ranks_give_one_processs_result(tiny, media, tmp_path, name, design, lora):
    folder, case = tmp_path / "run", {"method": "drive", "use_peft": lora, "deepspeed": engine(name), **DESIGNS[design]}
    resumed = {"model": tiny(), "media": media, "stop_at": 1, "save_strategy": "steps", "save_steps": 1}
    launch({folder: {**case, **resumed, "smooth": True}})
    with smooth_adaptors():
        alone = train(tiny(), uneven_scenes(), media, folder / "alone", **{**case, **SEQUENTIAL, "deepspeed": None})
    alone.save_model()
    assert largest_change(saved_weights(tiny()), all_weights(folder)) > 1e-4
    assert_same_weights(all_weights(folder), all_weights(folder / "alone"), 2e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_command_runs_under_deepspeed_in_bf16_and_logs_to_swanlab(tiny, media, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [scene_row(number, episode=number % 3 + 1) for number in range(9)])
    paths = {"model_name_or_path": tiny("intern"), "jsonl_path": rows, "image_base_dir": media, "output_dir": tmp_path}
    settings = {**DRIVE_SETTINGS, "bf16": True, "report_to": "swanlab", "eval_ratio": 0.3, "use_peft": True}
    command = [*deepspeed_command(), DRIVE, "train", *flags(**paths, **settings, deepspeed=engine("zero3"))]
    run(command, {"SWANLAB_MODE": "offline"})
    assert np.isfinite(metrics(tmp_path)[-1]["eval_ade"])
    assert any(b"speed_loss" in path.read_bytes() for path in (tmp_path / "swanlog").rglob("*.swanlab"))
