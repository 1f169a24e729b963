"""Still images, and videos that are kept as folders or lists of them."""

import io
import os
import re
import struct
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from open_r1_video.data.media.locator import is_picture
from open_r1_video.data.media.video import VideoIndex, require_bounded
from open_r1_video.errors import RowError


def open_picture(source: str | bytes | Image.Image) -> Image.Image:
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image,
        ):
            return _upright_rgb(image)
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        name = source if isinstance(source, str) else "given in the row"
        raise RowError(f"cannot read the image {name}: {error}") from None


def frames_in(folder: str) -> list[str]:
    """In the order of the numbers in their names, so that 2.jpg comes before 10.jpg."""

    def order(name: str) -> list[str | int]:
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]

    try:
        names = [name for name in os.listdir(folder) if is_picture(name) and not name.startswith(".")]
    except OSError as error:
        raise RowError(f"cannot read the folder {folder}: {error.strerror}") from None
    if not names:
        raise RowError(f"the video {folder} is a folder with no frames in it")
    return [os.path.join(folder, name) for name in sorted(names, key=order)]


def index_frames(files: Sequence[str], rate: float) -> VideoIndex:
    ticks, size = np.arange(len(files)), open_picture(files[0]).size[::-1]
    return VideoIndex(os.path.dirname(files[0]), size, ticks / rate, len(files) / rate, ticks, files=tuple(files))


def _upright_rgb(stored: Image.Image) -> Image.Image:
    require_bounded(*stored.size)
    image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        image = _eight_bit_grey(image, _declared_white(stored))
    if image.has_transparency_data:  # on white, or dark text on a clear ground would vanish
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _declared_white(image: Image.Image) -> int | None:
    """None for 32-bit integers and floats, whose type says nothing of their range."""
    if image.mode.startswith("I;16"):
        return 2 ** getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0] - 1  # a TIFF may have 12
    return 65535 if image.format == "PPM" and image.mode == "I" else None


def _eight_bit_grey(image: Image.Image, white: float | None) -> Image.Image:
    """Without a declared white, the first usual range that holds the values is taken, or else their own."""
    values = np.asarray(image, np.float32)
    black = 0.0
    if white is None:
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        usual = (1, 255) if image.mode == "F" else (255, 65535)
        black, white = next(((0, top) for top in usual if low >= 0 and high <= top), (low, high))
    grey = np.nan_to_num((values - black) * (255 / (white - black or 1))).clip(0, 255).round()
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.astype(np.uint8))
