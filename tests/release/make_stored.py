"""Write `stored.tar.xz` and `run_files.yaml`. With RELEASE a checkout of 9b8b854 after `bash scripts/setup.sh`:

    cd tests && $RELEASE/.venv/bin/python -m release.make_stored

The archive holds a tiny model, its data, and an output folder for each run in `runs.py`. The files are as the release
wrote them, except that absolute paths are made relative, and that the last checkpoint, drawings and libraries'
boilerplate are left out. To pin a later release, add another archive: this one must never be made by newer code.
"""

import dataclasses
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as tf
import yaml
from PIL import Image
from support.driving import scene_row
from support.tiny import qwen

from open_r1_video.models import rollout, sampling
from open_r1_video.trainer import SDPOConfig
from release import runs
from release.interface import ROOT

HEADER = """\
# The keys in the files that the first release's runs wrote, for each run in runs.py. More may be added.
# Written by make_stored.py, which gives the command. Settings that come unchanged from transformers are left out.
"""
OUR_FILES = ("*.jsonl", "config.yaml", "summary.json", "result.json", "driving.json", "checkpoint-*/checkpoint.json")
BOILERPLATE = ("README.md", "zero_to_fp32.py", "zero_to_torch.py")
REWARD = """\
def letters(completions, **row_fields):
    return [sum(map(ord, completion[0]["content"])) % 7 for completion in completions]
"""


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_model(folder):
    """A Qwen3-VL of width 8, with patches of 4 pixels."""
    config, processor = qwen("qwen3", tied=True)
    text, vision = config.text_config, config.vision_config
    text.hidden_size, text.intermediate_size, text.head_dim, text.initializer_range = 8, 16, 8, 0.3
    text.rope_parameters["mrope_section"] = [2, 1, 1]
    vision.hidden_size = vision.intermediate_size = vision.out_hidden_size = 8
    vision.num_heads, vision.deepstack_visual_indexes = 1, [0]
    vision.patch_size = processor.image_processor.patch_size = processor.video_processor.patch_size = 4
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    # Many stop tokens, so that completions end at different times.
    model.generation_config.eos_token_id = [processor.tokenizer.eos_token_id, *range(100, 130)]
    model.generation_config.pad_token_id = processor.tokenizer.pad_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_data(folder):
    """The videos are folders of PNG frames, as a video decoder's colours may depend on the CPU."""
    rng = np.random.default_rng(0)
    for name in ("still.png", *(f"clip{clip}/{frame}.png" for clip in range(3) for frame in range(4))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 6, 3), np.uint8).repeat(4, 0).repeat(4, 1)).save(folder / name)

    def row(number, **media):
        question = f"Which is number {number}?\nA. Left\nB. Right"
        reply = f"<think>It has {number} dots.</think><answer>{'AB'[number % 2]}</answer>"
        turns = [{"from": "human", "value": question}, {"from": "gpt", "value": reply}]
        moments = {"temporal_grounding": {"00:01-00:02": "It turns."}} if "video" in media else {}
        return {"id": f"row{number}", **media, "conversations": turns, **moments}

    files = {
        "rows.jsonl": [
            *(row(number, video=f"clip{number % 2}") for number in range(7)),
            row(7, image="still.png"),
            row(8, video="missing.mp4"),
        ],
        "held_out.jsonl": [row(9, video="clip2"), row(10, video="clip2")],
        "scenes.jsonl": [scene_row(f"scene{n}", 2.0 + n, 30.0 * (-1) ** n) for n in range(6)],
    }
    for name, rows in files.items():
        write_lines(folder / name, rows)
    (folder / "reward.py").write_text(REWARD)
    shutil.copy(ROOT / "ds_configs/zero3.json", folder)


def sample_clear_of_ties(logits, draws):
    """A draw at the very edge of a token's share could give another token on another CPU."""
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    margin = (cumulative - draws[:, None] * cumulative[:, -1:]).abs().min()
    assert margin > 1e-5, f"a draw is {margin:.1e} from another token: choose another seed in runs.py"
    return sampling.sample(logits, draws)


def tidy(work):
    for folder in [*work.glob(f"*/checkpoint-{runs.LAST_STEP}"), *work.rglob("__pycache__")]:
        shutil.rmtree(folder)
    for file in [file for file in work.rglob("*") if file.is_file()]:
        if file.name in BOILERPLATE or file.match("driving_predictions/*.png"):
            file.unlink()
            continue
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_bytes(file.read_bytes().replace(f"{work}/".encode(), b""))
        for path in (work, ROOT, sys.prefix):
            assert str(path).encode() not in file.read_bytes(), f"{file} names {path}"
    for file in work.glob("*/checkpoint-*/checkpoint.json"):
        manifest = json.loads(file.read_bytes())
        kept = [name for name in manifest["files"] if name not in BOILERPLATE]
        manifest["files"] = {name: (file.parent / name).stat().st_size for name in kept}
        file.write_text(json.dumps(manifest, indent=2))


def list_keys(folder):
    inherited = set(dataclasses.fields(SDPOConfig)) & set(dataclasses.fields(tf.TrainingArguments))
    files = [file for pattern in OUR_FILES for file in folder.glob(pattern)]
    keys = {str(file.relative_to(folder)): runs.keys_in(file) for file in files}
    if "config.yaml" in keys:
        keys["config.yaml"] -= {field.name for field in inherited}
    return {name: sorted(found) for name, found in keys.items()}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary).resolve()
        write_model(work / "model")
        write_data(work / "data")
        with mock.patch.object(rollout, "sample", sample_clear_of_ties):
            for name, (command, settings) in (runs.TRAINING | runs.INFERENCE).items():
                runs.run(command, work, output_dir=name, **settings)
        runs.run_on_two_ranks("sdpo", work, output_dir="zero3", **runs.ZERO3)
        write_lines(work / "predicted.jsonl", runs.predict_in_python(work))
        tidy(work)
        keys = {name: list_keys(work / name) for name in runs.TRAINING | runs.INFERENCE}
        runs.RUN_FILES.write_text(HEADER + yaml.safe_dump(keys, default_flow_style=None, width=116))
        with tarfile.open(runs.ARCHIVE, "w:xz", preset=9) as archive:
            for folder in sorted(work.iterdir()):
                archive.add(folder, folder.name, filter=anonymous)


if __name__ == "__main__":
    main()
