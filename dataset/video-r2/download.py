"""Fetch MBZUAI/Video-R2-Dataset into this folder. See --help."""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[0] = str(HERE.parents[1] / "src")

if __name__ == "__main__":
    try:
        from open_r1_video import cli
        from open_r1_video.data.download import video_r2
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error.name} is not installed; run bash scripts/setup.sh, then use .venv/bin/python")
    cli.run(lambda: video_r2.main(HERE))
