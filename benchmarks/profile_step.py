"""Profile the last step of a short self-distillation run. It takes the flags of `open-r1-video sdpo`.

--output_dir gets profile.md, with the time by kernel and operator, and trace.json.gz, which Perfetto opens. A step that
fails or is interrupted leaves its profile up to that point.
"""

import gzip
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from open_r1_video import cli
from open_r1_video.trainer import SDPOConfig, SDPOTrainer

# By the trace's category.
SECTIONS = {
    "kernel": "GPU kernels",
    "gpu_memcpy": "GPU copies",
    "cuda_runtime": "CUDA calls on the host",
    "cpu_op": "Operators on the host, each with those that it calls",
}
TABLE_ROWS = 30


class StepProfiler(TrainerCallback):
    """Records each step in place of the one before, so that a run which never reaches its last still has a profile."""

    def __init__(self) -> None:
        self.profiler: torch.profiler.profile | None = None
        self.title = ""

    def start(self, state: Any) -> None:
        if self.profiler:
            self.profiler.stop()
        self.title = f"Step {state.global_step + 1} of {state.max_steps}"
        self.profiler = torch.profiler.profile()
        self.profiler.start()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.start(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not on_step_begin: Trainer fetches a step's batches before it, and the rollouts are drawn with them.
        if state.global_step < state.max_steps:
            self.start(state)

    def save(self, folder: Path, finished: bool) -> None:
        if not self.profiler:
            return
        self.profiler.stop()
        # From the trace, as key_averages() builds a Python object for each event and would take minutes.
        with tempfile.TemporaryDirectory() as scratch:
            self.profiler.export_chrome_trace(f"{scratch}/trace.json")
            trace = Path(scratch, "trace.json").read_bytes()
        title = self.title if finished else f"{self.title}, unfinished"
        (folder / "profile.md").write_text(f"# {title}\n\n{summary(json.loads(trace)['traceEvents'])}\n")
        (folder / "trace.json.gz").write_bytes(gzip.compress(trace, 6))


def summary(events: list[dict[str, Any]]) -> str:
    """A table for each category that the trace has, with the names that took longest."""
    milliseconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.get("cat") in SECTIONS and "dur" in event:
            milliseconds[event["cat"]][event["name"]].append(event["dur"] / 1e3)
    parts = []
    for category, title in SECTIONS.items():
        if times := milliseconds.get(category):
            calls, total = sum(map(len, times.values())), sum(map(sum, times.values()))
            longest = sorted(times.items(), key=lambda item: -sum(item[1]))[:TABLE_ROWS]
            rows = [f"| {sum(each):.1f} | {len(each)} | `{name[:120]}` |" for name, each in longest]
            heading = f"## {title}: {calls:,} calls, {total:,.0f} ms\n\n| ms | Calls | Name |\n|---|---|---|"
            parts.append("\n".join([heading, *rows]))
    return "\n\n".join(parts)


def main() -> None:
    args = SDPOConfig(**cli.parse_settings(SDPOConfig, None, __doc__))
    profiler, finished = StepProfiler(), False
    trainer = SDPOTrainer(args.model_name_or_path, args=args, callbacks=[profiler] if args.process_index == 0 else [])
    try:
        trainer.train()
        finished = True
    finally:
        profiler.save(Path(args.output_dir), finished)
    trainer.accelerator.end_training()


if __name__ == "__main__":
    cli.run(main)
