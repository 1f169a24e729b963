"""Teach the pretrained SmolVLM2-256M to tell a clip's first ball from its last, with no answers to learn from.

The student sees three small frames. Its teacher is the same model, shown one larger frame of the right moment.
The model answers in one token after a fixed prefix, so the scored token is the answer. The teacher is frozen:
a live one learns to put the answer off along with the student, and the loss falls while accuracy goes to zero.
"""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if not __package__:  # run by path: import the package, and keep its modules from hiding others
    sys.path[0] = str(Path(__file__).resolve().parents[1])
if __name__ == "__main__":  # before the imports, which take seconds
    from open_r1_video.cli import answer_help

    sys.argv[1:] = answer_help(Path(__file__).stem, sys.argv[1:])

from open_r1_video import cli, outputs
from open_r1_video.data.formats.files import read_lines
from open_r1_video.data.synthetic import BALLS, SIDE, write_ball_task
from open_r1_video.errors import UserError
from open_r1_video.flags import Parser
from open_r1_video.runs.earlier_results import keep_earlier, require_not_among
from open_r1_video.settings.fields import setting

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PROMPT = {
    "prompt_template": "{question}",
    "completion_prefix": "Its colour is",
    "max_completion_length": 1,
    "max_frames": BALLS,
    "max_pixels": SIDE * SIDE,
    "bf16": False,
    "attn_implementation": "sdpa",
}
TRAINING = {
    "teacher": "frozen",
    "include_temporal_text": False,
    "include_reasoning": False,
    "use_peft": True,
    "lora_r": 8,
    "lora_alpha": 16,
    "lora_target_modules": "q_proj,k_proj,v_proj,o_proj",
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 4,
    "gradient_checkpointing": False,
    "eval_ratio": 0.05,
    "eval_steps": 30,
}
TRAIN_CLIPS = 160
VIEW = {  # without answers
    "teacher_video": "evidence",
    "teacher_max_frames": 1,
    "teacher_temperature": 1,  # as for the published figure
    "per_device_train_batch_size": 2,
    "eval_ratio": 0.1,
}
TEACHER_PIXELS = 512 * 512  # On a smaller frame than its own, SmolVLM2 mistakes colours as the teacher too.
VIEW_CLIPS = 30  # Encoding the teacher's frame is most of a step, so there are two epochs, and the second is cached.
HELD_OUT_CLIPS = 32
_OWN = ("data", "before", "train", "after", "result.json")
_MARK = "data/made_by_the_demo"


@dataclass
class DemoConfig:
    output_dir: str = setting("output/demo", "Where the clips, the run and its report go.")
    model_name_or_path: str = setting(MODEL, "The model to teach.")
    max_steps: int = setting(60, "Train for this many steps.")
    with_answers: bool = setting(False, "Tell the teacher the answer, in place of a better view.")


def main(argv: Sequence[str] | None = None) -> None:
    given, extra = Parser([DemoConfig], f"{__doc__} Other flags go to sdpo.").parse_known_args(argv)
    args = DemoConfig(**vars(given))
    from open_r1_video.trainer import SDPOConfig  # here, so that --help does not wait for torch

    cli.parse_settings(SDPOConfig, extra, None)  # refuse a wrong flag before the last results are moved
    began, folder = time.monotonic(), Path(args.output_dir)
    teacher = {} if args.with_answers else teachers_view(args.model_name_or_path, folder)
    require_not_among(folder, _OWN, [args.model_name_or_path])
    prepare_folder(folder)

    print("1/4 Making clips", flush=True)
    clips = TRAIN_CLIPS if args.with_answers else VIEW_CLIPS
    train_file, test_file = write_ball_task(folder / "data", clips, HELD_OUT_CLIPS, labelled=args.with_answers)
    print("2/4 Evaluating the pretrained model on held-out clips", flush=True)
    before = evaluate(args.model_name_or_path, test_file, folder / "before")
    print("3/4 Training", flush=True)
    paths = {"model_name_or_path": args.model_name_or_path, "jsonl_path": train_file, "output_dir": folder / "train"}
    cli.start("sdpo", {**paths, **PROMPT, **TRAINING, **teacher, "max_steps": args.max_steps}, extra)
    print("4/4 Evaluating the trained model on the same clips", flush=True)
    after = evaluate(folder / "train", test_file, folder / "after")

    cli.start("report", {}, [str(folder / "train")])
    result = {
        "accuracy_before": sum(row["score"] for row in before) / len(before),
        "accuracy_after": sum(row["score"] for row in after) / len(after),
        "seconds": round(time.monotonic() - began, 1),
    }
    outputs.write_json(folder / "result.json", result)
    print(f"\n{'question':<38}{'truth':<9}{'before':<11}after")
    for row, old, new in list(zip(read_lines(test_file), before, after, strict=True))[:6]:
        question = row["conversations"][0]["value"]
        print(f"{question:<38}{old['answer']:<9}{old['response'].strip():<11}{new['response'].strip()}")
    print(
        f"\nAccuracy on {len(after)} held-out questions: {result['accuracy_before']:.0%} before, "
        f"{result['accuracy_after']:.0%} after, in {result['seconds']:.0f} s. See {folder / 'result.json'}"
    )


def prepare_folder(folder: Path) -> None:
    """Keep an earlier demo's results. Anything else that has their names is refused."""
    taken, result = [folder / name for name in _OWN if (folder / name).exists()], folder / "result.json"
    is_ours = (folder / _MARK).exists() or (result.is_file() and b'"accuracy_before"' in result.read_bytes())
    if taken and not is_ours:
        raise UserError(f"{taken[0]} is already there, and the demo did not make it: give another --output_dir")
    keep_earlier(folder, _OWN)
    (folder / _MARK).parent.mkdir(parents=True)
    (folder / _MARK).touch()


def teachers_view(model: str, folder: Path) -> dict[str, object]:
    """Some families never enlarge a frame, and `sdpo` would refuse a limit that changes nothing."""
    from open_r1_video.models.loading import load_family

    family, view = load_family(model), {**VIEW, "feature_cache_dir": folder / "data/features"}
    small, large = (family.fit_frame((SIDE, SIDE), 1, pixels) for pixels in (SIDE * SIDE, TEACHER_PIXELS))
    return view if small == large else {**view, "teacher_max_pixels": TEACHER_PIXELS}


def evaluate(model: str | Path, data: Path, folder: Path) -> list[dict[str, Any]]:
    cli.start("evaluate", {"model_name_or_path": model, "jsonl_path": data, "output_dir": folder, **PROMPT})
    return read_lines(folder / "predictions.jsonl")


if __name__ == "__main__":
    cli.run(main)
