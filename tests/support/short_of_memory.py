"""One ZeRO-3 run on two ranks with ample memory, and one in which the last rank has none to spare."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

from open_r1_video.engine.trainer import VideoTrainer
from support.clips import ROOT
from support.ranks import engine, run_case
from support.runs import deepspeed_command, run
from support.tensor_bytes import storage_bytes


def launch(folder, **case):
    """For each run, the bytes of frozen weights that rank 0 held during the student's passes."""
    file = Path(folder, "case.json")
    file.write_text(json.dumps({**case, "deepspeed": engine("zero3")}, default=str))
    run(
        [*deepspeed_command(2), "--module", "support.short_of_memory", file], {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/src"}
    )
    return json.loads(Path(folder, "held-0.json").read_text())


def frozen_bytes_held(output, free, case):
    held, training_step = set(), VideoTrainer.training_step

    def measuring(trainer, *arguments):
        shards = [parameter.ds_tensor for parameter in trainer.model.parameters() if not parameter.requires_grad]
        held.add(storage_bytes([*shards, *trainer.weights.replica.model.parameters()]))
        return training_step(trainer, *arguments)

    with (
        mock.patch.object(VideoTrainer, "training_step", measuring),
        mock.patch("open_r1_video.engine.weights.free_bytes", return_value=free),
    ):
        run_case(output, **case)
    return sorted(held)


if __name__ == "__main__":
    file, rank = Path(sys.argv[-1]), os.environ["RANK"]
    frees = {"ample": 1e12, "short": 1e12 * (rank == "0")}
    held = {name: frozen_bytes_held(file.parent / name, frees[name], json.loads(file.read_text())) for name in frees}
    (file.parent / f"held-{rank}.json").write_text(json.dumps(held))
