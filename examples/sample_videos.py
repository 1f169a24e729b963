"""Stand-ins for your own data in docs/tutorial.md: `python examples/sample_videos.py [FOLDER]`.

It writes videos/, train.csv and prompts.txt to learn from, and test_videos/ and test.csv to be scored on.
"""

import argparse
import csv
import random
import sys
from pathlib import Path

from open_r1_video.data.synthetic import COLOURS, ball_frames, write_video

QUESTION = "What color is the ball? Answer with one word."
RADII = 6, 8  # so small that the tutorial's student often mistakes the colour, and its teacher seldom does
SETS = {"train.csv": ("videos", 80), "test.csv": ("test_videos", 24)}


def write_set(folder: Path, file: str, videos: str, count: int) -> None:
    (folder / videos).mkdir(parents=True)
    rng, rows = random.Random(file), [("video", "question", "answer")]
    for number in range(count):
        colour, video = rng.choice(list(COLOURS)), f"{videos}/{number:02d}.mp4"
        frames = ball_frames(rng, colour, (rng.randint(215, 255),) * 3, RADII)
        write_video(folder / video, [frame.repeat(4, 0).repeat(4, 1) for frame in frames], 1)  # 512 pixels wide
        rows.append((video, QUESTION, colour))
    with (folder / file).open("w", newline="", encoding="utf-8") as out:
        csv.writer(out).writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    folder = parser.parse_args().folder
    names = ("prompts.txt", *SETS, *(videos for videos, _ in SETS.values()))
    if taken := [name for name in names if (folder / name).exists()]:
        sys.exit(f"error: {folder / taken[0]} is already there; name another folder")
    for file, (videos, count) in SETS.items():
        write_set(folder, file, videos, count)
    (folder / "prompts.txt").write_text(f"{QUESTION}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
