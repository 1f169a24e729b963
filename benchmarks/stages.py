"""Runs a stage's commands under a time limit. Its files are written as it goes, so even SIGKILL leaves them."""

import codecs
import contextlib
import csv
import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

GRACE_SECONDS = 25  # after SIGINT; torchrun kills its ranks at 30, before they could print their stacks
SAMPLE_SECONDS = 2
USAGE_COLUMNS = ("seconds", "command", "cpu_percent", "resident_gb", "gpu_percent", "gpu_mib")


@dataclass(frozen=True)
class Command:
    name: str
    words: Sequence[str | Path]
    saves_on_interrupt: bool = False  # it writes its results after SIGINT, so it is given time for that


@dataclass(frozen=True)
class Stage:
    commands: Sequence[Command]
    results: Sequence[Path] = ()  # files that the commands write elsewhere, to be copied to the stage's folder


class StageRun:
    """Writes `status.json`, `log.txt`, `usage.csv` and the stage's results to `folder`. Setting `stop` cuts it off."""

    def __init__(self, stage: Stage, folder: Path, environment: Mapping[str, str], stop: threading.Event) -> None:
        self.stage, self.folder, self.stop = stage, folder, stop
        self.environment = {**environment, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        self.log, self.usage = folder / "log.txt", folder / "usage.csv"
        self._began, self._echoed = time.monotonic(), 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._processes: set[psutil.Process] = set()

    def run(self, limit: float, heading: str) -> str:
        """The outcome: passed, failed or cut off. A command that fails does not stop the next."""
        self._clear()
        self.log.write_text(f"\n{heading}\n")
        commands: dict[str, Any] = {command.name: {"outcome": "not run"} for command in self.stage.commands}
        for command in self.stage.commands:
            if self._is_over(limit):
                break
            began = self._elapsed()
            commands[command.name] = {"outcome": "unfinished"}
            self._write_status("unfinished", commands)
            code = self._run_command(command, limit)
            outcome = "cut off" if code is None else "failed" if code else "passed"
            commands[command.name] = {"outcome": outcome, "exit_code": code, "seconds": round(self._elapsed() - began)}
        outcomes = {each["outcome"] for each in commands.values()}
        outcome = "cut off" if outcomes & {"cut off", "not run"} else "failed" if "failed" in outcomes else "passed"
        self._write_status(outcome, commands)
        return outcome

    def _clear(self) -> None:
        """An earlier run's results must not pass for this one's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for file in self.stage.results:
            file.unlink(missing_ok=True)
            (self.folder / file.name).unlink(missing_ok=True)
        self.usage.write_text(",".join(USAGE_COLUMNS) + "\n")

    def _run_command(self, command: Command, limit: float) -> int | None:
        """The exit code, or None if it was cut off."""
        words = [str(word) for word in command.words]
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n$ {shlex.join(words)}\n".encode())
            process = psutil.Popen(words, env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self._processes, code = {process}, None
            try:
                while code is None and not self._is_over(limit):
                    self._sample(command)
                    self._collect()
                    with contextlib.suppress(psutil.TimeoutExpired):
                        code = int(process.wait(SAMPLE_SECONDS))
                if code is None:
                    log.write(f"\nCut off after {self._elapsed():.0f} s.\n".encode())
                    if command.saves_on_interrupt:
                        self._find_descendants()
                        process.send_signal(signal.SIGINT)
                        psutil.wait_procs([process], GRACE_SECONDS)
                    self._signal_all(signal.SIGABRT)  # with PYTHONFAULTHANDLER, each prints where it was
            finally:
                self._signal_all(signal.SIGKILL)
                self._collect()
        return code

    def _find_descendants(self) -> None:
        """Launchers start ranks in sessions of their own, which a signal to the process group would miss."""
        for process in list(self._processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._processes.update(process.children(recursive=True))
        self._processes = {process for process in self._processes if process.is_running()}

    def _signal_all(self, number: signal.Signals) -> None:
        """In turn, so that their stacks do not interleave. Launchers go first, or they would end the other ranks."""
        self._find_descendants()
        for process in sorted(self._processes, key=lambda each: (each.create_time(), each.pid)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
            psutil.wait_procs([process], 0.2)

    def _sample(self, command: Command) -> None:
        self._find_descendants()
        cpu = resident = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                cpu += process.cpu_percent()
                resident += process.memory_info().rss
        row = [f"{self._elapsed():.0f}", command.name, f"{cpu:.0f}", f"{resident / 1e9:.2f}", *gpu_usage()]
        with self.usage.open("a") as file:
            csv.writer(file, lineterminator="\n").writerow(row)

    def _collect(self) -> None:
        """Copy the results so far, and show what the log has gained."""
        for file in self.stage.results:
            with contextlib.suppress(FileNotFoundError, shutil.SameFileError):
                shutil.copyfile(file, self.folder / file.name)
        with self.log.open("rb") as log:
            log.seek(self._echoed)
            sys.stdout.write(self._decoder.decode(log.read()))
            sys.stdout.flush()
            self._echoed = log.tell()

    def _write_status(self, outcome: str, commands: dict[str, Any]) -> None:
        status = {"outcome": outcome, "seconds": round(self._elapsed()), "commands": commands}
        (self.folder / "status.json").write_text(json.dumps(status, indent=2) + "\n")

    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def _is_over(self, limit: float) -> bool:
        return self.stop.is_set() or self._elapsed() >= limit


def gpu_usage() -> tuple[str, str]:
    """Utilization and memory in use, each with one figure for each GPU. Both are empty if no driver answers."""
    query = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return "", ""
    gpus = [line.partition(", ") for line in lines]
    return " ".join(gpu[0] for gpu in gpus), " ".join(gpu[2] for gpu in gpus)
