"""The memory estimate of `--dry_run`, beside the bytes that tensors hold in real steps of a narrow random model.

It runs on a CPU with bf16, in one process.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "tests"))  # for Qwen's shapes and the count of bytes

from race import workload
from speed import table
from support.tensor_bytes import LiveBytes

from open_r1_video.planning import memory
from open_r1_video.trainer import SDPOConfig, SDPOTrainer

SIZE = replace(workload.SIZES["cpu"], layers=6, rows=4, frames=2, frame=(128, 128), completion=8, context=16)
CASES = {
    "live": {"teacher": "live"},
    "ema": {"teacher": "ema"},
    "lora": {"use_peft": True, "teacher": "ema"},
    "zero2": {"deepspeed": "zero2", "teacher": "frozen"},
    "zero3": {"deepspeed": "zero3", "teacher": "frozen"},
    "zero3_lora": {"deepspeed": "zero3", "use_peft": True, "teacher": "frozen"},
    "view": {"teacher": "frozen", "max_frames": 2, "teacher_max_frames": 8, "teacher_max_video_tokens": 256},
}


def measure(folder: Path, settings: dict[str, object]) -> dict[str, tuple[float, float]]:
    """The measured and the estimated peak of each half of the second step, when Adam has its moments."""
    args = SDPOConfig(
        output_dir=tempfile.mkdtemp(dir=folder),
        jsonl_path=str(folder / "rows.jsonl"),
        eval_ratio=0,
        max_steps=2,
        rows_per_step=SIZE.rows,
        per_device_train_batch_size=1,
        rollout_batch_size=SIZE.rows,
        max_completion_length=SIZE.completion,
        max_video_tokens=SIZE.video,
        prompt_template="{question}",
        use_cpu=True,
        attn_implementation="sdpa",
        report_to="none",
        save_strategy="no",
        dataloader_num_workers=0,
        disable_tqdm=True,
        **settings,
    )
    if not args.bf16:
        raise SystemExit("This CPU has no bf16, and the estimate is for bf16.")
    trainer, live, peaks, lengths = SDPOTrainer(str(folder / "model"), args), LiveBytes(), [], []
    prepare, family = trainer.prepare_step, trainer.family

    def prepare_step(examples: list, micro_batches: int) -> object:
        lengths[:] = (max(len(getattr(each, side).ids) for each in examples) for side in ("student", "teacher"))
        own = (set(each.teacher.visuals) - set(each.student.visuals) for each in examples)
        pixels = max(sum(len(v.frames) * v.size[0] * v.size[1] for v in visuals) for visuals in own)
        lengths.append(pixels // family.frames_per_group // family.token_side**2)
        live.take_peak()
        prepared = prepare(examples, micro_batches)
        peaks.append(live.take_peak())
        return prepared

    def make_room(*arguments: object, **options: object) -> None:
        release(*arguments, **options)
        live.take_peak()

    release = trainer.weights.make_room
    # The estimate is of a run that is short of memory.
    with (
        mock.patch.object(trainer, "prepare_step", prepare_step),
        mock.patch.object(trainer.weights, "make_room", make_room),
        mock.patch("open_r1_video.engine.weights.free_bytes", return_value=0),
        live,
    ):
        trainer.train()
    # Where a GPU would hand the stored copies to the host, a CPU has nowhere to send them.
    stored = sum(shard.nbytes for each in trainer.weights.copies.values() for shard in each.shards.values())
    rollouts, sizes = memory.rollouts_per_gpu(trainer.args), memory.Sizes.of_model(trainer.model)
    found = memory.phases(family, trainer.args, sizes, *lengths[:2], rollouts, lengths[2])
    estimates = {phase: sum(parts.values()) - memory.RUNTIME_BYTES for phase, parts in found.items()}
    return {
        "Rollouts and teacher": (peaks[-1], max(estimates["rollouts"], estimates["teacher's pass"])),
        "Student and update": (live.take_peak() - stored, max(estimates["student's pass"], estimates["update"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES, help="One for each process, as DeepSpeed never frees a model.")
    parser.add_argument("--work", type=Path, default=Path("output/memory"))
    given = parser.parse_args()
    folder = given.work.absolute()
    workload.write(folder, replace(SIZE, frames=8) if given.case == "view" else SIZE, 2 * SIZE.rows)
    rows = [[given.case, "Measured", "Estimated", "Ratio"]]
    for name, (measured, estimated) in measure(folder, CASES[given.case]).items():
        rows.append([name, f"{measured / 1e6:.0f} MB", f"{estimated / 1e6:.0f} MB", f"{estimated / measured:.2f}"])
    print(table(rows))


if __name__ == "__main__":
    main()
