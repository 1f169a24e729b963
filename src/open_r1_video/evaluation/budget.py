"""Telling the user, before any reply is made, that a token budget overrides a frame setting that they gave."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from open_r1_video.data.media.visuals import Visual
from open_r1_video.data.messages import media_in
from open_r1_video.data.samples import Sample
from open_r1_video.errors import RowError, notify
from open_r1_video.evaluation.builder import EvaluationBuilder
from open_r1_video.models.example_builder import ExampleBuilder, plan_turns
from open_r1_video.models.view import Caps
from open_r1_video.settings.prompts import View

_FRAME_FLAGS = ("fps", "max_frames", "max_pixels", "min_pixels", "max_video_tokens")
_ROWS_TRIED = 32  # opening every video would take minutes


def warn_of_overrides(builder: EvaluationBuilder, samples: Sequence[Sample], given: Collection[str]) -> None:
    """`given` names the flags that the user set. Rows from all over the data are planned, and none is decoded."""
    flags = [name for name in _FRAME_FLAGS if name in given]
    videos = [sample for sample in samples if sample.video] if flags else []
    tried, examples = videos[:: math.ceil(len(videos) / _ROWS_TRIED) or 1], defaultdict(list)
    for sample in tried:
        with contextlib.suppress(RowError):  # the evaluation will report it
            for budget, flag, shown in _overrides(builder.for_sample(sample), sample, flags):
                size = f"{shown.size[1]}x{shown.size[0]}"
                examples[budget, flag].append(f"row {sample.origin.id} gets {len(shown.frames)} frames of {size}")
    for (budget, flag), rows in examples.items():
        notify(
            f"Warning: {budget} overrides --{flag} {getattr(builder.config, flag)} "
            f"in {len(rows)} of the {len(tried)} rows tried: {rows[0]}."
        )


def _overrides(builder: ExampleBuilder, sample: Sample, flags: Sequence[str]) -> Iterator[tuple[str, str, Visual]]:
    """Each budget that takes something from a flag, the flag, and the video as the model will see it."""
    viewer, config = builder.viewer(), builder.config
    turns = plan_turns(sample.turns, viewer)
    planned, shown = (
        next(visual for visual in media_in(each) if visual.kind == "video")
        for each in (turns, builder.fit_media(turns, viewer, "the prompt"))
    )
    view = replace(config.group(View), max_video_tokens=10**9)
    unbudgeted = replace(viewer, view=view).plan(planned.media, Caps())
    most = int(min(planned.media.options.get("max_pixels", math.inf), config.max_pixels))
    size = builder.family.fit_frame(viewer.reader.size(planned.media), min(config.min_pixels, most), most)
    steps = {
        "the limit on one frame's tokens": (replace(unbudgeted, size=size), unbudgeted),
        f"--max_video_tokens {config.max_video_tokens}": (unbudgeted, planned),
        f"--max_prompt_length {config.max_prompt_length}": (planned, shown),
    }
    for budget, (before, after) in steps.items():
        has_fewer, is_smaller = len(after.frames) < len(before.frames), math.prod(after.size) < math.prod(before.size)
        is_overridden = {
            "fps": has_fewer,
            "max_frames": has_fewer,
            "max_pixels": is_smaller,
            "min_pixels": is_smaller and math.prod(after.size) < config.min_pixels,
            "max_video_tokens": before is planned and (has_fewer or is_smaller),
        }
        yield from ((budget, flag, shown) for flag in flags if is_overridden[flag])
