"""Generated clips with Video-R2 rows about them, labelled by rule."""

import random
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from open_r1_video.data.formats.files import write_lines

COLOURS = {"red": (220, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 220), "yellow": (240, 220, 30)}
SIDE = 128
BALLS = 3
_RATE = 2  # frames a second; each ball has one second


def write_video(
    path: Path, frames: Sequence[np.ndarray], rate: float, codec: str = "libx264", **container_options: str
) -> None:
    import av

    with av.open(str(path), "w", options=container_options) as container:
        # x264's pixels otherwise depend on the CPU's instruction set, and a seeded task would differ between machines.
        options = {"x264-params": "cpu-independent=1"} if codec == "libx264" else {}
        stream: Any = container.add_stream(codec, rate=Fraction(rate).limit_denominator(1001), options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_ball_task(
    folder: Path, train_clips: int, test_clips: int, seed: int = 0, labelled: bool = True
) -> tuple[Path, Path]:
    """Each clip shows balls in turn. Its two rows ask for the first colour and the last. No clip is in both files.

    Unless `labelled`, a training row says only when to look. Test rows always have their answers.
    """
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    for split, count in (("train", train_clips), ("test", test_clips)):
        rows = []
        for number in range(count):
            video = f"clips/{split}-{number:04d}.mp4"
            colours = rng.sample(sorted(COLOURS), BALLS)
            ground = (rng.randint(215, 255),) * 3
            write_video(
                folder / video, [frame for colour in colours for frame in ball_frames(rng, colour, ground)], _RATE
            )
            for which in ("first", "last"):
                name, has_answer = f"{split}-{number}-{which}", labelled or split == "test"
                rows.append(_row(name, video, which, colours) if has_answer else _unlabelled_row(name, video, which))
        write_lines(folder / f"{split}.jsonl", rows)
    return folder / "train.jsonl", folder / "test.jsonl"


def write_edit_task(folder: Path, count: int, seed: int = 0) -> Path:
    """Pictures of a ball, each with a request to edit it. The rows have no answers: the reward is for format."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rng, rows = random.Random(seed), []
    for number in range(count):
        colour, other = rng.sample(sorted(COLOURS), 2)
        Image.fromarray(ball_frames(rng, colour, (255, 255, 255))[0]).save(folder / f"images/{number:04d}.png")
        wishes = [f"make the ball {other}", "make it twice as large", "move it to a corner", "darken the background"]
        request = " and ".join(rng.sample(wishes, rng.randint(1, 3))).capitalize()
        rows.append({"id": number, "image": f"images/{number:04d}.png", "question": f"{request}."})
    write_lines(folder / "train.jsonl", rows)
    return folder / "train.jsonl"


def ball_frames(
    rng: random.Random, colour: str, ground: tuple[int, ...], radii: tuple[int, int] = (22, 34)
) -> list[np.ndarray]:
    radius = rng.randint(*radii)
    start, end = ([rng.uniform(radius, SIDE - radius) for _ in "xy"] for _ in range(2))
    frames = []
    for centre in np.linspace(start, end, _RATE):
        image = Image.new("RGB", (SIDE, SIDE), ground)
        ImageDraw.Draw(image).circle(tuple(centre), radius, fill=COLOURS[colour])
        frames.append(np.asarray(image))
    return frames


def _unlabelled_row(name: str, video: str, which: str) -> dict[str, object]:
    start = 0 if which == "first" else BALLS - 1
    question = f"What colour is the {which} ball?"
    return {"id": name, "video": video, "question": question, "temporal_grounding": [[start, start + 0.5]]}


def _row(name: str, video: str, which: str, colours: Sequence[str]) -> dict[str, object]:
    first, last = colours[0], colours[-1]
    reasoning = f"A {first} ball comes first, and a {last} one comes last."
    answer = first if which == "first" else last
    return {
        "id": name,
        "video": video,
        "conversations": [
            {"from": "human", "value": f"What colour is the {which} ball?"},
            {"from": "assistant", "value": f"<think>\n{reasoning}\n</think>\n<answer>\n{answer}\n</answer>"},
        ],
        "temporal_grounding": {"00:00-00:00.5": f"A {first} ball moves.", "00:02-End": f"A {last} ball moves."},
    }
