"""Which frames are shown and at what size, beside qwen-vl-utils; and check-data's verdict beside training's."""

import math
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from qwen_vl_utils import vision_process
from support.clips import noise_clip
from support.tiny import FAMILIES

from open_r1_video.data.dataset import Skip
from open_r1_video.data.media import checking
from open_r1_video.data.media.locator import Locator
from open_r1_video.data.media.visuals import MediaReader
from open_r1_video.data.messages import Media, Turn, parse_content
from open_r1_video.data.samples import Origin, Sample
from open_r1_video.errors import RowError, UserError
from open_r1_video.evaluation.config import EvaluateConfig
from open_r1_video.models.example_builder import ExampleBuilder
from open_r1_video.models.loading import load_family
from open_r1_video.models.view import Caps, Viewer
from open_r1_video.settings.prompts import PromptConfig
from open_r1_video.trainer import SDPOConfig

THEIRS = "qwen-vl-utils"
QWENS = [("qwen3", 16), ("qwen2_5", 14)]


@pytest.fixture(scope="module")
def families(tiny):
    return {name: load_family(tiny(name)) for name in FAMILIES}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return noise_clip(tmp_path_factory.mktemp("view") / "clip.mp4", 5, size=(72, 120))


def plan(family, item, caps=None, **settings):
    [media] = parse_content([item], Locator())
    return Viewer(family, PromptConfig(**settings), MediaReader()).plan(media, caps or Caps())


def assert_as_qwen_vl_utils(visual, item, patch):
    frames, metadata = vision_process.fetch_video(item, image_patch_size=patch, return_video_metadata=True)
    assert (list(visual.frames), visual.size) == (list(metadata["frames_indices"]), frames.shape[2:])


@pytest.mark.parametrize(("family", "patch"), QWENS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"total_pixels": 20_000},
        {"total_pixels": 20_000, "min_pixels": 3136},
        {"fps": 0.2, "min_frames": 7},
        {"fps": 0.2, "min_frames": 2},
        {"min_frames": 16, "max_frames": 6},
        {"nframes": 7},
        {"nframes": 5, "video_start": 1, "video_end": 3},
        {"resized_height": 150, "resized_width": 83, "total_pixels": 9000},
        {"resized_height": 20, "resized_width": 30},
    ],
    ids=str,
)
def test_one_setting_gives_the_frames_and_sizes_of_qwen_vl_utils(families, clip, family, patch, options):
    item = {"type": "video", "video": clip, **options}
    assert_as_qwen_vl_utils(plan(families[family], item, video_defaults=THEIRS), item, patch)


def test_the_offered_defaults_are_those_in_its_source():
    view = PromptConfig(video_defaults=THEIRS)
    assert (view.fps, view.max_frames, view.min_frame_tokens, view.max_video_tokens) == (
        vision_process.FPS,
        vision_process.FPS_MAX_FRAMES,
        vision_process.VIDEO_MIN_TOKEN_NUM,
        vision_process.MODEL_SEQ_LEN * 0.9,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"total_pixels": 20_000},
        {"total_pixels": 3000},
        {"min_frames": 11},
        {"resized_height": 300, "resized_width": 90},
    ],
    ids=str,
)
def test_an_items_settings_win_over_the_flags(families, clip, options):
    item = {"type": "video", "video": clip, **options}
    visual = plan(families["qwen3"], item, max_frames=4, max_video_tokens=24)
    assert_as_qwen_vl_utils(visual, {"fps": 1, "min_pixels": 3136, "total_pixels": 24 * 32**2, **item}, 16)


@pytest.mark.parametrize(("family", "patch"), QWENS)
def test_an_images_named_size_is_followed_until_the_prompt_must_shrink(families, media, family, patch):
    item = {"type": "image", "image": str(media / "still.png"), "resized_height": 150, "resized_width": 410}
    assert plan(families[family], item, max_pixels=5000).size[::-1] == vision_process.fetch_image(item, patch).size
    assert math.prod(plan(families[family], item, Caps(20_000)).size) <= 20_000
    with pytest.raises(RowError, match="both `resized_height` and `resized_width`"):
        plan(families[family], {**item, "resized_width": None})


@pytest.mark.parametrize(
    ("kind", "needed"),
    [(SDPOConfig, {"use_cpu": True, "bf16": False}), (EvaluateConfig, {"jsonl_path": "a", "predictions": "b"})],
)
def test_a_given_setting_wins_over_those_defaults_even_at_our_own_default(kind, needed):
    config = kind(video_defaults=THEIRS, max_frames=32, **needed)
    view = config.group(PromptConfig)
    assert (view.fps, view.max_frames, view.min_frame_tokens, config.frames_fps) == (2, 32, 128, 2)
    with pytest.raises(UserError, match=THEIRS):
        kind(video_defaults="qwen", **needed)


def damaged_clip(path, damaged_frame):
    """40 frames in 10 s that decode independently, of which one does not."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate=4)
        stream.height, stream.width, stream.pix_fmt = 32, 32, "rgb24"
        for _ in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        at = list(container.demux())[damaged_frame].pos
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:at] + bytes(40) + data[at + 40 :])
    return str(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_check_data_and_training_agree_on_which_media_is_usable(families, media, tmp_path, family):
    damaged, folder = damaged_clip(tmp_path / "damaged.mov", 17), tmp_path / "frames"
    folder.mkdir()
    for number in range(8):
        Image.new("RGB", (32, 32)).save(folder / f"{number}.png")
    (folder / "3.png").write_bytes(b"no picture")
    Image.new("RGB", (900, 2)).save(tmp_path / "thin.png")
    usable = {
        Media("video", damaged): False,
        Media("video", damaged, {"video_end": 3}): True,
        Media("video", damaged, {"video_start": 60}): False,
        Media("video", str(folder)): False,
        Media("video", str(folder), {"nframes": 2}): True,
        Media("image", str(tmp_path / "thin.png")): True,
        Media("image", str(media / "short.mp4")): False,
        Media("video", str(media / "short.mp4")): True,
        Media("video", str(media / "broken.mp4")): False,
    }
    samples = [Sample(Origin(0, "row", None, 1), (Turn("user", (each, "?")),)) for each in usable]
    opened, build = checking.open_all(samples, 1, 60), ExampleBuilder(families[family], PromptConfig())
    assert [not opened[checking.media_key(each)].problem for each in usable] == list(usable.values())
    assert [not isinstance(build(sample), Skip) for sample in samples] == list(usable.values())
