"""CPU time and memory to read a large data file, beside `json.loads` on the same lines."""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

from open_r1_video.data.dataset import load_sources
from open_r1_video.data.sources import open_sources
from open_r1_video.settings.data import DataConfig


def row(number: int) -> dict[str, object]:
    options = ["opens the door", "sits down", "drinks water", f"leaves room {number}"]
    question = f"What does the person do after event {number}?"
    return {"id": number, "video": f"v/{number // 3}.mp4", "question": question, "options": options, "answer": "B"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            file.writelines(json.dumps(row(number)) + "\n" for number in range(count))
        began = time.process_time()
        loaded = len(load_sources(open_sources(DataConfig(), path), with_media=False))
        seconds, peak = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        began = time.process_time()
        parsed = len([json.loads(line) for line in path.read_text().splitlines()])
        baseline, size = time.process_time() - began, path.stat().st_size
    print(f"{loaded} of {parsed} rows in {seconds:.1f} s, {seconds / baseline:.1f} times json.loads")
    print(f"Peak memory {peak / 1e6:.0f} MB, {peak / size:.0f} times the file's {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
