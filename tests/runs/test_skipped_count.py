"""The count of skipped rows goes on across a resume."""

import shutil

import pytest
from support.clips import r2_row
from support.runs import metrics, train

from open_r1_video.errors import UserError

IN_ORDER = {"train_sampling_strategy": "sequential", "max_completion_length": 2}


def counts(folder):
    return [line["skipped_rows"] for line in metrics(folder)]


def test_a_resumed_run_counts_as_an_unbroken_one(tiny, media, tmp_path):
    videos = ["broken.mp4", "short.mp4", "gone.mp4", "short.mp4", "broken.mp4", "short.mp4", "short.mp4"]
    rows = [r2_row(number, name) for number, name in enumerate(videos)]
    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": None, **IN_ORDER}
    train(tiny(), rows, media, tmp_path, **settings)
    assert counts(tmp_path) == [2, 3, 3]
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"checkpoint-{step}")
    train(tiny(), rows, media, tmp_path, resume="auto", **settings)
    assert counts(tmp_path) == [2, 3, 3]


def test_a_run_that_stopped_for_bad_files_goes_on_once_they_are_mended(tiny, media, tmp_path):
    shutil.copy(media / "broken.mp4", tmp_path / "clip.mp4")
    rows = [r2_row(number, "clip.mp4") for number in range(8)]
    with pytest.raises(UserError, match=r"4 of 8 rows were skipped.* mend their files, add --allow_changed_data true"):
        train(tiny(), rows, tmp_path, tmp_path / "run", **IN_ORDER)
    shutil.copy(media / "short.mp4", tmp_path / "clip.mp4")
    train(tiny(), rows, tmp_path, tmp_path / "run", resume="auto", allow_changed_data=True, **IN_ORDER)
    assert counts(tmp_path / "run") == [2, 4, 4, 4]
