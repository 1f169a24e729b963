"""Fetching datasets from the Hub."""

from open_r1_video.old_paths import forward_names

__getattr__ = forward_names("data.download.video_r2")
