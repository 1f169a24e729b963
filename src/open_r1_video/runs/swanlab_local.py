"""What SwanLab's local mode lacks. All uses of its private parts are here, and tests fail if those change."""

import hashlib
import importlib.util
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from open_r1_video.errors import UserError
from open_r1_video.runs.reading import Run
from open_r1_video.settings.secrets import without_secrets

_DATABASE = "runs.swanlab"


def import_swanlab() -> ModuleType:
    # Users set SWANLAB_PROJECT, as transformers documents, but SwanLab now fails on it at import.
    if project := os.environ.pop("SWANLAB_PROJECT", None):
        os.environ.setdefault("SWANLAB_PROJ_NAME", project)
    return importlib.import_module("swanlab")


def keep_out_of_sync(run: Any, key: str) -> None:
    """Give the media under `key`, and the terminal's output, to the dashboard alone.

    A local run also writes the record that `swanlab sync` uploads. The dashboard does not read that record.
    """
    core = run._core
    record_media = core.upsert_media
    core.upsert_media = lambda media: record_media([each for each in media if each.key != key])
    core.upsert_logs = lambda logs: None


def unlist_experiment(log_dir: Path, run_id: str) -> None:
    """Take a run's earlier starts off the dashboard, which lists each start as an experiment. Their files stay."""
    if not (log_dir / _DATABASE).is_file():
        return
    from swanboard.db import connect
    from swanboard.db.models import Chart, Experiment, Source

    with connect(path=str(log_dir)).atomic():
        Experiment.delete().where(Experiment.run_id.endswith(f"-{run_id}")).execute()  # the name of its folder
        Chart.delete().where(Chart.id.not_in(Source.select(Source.chart_id))).execute()


def write_dashboard(runs: Sequence[Run], log_dir: Path) -> None:
    """One experiment for each run, from its own files, in place of any that an earlier call wrote for it.

    The runs cannot share a dashboard as they train: its SQLite database is not safe on a cluster's file system.
    """
    if not runs:
        raise UserError("--swanlab needs a training run, and these folders hold only evaluations")
    if not all(map(importlib.util.find_spec, ("swanlab", "swanboard"))):
        raise UserError("--swanlab needs SwanLab's dashboard: pip install 'swanlab[dashboard]'")
    swanlab = import_swanlab()
    quiet = swanlab.Settings(interactive=False, terminal={"proxy_type": "none"}, probe={"monitor": False})
    for run in runs:
        run_id = hashlib.sha256(ascii(str(run.folder)).encode()).hexdigest()[:16]
        unlist_experiment(log_dir, run_id)
        for earlier in log_dir.glob(f"run-*-{run_id}"):
            shutil.rmtree(earlier)
        experiment = swanlab.init(
            project="open-r1-video",
            name=run.name,
            mode="local",
            log_dir=str(log_dir.absolute()),
            config=without_secrets(run.settings),
            id=run_id,
            resume="allow",
            reinit=True,
            settings=quiet,
        )
        for line in run.metrics:
            numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
            if isinstance(step := numbers.pop("step", None), int):
                experiment.log(numbers, step=step)
        experiment.finish()
