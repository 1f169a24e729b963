"""Earlier frames, the crop, the speed prior, the losses' weights, and a tower that trains in full beside LoRA."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from support import three_pass
from support.driving import scene_row
from support.runs import StopAt, assert_same_weights, make_trainer, metrics, train, weights
from support.tiny import FAMILIES

from open_r1_video.driving import tasks
from open_r1_video.driving.design import Design
from open_r1_video.driving.geometry import TIMES, straight_ahead
from open_r1_video.driving.inputs import InputBuilder
from open_r1_video.driving.model import DrivingModel
from open_r1_video.errors import RowError, UserError
from open_r1_video.models.hidden import Tokens


def grey(shade):
    return Image.new("RGB", (96, 64), (shade,) * 3)


def filmed(name, shades=(10, 20, 30, 40), **changes):
    return scene_row(name, image=grey(50), earlier_images=[s and grey(s) for s in shades], **changes)


def model_and_scenes(folder, rows, media, output, **settings):
    trainer = make_trainer(folder, rows, media, output, method="drive", **settings)
    return DrivingModel(trainer.step.student.eval(), trainer.builder), trainer.train_dataset.samples


def test_the_frames_that_are_shown_and_the_rows_that_lack_them(tiny, media, tmp_path):
    rows = [filmed(0), filmed(1, (30,)), filmed(2, ()), filmed(3, (10, 20, None, 40)), scene_row(4)]
    model, scenes = model_and_scenes(tiny(), rows, media, tmp_path, history_frames=2, history_stride=2)
    seen = [model.builder.look(scene) for scene in scenes[:3]]
    assert [each.pixels[:, 0, 0, 0].tolist() for each in seen] == [[10, 30, 50], [30, 30, 50], [50, 50, 50]]
    assert seen[0].visual.times == (0, 0.5, 1)
    with pytest.raises(RowError, match=r"the frame of 0\.5 s ago, which `earlier_images` omits"):
        model.builder.look(scenes[3])
    with pytest.raises(RowError, match="has no `earlier_images`"):
        model.builder.look(scenes[4])


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_earlier_frames_are_the_processors_video_and_move_the_waypoints(tiny, media, tmp_path, family):
    rows = [filmed(0), filmed(1, (200, 20, 30, 40)), filmed(2, (10, 200, 30, 40))]
    model, scenes = model_and_scenes(tiny(family), rows, media, tmp_path, history_frames=1)
    rows = [model.builder.inputs(model.builder.look(scene), tasks.driving(scene)) for scene in scenes]
    for row in rows:  # the later ones come from the caches
        plain = three_pass.processor_inputs(model.family.processor, row.prompt.turns, dict([row.seen[1:]]))
        assert plain["input_ids"][0].tolist() == row.prompt.ids
        cached, made = (
            model.builder.tokens(row.prompt, model.backbone),
            Tokens.of(row.prompt, model.backbone, model.family),
        )
        assert (cached.positions.tolist(), cached.visuals) == (made.positions.tolist(), made.visuals)
    first, other_past, unseen_change = model(rows)[1].waypoints
    torch.testing.assert_close(first, unseen_change, atol=1e-6, rtol=0)
    assert (first - other_past).abs().max() > 1e-5


def test_the_crop_takes_the_bottom_of_every_frame(tiny, media, tmp_path):
    bonnet = grey(0)
    bonnet.paste("white", (0, 45, 96, 64))
    row = scene_row(0, image=bonnet, earlier_images=[bonnet])
    model, [scene] = model_and_scenes(tiny(), [row], media, tmp_path)
    for frames in (0, 1):
        builders = (Design(history_frames=frames, crop_bottom=share) for share in (0, 0.25, 0.3))
        seen = [InputBuilder(model.family, design, model.builder.config).look(scene) for design in builders]
        assert [each.pixels.any(axis=(1, 2, 3)).tolist() for each in seen] == [
            [white] * (frames + 1) for white in (True, True, False)
        ]


def test_the_speed_prior_adds_coasting_to_what_the_head_says(tiny, media, tmp_path):
    rows = [scene_row(0, 3.0), scene_row(1, 11.0)]
    plain, scenes = model_and_scenes(tiny(), rows, media, tmp_path)
    builder = InputBuilder(plain.family, Design(speed_prior=True), plain.builder.config)
    inputs = [builder.inputs(builder.look(scene), tasks.driving(scene)) for scene in scenes]
    prior, coasting = DrivingModel(plain.backbone, builder), [straight_ahead(speed * TIMES) for speed in (3, 11)]
    np.testing.assert_allclose((prior(inputs)[1].waypoints - plain(inputs)[1].waypoints).detach(), coasting, atol=1e-5)
    answers = zip(prior.answer(inputs, 2), plain.answer(inputs, 2), strict=True)
    np.testing.assert_allclose([one.waypoints - other.waypoints for one, other in answers], coasting, atol=1e-5)


def test_the_waypoints_weight_and_the_share_of_safety(tiny, media, tmp_path):
    trainer = train(tiny(), [scene_row(0)], media, tmp_path, method="drive", waypoint_loss_weight=2)
    [line] = metrics(tmp_path)
    assert line["loss"] == pytest.approx(
        line["cross_entropy"] + 2 * (line["route_loss"] + line["speed_loss"]), rel=1e-4
    )
    mix, rng = tasks.Mix(instruction_ratio=1, safety_ratio=0.85), np.random.default_rng(0)
    modes = [mix.draw(trainer.train_dataset[0], rng).mode for _ in range(2000)]
    assert modes.count(tasks.SAFETY) / 2000 == pytest.approx(0.85, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"history_frames": 3}, "may be 10 frames at most"),
        ({"history_frames": 1, "variant": "base"}, "--history_frames needs --variant language"),
        ({"crop_bottom": 1.0}, "--crop_bottom must be at least 0 and below 1"),
        ({"turn_weight": 0}, "--turn_weight must be a number above 0"),
        ({"full_vision": True, "freeze_vision": True}, "only one of --full_vision and --freeze_vision"),
        ({"feature_cache_dir": "features", "freeze_vision": True}, "--feature_cache_dir does not apply to Driving"),
        ({"video_dir": ".", "prompts_path": __file__}, "--video_dir does not apply to Driving"),
        ({"frame_cache_dir": "frames"}, "--frame_cache_dir does not apply to Driving"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(media, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        make_trainer("no model", [scene_row(0)], media, tmp_path, method="drive", **settings)


@pytest.mark.slow
def test_a_tower_trains_in_full_beside_lora_and_comes_back_from_a_checkpoint(tiny, media, tmp_path):
    design = {"history_frames": 1, "crop_bottom": 0.3, "speed_prior": True, "detailed_commands": True}
    settings = {"method": "drive", "use_peft": True, "full_vision": True, "max_steps": 2, **design}
    settings |= {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
    rows, folder = [filmed(0), filmed(1, (90, 80, 70, 60), speed=3.0)], tmp_path / "whole"
    whole = make_trainer(tiny(), rows, media, folder, **settings)
    before = weights(whole.step.student)
    whole.train()
    whole.save_model()
    moved = {name for name, now in weights(whole.step.student).items() if not torch.equal(now, before[name])}
    tower = {name for name in before if whole.family.in_tower(name)}
    assert {name for name in tower if "deepstack" not in name} <= moved  # its last level feeds no layer
    assert not any("lora_" in name for name in tower)
    assert {"lora_" in name for name in moved - tower if not name.startswith("adaptors")} == {True}

    train(tiny(), rows, media, tmp_path / "cut", **settings, extras={"callbacks": [StopAt(1)]})
    resumed = train(tiny(), rows, media, tmp_path / "cut", **settings, resume="auto")
    assert_same_weights(weights(resumed.model), weights(whole.model))

    def waypoints(model):
        scene = whole.train_dataset[0]
        return model([model.builder.inputs(model.builder.look(scene), tasks.driving(scene))])[1].waypoints

    for saved in (folder, folder / "checkpoint-2"):
        loaded = DrivingModel.from_pretrained(saved)
        assert loaded.builder.design == dataclasses.replace(Design(), **design)
        expected = waypoints(DrivingModel(whole.step.student.eval(), whole.builder))
        torch.testing.assert_close(waypoints(loaded), expected, atol=1e-4, rtol=0)
