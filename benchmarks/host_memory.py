"""Peak memory of the jobs that could grow with a run's length or a video's size. Each has a process of its own.

python benchmarks/host_memory.py logs     # a resume and a report, beside an empty run and reading the whole log
python benchmarks/host_memory.py video    # 32 frames as the loader decodes them, beside each library alone
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
from PIL import Image

from open_r1_video import report
from open_r1_video.data.formats.files import read_lines, write_lines
from open_r1_video.data.media import video
from open_r1_video.runs.files import FRAMES_FOLDER, METRICS_FILE, ROLLOUTS_FILE, RunFiles

REPLY_TOKENS, ROLLOUTS_PER_STEP = 1024, 2
METRICS = ("loss", "js_divergence", "entropy", "teacher_entropy", "answer_divergence", "thinking_divergence")
METRICS += ("completion_length", "thinking_length", "context_leak_rate", "truncated_rate", "rollout_accuracy")
METRICS += ("grad_norm", "learning_rate", "step_seconds", "rollout_seconds", *(f"other_{n}" for n in range(15)))
CLIP_FRAMES, FRAMES_READ, MODEL_SIZE = 96, 32, (256, 448)


def peak_and_seconds(job: Callable[..., object], *arguments: object) -> tuple[int, float]:
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        job(*arguments)
    # Linux's own high-water mark: getrusage would report the parent's, if that is higher.
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024, time.process_time() - began


def measure(job: Callable[..., object], *arguments: object) -> tuple[int, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(peak_and_seconds, (job, *arguments))


def write_run(folder: Path, steps: int) -> Path:
    """Logs like SDPO's, with replies of the default greatest length."""
    rng = np.random.default_rng(0)
    (folder / FRAMES_FOLDER).mkdir(parents=True)
    frames = [{"seconds": float(at), "file": f"{FRAMES_FOLDER}/{at}.jpg"} for at in range(8)]
    for frame in frames:
        picture = Image.fromarray(rng.integers(0, 256, (12, 20, 3), np.uint8)).resize((160, 96))
        picture.save(folder / str(frame["file"]), quality=70)
    tokens = [f" w{number}" for number in rng.integers(0, 999, REPLY_TOKENS)]
    rollout = {
        "id": "row",
        "student_prompt": "question " * 100,
        "teacher_prompt": "question " * 100 + "context " * 200,
        "completion": "".join(tokens),
        "completion_ids": rng.integers(0, 150_000, REPLY_TOKENS).tolist(),
        "tokens": tokens,
        "token_divergence": rng.random(REPLY_TOKENS).tolist(),
        "teacher_top": [[[token, 0.3125]] * 3 for token in tokens],
        "frames": frames,
        "teacher_frames": frames,
    }
    rest_of_line = json.dumps(rollout)[1:]
    with (folder / ROLLOUTS_FILE).open("w") as file:
        for step in range(1, steps + 1):
            file.write(f'{{"step": {step}, {rest_of_line}\n' * ROLLOUTS_PER_STEP)
    lines = ({"step": step + 1, **{name: rng.random() for name in METRICS}} for step in range(steps))
    write_lines(folder / METRICS_FILE, lines)
    return folder


def logs(scratch: Path, steps: int) -> None:
    empty, run = write_run(scratch / "empty", 0), write_run(scratch / "long", steps)
    few = max(steps // 20, 1)
    base, _ = measure(report.main, [str(empty)])
    print(f"{steps} steps: {ROLLOUTS_FILE} has {(run / ROLLOUTS_FILE).stat().st_size / 1e9:.2f} GB")
    print(f"An empty run's report: {base / 1e9:.3f} GB")
    for name, (peak, seconds) in {
        f"Reading the whole log, at {few} steps": measure(read_lines, write_run(scratch / "few", few) / ROLLOUTS_FILE),
        "Report": measure(report.main, [str(run)]),
        "Resume": measure(RunFiles, str(run), steps * 99 // 100),
    }.items():
        print(f"{name}: {(peak - base) / 1e9:.3f} GB more, {peak / base:.1f} times as much; {seconds:.1f} s of CPU")
    page = (run / "report.html").read_bytes()
    print(f"The page: {len(page) / 1e6:.1f} MB, with {page.count(b'<h3>row')} rollouts")


def write_clip(path: Path, height: int) -> str:
    width = height * 16 // 9
    planes = np.random.default_rng(0).integers(16, 235, (height * 3 // 8, width // 4), np.uint8).repeat(4, 0)
    frame = av.VideoFrame.from_ndarray(planes.repeat(4, 1), format="yuv420p")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"preset": "ultrafast", "bf": "2", "g": "48"})
        stream.height, stream.width = height, width
        for frame.pts in range(CLIP_FRAMES):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def decode(path: str, how: str) -> None:
    index, numbers = video.index_video(path), range(0, CLIP_FRAMES, CLIP_FRAMES // FRAMES_READ)
    use_decord = index.suits_decord if how == "loader" else how == "decord"
    video.read_frames(index, [(number, MODEL_SIZE) for number in numbers], use_decord)


def videos(scratch: Path, heights: list[int]) -> None:
    for height in heights:
        path = write_clip(scratch / f"{height}.mp4", height)
        results = {how: measure(decode, path, how) for how in ("loader", "PyAV", "decord")}
        for how, (peak, seconds) in results.items():
            ratio = peak / results["PyAV"][0]
            print(f"{height}p, {how}: {peak / 1e9:.2f} GB, {ratio:.1f} times PyAV's; {seconds:.1f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["logs", "video"])
    parser.add_argument("--steps", type=int, default=10_000, help="They take 0.2 MB each in the temporary folder.")
    parser.add_argument("--heights", type=int, nargs="+", default=[720, 1080, 2160], help="Multiples of 72.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.part == "logs":
            logs(Path(scratch), args.steps)
        else:
            videos(Path(scratch), args.heights)


if __name__ == "__main__":
    main()
