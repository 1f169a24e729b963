"""Encoded test clips, and rows about them."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from open_r1_video.data.synthetic import write_video

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"the real test files are not in {SHARED}")
LEVELS_PER_SECOND = 20


def clock_frame(seconds, size=(64, 96)):
    return np.full((*size, 3), round(10 + LEVELS_PER_SECOND * seconds), np.uint8)


def time_shown(frame):
    return (float(np.mean(frame)) - 10) / LEVELS_PER_SECOND


def clock_clip(path, times, codec="libx264", offset=0.0, **codec_options):
    """Each frame's brightness tells its time."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=10, options=codec_options)
        stream.height, stream.width, stream.pix_fmt = 64, 96, "yuv420p"
        stream.bit_rate = 2_000_000
        for seconds in times:
            frame = av.VideoFrame.from_ndarray(clock_frame(seconds), format="rgb24")
            frame.pts, frame.time_base = round((seconds + offset) * 10), Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def noise_clip(path, seconds, size=(64, 96), seed=0, **options):
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (seconds * 4, size[0] // 8, size[1] // 8, 3), np.uint8)
    write_video(path, list(blocks.repeat(8, 1).repeat(8, 2)), 4, **options)
    return str(path)


def make_media(folder):
    noise_clip(folder / "short.mp4", 4, seed=1)
    noise_clip(folder / "other.mp4", 4, seed=2)
    noise_clip(folder / "long.mp4", 8, size=(96, 128), seed=3)
    clock_clip(folder / "clock.mp4", np.arange(100) / 10)
    Image.fromarray(np.random.default_rng(4).integers(0, 256, (70, 50, 3), np.uint8)).save(folder / "still.png")
    (folder / "broken.mp4").write_bytes(b"no video here" * 50)
    return folder


def r2_row(name, video="short.mp4", question="Which goes first?\nA. The middle one\nB. The left one", **changes):
    reply = "<think>\nA hand takes the left one.\n</think>\n<answer>\nB\n</answer>"
    return {
        "id": name,
        "video": video,
        "conversations": [{"from": "human", "value": question}, {"from": "assistant", "value": reply}],
        "temporal_grounding": {"00:02-00:03": "Two remain.", "00:01": "A hand grips it."},
        **changes,
    }


def unlike_rows():
    """Clips of 4 and 8 frames, an image, text alone, and teachers with media that the student lacks."""
    return [
        r2_row("short"),
        r2_row("long", "long.mp4", "What happens?"),
        {"id": "text", "prompt": "What is 2 + 2?", "teacher_context": "It is 4."},
        {"id": "image", "prompt": "What is this?", "image": "still.png", "teacher_context": {"video": "other.mp4"}},
        {"id": "blind", "prompt": "Guess.", "teacher_context": [{"type": "image", "image": "still.png"}]},
        {"id": "both", "prompt": "Alike?", "image": "still.png", "video": "other.mp4", "teacher_context": "No."},
    ]


def rows_about_few_videos():
    """Four about one video, of which two ask the same; the same ids on another video; and one that shares nothing."""
    question = "Which of the two on the table does the hand take first, and where does it put that one down?"
    asked = {"a": question, "again": question, "longer": f"{question} Why?", "else": "What happens?"}
    return [
        *(r2_row(name, "short.mp4", text) for name, text in asked.items()),
        r2_row("twin", "other.mp4", question),
        {"id": "text", "prompt": "What is 2 + 2?", "answer": "4", "teacher_context": "It is 4."},
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)
