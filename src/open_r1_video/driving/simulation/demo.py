"""Train a small driving model from scratch in highway-env, by imitation and DAgger, evaluate it, and let it drive."""

import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from open_r1_video import cli, outputs
from open_r1_video.driving.config import DrivingConfig
from open_r1_video.driving.design import Design
from open_r1_video.driving.simulation.stages import FILM, RESULT_FILE, Stages
from open_r1_video.errors import UserError, require_at_least
from open_r1_video.flags import Parser
from open_r1_video.settings.fields import setting

TRAINING = {
    "per_device_train_batch_size": 48,
    "learning_rate": 2.5e-3,
    "adam_beta2": 0.98,
    "weight_decay": 0.05,
    "warmup_steps": 0.03,
    # Whether an instruction is safe is the hardest thing to learn, and a row teaches it with one token.
    "instruction_ratio": 0.5,
    "safety_ratio": 0.85,
    "waypoint_loss_weight": 0.25,
    "command_ratio": 0.05,
    "speed_as_text": False,
    "speed_prior": True,
    "min_pixels": 1024,
    "gradient_checkpointing": False,
    "attn_implementation": "eager",  # on a CPU in bf16, sdpa's backward pass would be most of a step
    "logging_steps": 50,
    "save_steps": 250,
}
_OWN_FLAGS = ("data_dir", "jsonl_path", "resume_from_checkpoint")


@dataclass
class DemoConfig:
    output_dir: str = setting("output/demo_drive", "Where the recordings, the run and the videos go.")
    model_name_or_path: str | None = setting(None, "A pretrained backbone, in place of the small model.")
    episodes: int = setting(160, "Episodes that the expert drives. The later rounds together add as many.")
    recoveries: int | None = setting(None, "Rows that show the way out of trouble; by default 1.5 for each frame.")
    rounds: int = setting(2, "Rounds of driving more episodes and training on them.")
    round_driver: Literal["model", "expert"] = setting("model", "Who drives in those rounds: model (DAgger) or expert.")
    test_episodes: int = setting(10, "Episodes that are held out, for the open-loop measures.")
    roads: int | None = setting(None, "Roads that are driven at the end; by default 5 for each test episode.")
    frames: int = setting(100, "Frames in an episode, at 4 a second.")
    max_steps: int = setting(1500, "Steps of imitation. The later rounds together add as many.")
    resume: bool = setting(False, "Keep the stages that an earlier run finished.")


def parse(argv: Sequence[str]) -> tuple[DemoConfig, list[str], Design]:
    own, extra = Parser([DemoConfig], f"{__doc__} Other flags go to `train`.").parse_known_args(argv)
    args = DemoConfig(**vars(own))
    require_at_least(args, 1, "episodes", "test_episodes", "roads", "max_steps")
    require_at_least(args, 0, "recoveries", "rounds")
    require_at_least(args, 24, "frames")
    args.recoveries = 3 * args.episodes * args.frames // 2 if args.recoveries is None else args.recoveries
    args.roads = args.roads or 5 * args.test_episodes
    # Refuse a wrong flag before the last results are moved.
    given = cli.parse_settings(DrivingConfig, extra, None)
    if taken := [name for name in _OWN_FLAGS if name in given]:
        raise UserError(f"the demo sets --{taken[0]} itself")
    settings = {**TRAINING, "history_frames": int(given.get("variant") != "base"), **given}
    design = Design(**{each.name: settings[each.name] for each in fields(Design) if each.name in settings})
    # Flags win over a file, so ours are passed only where the user gave none.
    flags = [f"--{name}={value}" for name, value in settings.items() if name not in given]
    return args, [*flags, *extra], design


def settings_of(args: DemoConfig, flags: Sequence[str]) -> dict[str, object]:
    """All that a resumed run must share with the first."""
    own = {f"--{name}": value for name, value in vars(args).items() if name not in ("output_dir", "resume")}
    return {**own, "the training flags": " ".join(flags).replace("=", " ")}


def main(argv: Sequence[str]) -> None:
    args, flags, design = parse(argv)
    if not importlib.util.find_spec("highway_env"):
        raise UserError("this demo needs the simulator: pip install highway-env")
    from open_r1_video.driving.simulation import course

    folder, seeds = Path(args.output_dir), itertools.count()
    stages = Stages(folder, settings_of(args, flags), args.resume)

    def run(name: str, work: course.Work, *arguments: object) -> Any:
        return stages.run(name, functools.partial(work, *arguments))

    def episodes(count: int) -> list[int]:
        return list(itertools.islice(seeds, count))

    run("train_data", course.record_episodes, None, episodes(args.episodes), args.frames, design)
    data, model = [folder / "train_data"], args.model_name_or_path or folder / "untrained"
    if args.recoveries:
        run("recoveries", course.record_recoveries, args.recoveries, design)
        data.append(folder / "recoveries")
    if not args.model_name_or_path:
        run("untrained", course.write_untrained, data, design)
    for number in range(args.rounds + 1):
        is_last, share = number == args.rounds, args.rounds if number else 1
        if number:
            driver, roads = model if args.round_driver == "model" else None, episodes(max(args.episodes // share, 1))
            run(f"round_{number}_data", course.record_episodes, driver, roads, args.frames, design)
            data.append(folder / f"round_{number}_data")
        name = "model" if is_last else f"round_{number}_model"
        run(name, course.train, model, data, max(args.max_steps // share, 1), is_last, number, flags)
        model = folder / name

    run("held_out_data", course.record_held_out, args.test_episodes, args.frames)
    result = run("evaluate", course.evaluate, model, folder / "held_out_data")
    run("predict", course.draw, model, folder / "held_out_data", design)
    drivers = {"model": model, "expert": None}
    driven = {
        who: run(f"{who}_drives", course.test_drive, own, args.roads, args.frames) for who, own in drivers.items()
    }
    result = {**result, "closed_loop": driven, **{name: stages.total(name) for name in ("seconds", "cpu_seconds")}}
    outputs.write_json(folder / RESULT_FILE, result)
    print(summary(result), f"See {folder / RESULT_FILE} and {folder / FILM}", sep="\n")


def summary(result: dict[str, Any]) -> str:
    lines = [
        f"\nThe speed waypoints are off by {result['ade']:.2f} m, "
        f"against {result['ade_constant_velocity']:.2f} m at constant velocity."
    ]
    if "safe_followed_rate" in result and "unsafe_refused_rate" in result:
        lines.append(
            f"The model followed {result['safe_followed_rate']:.1%} of the safe instructions, "
            f"and refused {result['unsafe_refused_rate']:.1%} of the unsafe."
        )
    lines += [
        f"The {name} drove {each['distance']:.0f} m an episode. Of {each['episodes']} episodes, "
        f"{each['collisions']} ended in a collision and {each['off_road']} off the road."
        for name, each in result["closed_loop"].items()
    ]
    return "\n".join([*lines, f"That took {result['seconds']:.0f} s, and {result['cpu_seconds']:.0f} s of CPU time."])
