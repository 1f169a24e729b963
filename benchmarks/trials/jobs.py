"""A study's runs, each in its own folder, a few at a time. One that has ended is never run again."""

import json
import os
import queue
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from allocator import ALLOCATOR

from open_r1_video import outputs
from open_r1_video.errors import UserError

Purpose = Literal["primer", "label", "encode", "start", "search", "final"]


class Probe(NamedTuple):
    """Rows that no run trains on or is tuned on, scored before training and after it."""

    file: str
    reply_tokens: int


@dataclass(frozen=True)
class Job:
    purpose: Purpose
    trainer: str
    settings: dict[str, Any]
    hook: Sequence[str] = ()  # "module:function" and its arguments, called first in the run's process
    probes: dict[str, Probe] = field(default_factory=dict)
    start: float | None = None  # the accuracy before training, for a run that stops by itself
    seconds: float | None = None  # of training, for a run that ends by the clock


@dataclass
class Outcome:
    log: list[dict[str, Any]] = field(default_factory=list)
    probes: dict[str, float] = field(default_factory=dict)
    swapped_probes: dict[str, float] = field(default_factory=dict)
    replies: dict[str, str] = field(default_factory=dict)  # the teacher's, by the row's id

    def last(self, metric: str) -> Any:
        """None if it was never logged."""
        return next((line[metric] for line in reversed(self.log) if metric in line), None)


def run_all(jobs: Mapping[str, Job], work: Path, at_once: int) -> dict[str, Outcome]:
    """A failure is raised once the other jobs have ended."""
    for name, job in jobs.items():
        _record_job(work / name, job)
    slots: queue.SimpleQueue[int] = queue.SimpleQueue()
    for slot in range(at_once):
        slots.put(slot)

    def run(name: str) -> Outcome:
        if not (work / name / "done.json").exists():
            slot = slots.get()
            try:
                sys.stderr.write(f"Running {name}\n")  # in one write, as threads share the stream
                _launch(work / name, slot, at_once)
            finally:
                slots.put(slot)
        return Outcome(**json.loads((work / name / "done.json").read_text(encoding="utf-8")))

    pool = ThreadPoolExecutor(at_once)
    futures = {name: pool.submit(run, name) for name in jobs}
    try:
        pool.shutdown()
    finally:  # after Ctrl-C, start no more
        pool.shutdown(cancel_futures=True)
    return {name: future.result() for name, future in futures.items()}


def _record_job(folder: Path, job: Job) -> None:
    file, wanted = folder / "job.json", json.loads(json.dumps(asdict(job)))
    if file.exists() and (earlier := json.loads(file.read_text(encoding="utf-8"))) != wanted:
        was, now = ({**each.pop("settings"), **each} for each in (earlier, wanted))
        changed = sorted(name for name in was.keys() | now.keys() if was.get(name) != now.get(name))
        raise UserError(f"{folder} was run with another {', '.join(changed)}: delete it, or choose another --work")
    folder.mkdir(parents=True, exist_ok=True)
    outputs.write_json(file, wanted, overwrite=True)


def _launch(folder: Path, slot: int, at_once: int) -> None:
    threads = max(len(os.sched_getaffinity(0)) // at_once, 1)
    paths = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**ALLOCATOR, **os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(paths)}
    if gpus := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible[slot % gpus]
    log = folder / "log.txt"
    with log.open("a", encoding="utf-8") as output:
        command = [sys.executable, "-m", "trials.running", str(folder)]
        if subprocess.run(command, env=environment, stdout=output, stderr=output).returncode:
            said = "".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-1:])
            raise UserError(f"the run {folder.name} failed: {said[:400]} (see {log})")
