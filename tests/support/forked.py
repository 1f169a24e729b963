"""Ranks that are forked from a process which has already imported the libraries: that takes longer than most runs.

They are real processes in a real process group. Tests of the launchers themselves use `support.runs.run`.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
import tempfile
import time
from multiprocessing.connection import wait
from unittest import mock

from support.clips import ROOT
from support.runs import free_port


def on_ranks(ranks, function, *arguments, timeout=500):
    """Call a module's function on each rank, and fail with their output if any rank does."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=f"{ROOT}/tests:{ROOT}/src"):
        multiprocessing.forkserver.ensure_running()
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "DS_ACCELERATOR": "cpu"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    shared["PATH"] = f"{os.path.dirname(sys.executable)}:{shared['PATH']}"  # DeepSpeed looks there for ninja
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        own = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        processes = [context.Process(target=_rank, args=(each, log.name, function, arguments)) for each in own]
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.exitcode is None]:
                if any(process.exitcode for process in processes) or not wait(running, deadline - time.monotonic()):
                    break
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        assert codes == [0] * ranks, f"exit codes {codes}\n{log.read()[-6000:]}"


def _rank(environment, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)
