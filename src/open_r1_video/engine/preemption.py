"""Requests to save and stop: a signal to any rank, or a file that `scripts/launch.sh` makes when it gets one."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from open_r1_video.errors import STOP_SIGNALS, notify

EXIT_CODE = 75  # EX_TEMPFAIL: start it again
_FOLDER_VARIABLE = "OPEN_R1_VIDEO_STOP_DIR"
_signals: list[int] = []


class Preempted(SystemExit):
    """Raised by `train` once the run is saved. Left alone it ends the program, as the signal would have."""

    def __init__(self, message: str) -> None:
        super().__init__(EXIT_CODE)
        self.message = message


@contextlib.contextmanager
def listening() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Python allows no handler there
        yield
        return
    before = {number: signal.signal(number, _remember) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if _remember not in before.values():
            _signals.clear()


def requested() -> bool:
    folder = os.environ.get(_FOLDER_VARIABLE)
    return bool(_signals or (folder and Path(folder, "requested").exists()))


def leave(stop: Preempted) -> NoReturn:
    """End a command. Under our launcher a file tells why, as torchrun and srun take any exit code for a crash."""
    notify(stop.message)
    if not (folder := os.environ.get(_FOLDER_VARIABLE)):
        raise stop
    if os.path.isdir(folder):  # only on the launcher's own node
        Path(folder, "saved").touch()
    sys.exit(0)


def _remember(number: int, frame: object) -> None:
    _signals.append(number)
