"""Three tasks on a folder of photographs, in which no training row has an answer."""

import itertools
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rapidfuzz.distance import LCSseq

from open_r1_video.data.formats.files import read_rows, write_lines
from open_r1_video.data.media.visuals import Visual
from open_r1_video.errors import UserError
from open_r1_video.models.family import Pixels
from open_r1_video.models.smolvlm import SmolVLM

Row = dict[str, Any]
Pictures = Mapping[str, Sequence[tuple[str, str]]]  # for each split, every picture's path and label

SPLITS = ("train", "validation", "test")
_LENGTHS, _LONGER_LENGTHS = (3, 4, 5), (6, 7)


def read_pictures(folder: Path) -> Pictures:
    """From `labels.csv`, which has the columns image, label and split."""
    file = folder / "labels.csv"
    rows = [row.value for row in read_rows(str(file))]
    if not all(isinstance(row, Mapping) and row.get("image") and row.get("label") and row.get("split") for row in rows):
        raise UserError(f"every line of {file} needs an image, a label and a split")
    pictures = {
        split: [(str(folder.resolve() / row["image"]), str(row["label"])) for row in rows if row["split"] == split]
        for split in SPLITS
    }
    if missing := [split for split in SPLITS if not pictures[split]]:
        raise UserError(f"{file} has no picture whose split is {missing[0]}")
    return pictures


def write_pictures(folder: Path, pictures: Pictures, question: str) -> dict[str, Path]:
    """One row for each picture."""
    return _write(folder, pictures, question, {split: [[each] for each in own] for split, own in pictures.items()})


def write_clips(folder: Path, pictures: Pictures, question: str) -> dict[str, Path]:
    """Clips in which pictures of different things pass in turn. `longer` has more than any clip that is trained on."""
    clips = {split: _deal(pictures[split], _LENGTHS, split) for split in SPLITS}
    clips["train"] += [clip for again in "123" for clip in _deal(pictures["train"], _LENGTHS, again)]
    clips["longer"] = _deal(pictures["test"], _LONGER_LENGTHS, "longer")
    return _write(folder, pictures, question, clips)


def score(completion: str, row: Mapping[str, Any]) -> float | None:
    """The share of the things shown that the reply names in their order. Naming more than were shown gains nothing."""
    if not row.get("things"):
        return None
    pattern = "|".join(map(re.escape, sorted(row["kinds"], key=len, reverse=True)))
    named = list(dict.fromkeys(re.findall(rf"\b({pattern})(?:e?s)?\b", completion.lower())))
    return LCSseq.similarity(named[: len(row["things"])], row["things"]) / len(row["things"])


def encode_frames_once() -> None:
    """For this process: SmolVLM encodes each frame by itself, so a picture's cached features serve every clip."""
    plain = SmolVLM.encode

    def encode(self: SmolVLM, model: Any, visuals: Sequence[Visual], pixels: Pixels) -> list[torch.Tensor]:
        features = []
        for visual in visuals:
            image = replace(visual.media, kind="image")
            stills = {Visual(image, visual.size, (at,)): frame[None] for at, frame in enumerate(pixels[visual])}
            found = self.feature_cache.features(
                model, stills, lambda new, own=stills: {each: plain(self, model, [each], own)[0] for each in new}
            )
            features.append(torch.cat([found[each] for each in stills], dim=1))
        return features

    SmolVLM.encode = encode


def _deal(pictures: Sequence[tuple[str, str]], lengths: Sequence[int], seed: str) -> list[list[Any]]:
    """No picture is in two clips: those would count as one video, and could not be swapped."""
    rng, clips, left = random.Random(seed), [], {}
    for picture in rng.sample(pictures, len(pictures)):
        left.setdefault(picture[1], []).append(picture)
    for length in itertools.cycle(lengths):
        labels = [label for label in sorted(left) if left[label]]
        if len(labels) < length:
            break
        clips.append([left[label].pop() for label in rng.sample(labels, length)])
    return clips


def _write(folder: Path, pictures: Pictures, question: str, shown: Mapping[str, Sequence[Any]]) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    kinds = sorted({label.lower() for own in pictures.values() for _, label in own})

    def row(split: str, number: int, frames: Sequence[tuple[str, str]]) -> Row:
        paths, things = [path for path, _ in frames], [label.lower() for _, label in frames]
        media = {"image": paths[0]} if len(paths) == 1 else {"video": paths}
        truth = {"answer": ", ".join(things), "things": things, "kinds": kinds}
        return {"id": f"{split}-{number}", **media, "question": question, **({} if split == "train" else truth)}

    for split, own in shown.items():
        write_lines(folder / f"{split}.jsonl", (row(split, number, frames) for number, frames in enumerate(own)))
    return {split: folder / f"{split}.jsonl" for split in shown}
