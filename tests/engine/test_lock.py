"""One job at a time in an output folder, and none kept out by a job that has died."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
from support.clips import r2_row, write_rows
from support.runs import SETTINGS, flags, train
from transformers import TrainerCallback

from open_r1_video import sdpo
from open_r1_video.checkpoint import checkpoints, lock
from open_r1_video.errors import UserError

HOLDER = """
import sys
from open_r1_video.checkpoint import lock

lock.HEARTBEAT_SECONDS = 0.02
with lock.holding(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.02)


def on_another_node(folder, **changes):
    holder = lock.Holder.this_process()._replace(host="node9", **changes)
    (folder / lock.LOCK_FILE).write_text(json.dumps(holder._asdict()))


def test_a_second_job_is_refused_until_the_first_is_killed(tiny, media, tmp_path):
    rows, output = write_rows(tmp_path / "rows.jsonl", [r2_row(0)]), tmp_path / "run"
    words = flags(**SETTINGS, model_name_or_path=tiny(), jsonl_path=rows, video_base_dir=media, output_dir=output)
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, output], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        first.stdout.readline()
        with pytest.raises(UserError, match=f"is in use by process {first.pid} on "):
            sdpo.main([*words, "--overwrite_output_dir=true"])
        with pytest.raises(UserError, match="is in use by"):
            train(tiny(), [r2_row(0)], media, output)
        assert os.listdir(output) == [lock.LOCK_FILE]
        first.kill()
    sdpo.main(words)
    assert (output / "model.safetensors").exists()
    assert not (output / lock.LOCK_FILE).exists()


def test_another_nodes_job_holds_the_folder_only_while_its_heart_beats(tmp_path, monkeypatch):
    on_another_node(tmp_path, slurm_job="41")
    beat = threading.Timer(0.2, (tmp_path / lock.LOCK_FILE).touch)
    beat.start()
    with pytest.raises(UserError, match="in use by SLURM job 41 on node9"):
        lock.require_free(tmp_path)
    beat.join()
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.1)
    with lock.holding(tmp_path):
        assert json.loads((tmp_path / lock.LOCK_FILE).read_text())["pid"] == os.getpid()


@pytest.mark.parametrize("sign", ["requeued", "long silent"])
def test_a_job_that_has_surely_ended_is_not_waited_for(tmp_path, monkeypatch, capsys, sign):
    on_another_node(tmp_path, slurm_job="41", slurm_restarts=0)
    if sign == "requeued":
        monkeypatch.setenv("SLURM_JOB_ID", "41")
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    else:
        os.utime(tmp_path / lock.LOCK_FILE, (time.time() - 3600,) * 2)
    lock.require_free(tmp_path)
    assert (os.listdir(tmp_path), capsys.readouterr().err) == ([], "")


def test_an_empty_lock_file_from_a_crashed_node_is_taken_over(tmp_path, monkeypatch):
    (tmp_path / lock.LOCK_FILE).touch()
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.1)
    with lock.holding(tmp_path):
        assert json.loads((tmp_path / lock.LOCK_FILE).read_text())["pid"] == os.getpid()


def test_a_job_whose_folder_was_taken_over_writes_no_more(tiny, media, tmp_path):
    class TakeOver(TrainerCallback):
        def on_save(self, *_, **__):
            on_another_node(tmp_path)

    with pytest.raises(UserError, match=r"was taken over by .* on node9"):
        train(
            tiny(), [r2_row(0)], media, tmp_path, extras={"callbacks": [TakeOver()]}, max_steps=2, save_strategy="epoch"
        )
    assert checkpoints.all_checkpoints(tmp_path) == [tmp_path / "checkpoint-1"]
    assert "node9" in (tmp_path / lock.LOCK_FILE).read_text()
