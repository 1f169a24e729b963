"""One job at a time in an output folder.

The lock is a file that its holder touches every second, so it needs no lock service from a shared file system, and a
job that dies stops holding it. filelock's `SoftFileLease` cannot replace it: in 4.7 it takes over a dead job's lease
only through `renameat2(RENAME_EXCHANGE)`, which NFS and Lustre refuse, and it never takes over an empty lock file.
"""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from open_r1_video.errors import UserError, notify

LOCK_FILE = ".lock"
HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 60.0  # after which another machine's job counts as dead; writing a large file can pause the heartbeat
_CLOCK_SKEW_SECONDS = 600.0


class Holder(NamedTuple):
    host: str
    pid_namespace: str  # containers may share a host name
    pid: int
    started: float
    slurm_job: str | None
    slurm_restarts: int

    @classmethod
    def this_process(cls) -> "Holder":
        return cls(
            socket.gethostname(),
            os.path.realpath("/proc/self/ns/pid").rpartition("/")[2],
            os.getpid(),
            psutil.Process().create_time(),
            os.environ.get("SLURM_JOB_ID"),
            int(os.environ.get("SLURM_RESTART_COUNT") or 0),
        )

    def has_surely_ended(self) -> bool:
        own = Holder.this_process()
        if self.slurm_job and self.slurm_job == own.slurm_job and self.slurm_restarts < own.slurm_restarts:
            return True
        if (self.host, self.pid_namespace) != (own.host, own.pid_namespace):
            return False
        try:
            process = psutil.Process(self.pid)
            return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - self.started) > 5
        except psutil.NoSuchProcess:
            return True

    def __str__(self) -> str:
        return f"{f'SLURM job {self.slurm_job}' if self.slurm_job else f'process {self.pid}'} on {self.host}"


_held: set[Path] = set()  # a command holds the lock around `train`, which takes it too


@contextlib.contextmanager
def holding(folder: str) -> Iterator[None]:
    """Only one rank calls this."""
    file = Path(folder, LOCK_FILE).resolve()
    if file in _held:
        yield
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    _acquire(file)
    _held.add(file)
    done = threading.Event()

    def beat() -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                file.touch()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        _held.remove(file)
        if not _other_holder(file):
            file.unlink(missing_ok=True)


def require_still_ours(folder: str) -> None:
    """A job that was suspended looks dead, so another may have taken its place meanwhile."""
    if other := _other_holder(Path(folder, LOCK_FILE)):
        raise UserError(f"--output_dir {folder} was taken over by {other} while this job was silent, so this one stops")


def require_free(folder: str) -> None:
    """Refuse a second job before it does anything slow."""
    if Path(folder, LOCK_FILE).exists():
        with holding(folder):
            pass


def _acquire(file: Path) -> None:
    own = json.dumps(Holder.this_process()._asdict())
    try:
        with file.open("x", encoding="utf-8") as created:
            created.write(own)
        return
    except FileExistsError:
        pass
    if not _is_alive(file):
        file.write_text(own, encoding="utf-8")
        time.sleep(HEARTBEAT_SECONDS / 2)  # of two jobs that take over together, the last to write goes on
        if not _other_holder(file):
            return
    raise UserError(
        f"--output_dir {file.parent} is in use by {_read(file)[0] or 'another job'}. "
        "Choose another folder, or wait until that job has ended"
    )


def _is_alive(file: Path) -> bool:
    holder, touched = _read(file)
    if (holder and holder.has_surely_ended()) or time.time() - touched > _CLOCK_SKEW_SECONDS:
        return False
    for beat in range(round(SILENCE_SECONDS / HEARTBEAT_SECONDS)):
        if beat == 3:
            notify(f"Waiting up to {SILENCE_SECONDS:.0f} s to be sure that the last job in {file.parent} has ended.")
        time.sleep(HEARTBEAT_SECONDS)
        if (now := _read(file)[1]) != touched:
            return bool(now)
    return False


def _other_holder(file: Path) -> Holder | None:
    holder, own = _read(file)[0], Holder.this_process()
    return holder if holder and holder[:3] != own[:3] else None


def _read(file: Path) -> tuple[Holder | None, float]:
    """Who holds it, and when it was last touched; 0 if it is gone."""
    touched = 0.0
    try:
        with file.open("rb") as opened:  # opening makes NFS refresh the time
            touched = os.fstat(opened.fileno()).st_mtime
            return Holder(**json.load(opened)), touched
    except (OSError, ValueError, TypeError):
        return None, touched
