"""How a player shows a stored frame: turned or mirrored by its display matrix, and stretched to square pixels."""

from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from PIL.Image import Transpose

if TYPE_CHECKING:
    import av

# By whether the axes swap, and then whether the shown picture's x and y run backwards.
_ORIENTATIONS = {
    (False, False, False): None,
    (False, True, False): Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Transpose.ROTATE_180,
    (True, False, False): Transpose.TRANSPOSE,
    (True, True, False): Transpose.ROTATE_270,
    (True, False, True): Transpose.ROTATE_90,
    (True, True, True): Transpose.TRANSVERSE,
}
_SWAP_AXES = {orientation for (swaps, _, _), orientation in _ORIENTATIONS.items() if swaps}


def orientation_of(frame: "av.VideoFrame") -> Transpose | None:
    """The nearest of the eight orientations. PyAV's `rotation` will not do: it reads a mirror as a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    swaps_axes = abs(b) + abs(c) > abs(a) + abs(d)
    return _ORIENTATIONS[(True, c < 0, b < 0) if swaps_axes else (False, a < 0, d < 0)]


def shown_size(frame: "av.VideoFrame", pixel_aspect: Fraction | None, orientation: Transpose | None) -> tuple[int, int]:
    """Height and width. As in FFmpeg, it is the stored width that stretches."""
    width = max(round(frame.width * (pixel_aspect or 1)), 1)
    return (width, frame.height) if orientation in _SWAP_AXES else (frame.height, width)
