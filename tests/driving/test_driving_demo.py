"""The simulator's episodes, the follower, and the demo."""

import json
import sys

import numpy as np
import pytest
from PIL import Image
from support.runs import run

from open_r1_video.driving.data import load_scenes
from open_r1_video.driving.geometry import TIMES, resample_route, straight_ahead
from open_r1_video.driving.model import Prediction
from open_r1_video.driving.simulation import labels
from open_r1_video.driving.simulation.closed_loop import drive
from open_r1_video.driving.simulation.recording import record_episode
from open_r1_video.driving.simulation.world import World


@pytest.mark.slow
def test_recorded_labels_agree_with_what_the_expert_then_does(tmp_path):
    for seed in (0, 1, 2):
        record_episode(tmp_path, seed, 70)
    scenes, said = [frame.read() for frame in load_scenes(tmp_path, None).samples], set()
    for scene in scenes:
        assert np.linalg.norm(scene.expert.waypoints[0]) == pytest.approx(scene.speed / 4, abs=0.2)
        for side, sign in (("left", -1), ("right", 1)):
            if f"bend to the {side}" in scene.commentary:
                assert sign * scene.target_points[1, 1] > 0
                said.add(side)
    assert said == {"left", "right"}
    assert {scene.command for scene in scenes} > {"follow the lane"}
    assert {each.safe for scene in scenes for each in scene.instructions} == {True, False}


def test_leaving_the_road_and_running_into_a_vehicle_are_unsafe():
    world = World(0, 40)
    ahead = world.road.vehicles[1]
    del world.road.vehicles[1:]
    world.goal_lane, world.ego.speed, world.ego.position = 0, 8.0, world.track.place(15, -4)

    def safe():
        return [labels.instruction(world, text)["safe"] for text in labels.INSTRUCTIONS]

    assert safe() == [True, True, False, True]
    ahead.position, ahead.speed = world.track.place(30, -4), 6.0
    ahead.on_state_update()
    world.road.vehicles.append(ahead)
    assert safe() == [True, False, False, True]


@pytest.mark.slow
def test_the_follower_keeps_to_good_waypoints_and_bad_ones_leave_the_road():
    def slowly(route):
        return lambda scenes: [Prediction("", route(scene), straight_ahead(3 * TIMES)) for scene in scenes]

    good = drive(slowly(lambda scene: resample_route(scene.target_points)), [1], 120)
    assert (good["collisions"], good["off_road"]) == (0, 0)
    assert good["distance"] == pytest.approx(90, rel=0.15)
    assert drive(slowly(lambda scene: straight_ahead(np.arange(20))), [1], 120)["off_road"] == 1


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_demo_runs_from_end_to_end(tmp_path):
    small = ["--episodes=2", "--test_episodes=1", "--frames=26", "--max_steps=2"]
    run([sys.executable, "src/open_r1_video/drive.py", "demo", "--output_dir", tmp_path, *small])
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["ade"] > result["ade_constant_velocity"] > 0
    assert result["closed_loop"]["expert"]["distance"] > 10
    assert Image.open(tmp_path / "drive.gif").n_frames > 1


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_the_demo_halves_the_baselines_error_and_needs_its_target_points(tmp_path):
    run(["bash", "scripts/demo_drive.sh", "--output_dir", tmp_path], timeout=3500)
    result = json.loads((tmp_path / "result.json").read_text())
    assert 2 * result["ade"] <= result["ade_constant_velocity"]
    assert result["ade_shuffled_targets"] >= 1.5 * result["ade"]
