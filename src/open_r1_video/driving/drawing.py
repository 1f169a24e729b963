"""A prediction as one picture: the camera's frame, the waypoints from above, and the model's words."""

import textwrap

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from open_r1_video.data.media.pictures import open_picture
from open_r1_video.driving.model import Prediction
from open_r1_video.driving.scenes import Scene

_SIDE, _WORDS, _MARGIN = 360, 104, 10
_ROUTE, _SPEED, _EXPERT, _TARGET, _INK = "#0072b2", "#d55e00", "#999999", "#009e73", "#222222"


def draw_prediction(scene: Scene, found: Prediction, asked: str = "") -> Image.Image:
    frame = ImageOps.contain(open_picture(scene.image), (2 * _SIDE, _SIDE))
    font = ImageFont.load_default(14)
    page = Image.new("RGB", (frame.width + _SIDE, _SIDE + _WORDS), "white")
    page.paste(frame, (0, (_SIDE - frame.height) // 2))
    page.paste(_from_above(scene, found, font), (frame.width, 0))
    said = (f"{scene.origin.id}, at {scene.speed:.1f} m/s. {asked}", 2), (found.text, 3)
    lines = [line for text, most in said for line in textwrap.wrap(text, page.width // 8, max_lines=most)]
    ImageDraw.Draw(page).multiline_text((_MARGIN, _SIDE + _MARGIN), "\n".join(lines), _INK, font)
    return page


def _from_above(scene: Scene, found: Prediction, font: ImageFont.FreeTypeFont | ImageFont.ImageFont) -> Image.Image:
    layers = [("route", found.route, _ROUTE, 2), ("speed waypoints", found.waypoints, _SPEED, 4)]
    if scene.expert:
        layers.insert(0, ("expert", scene.expert.waypoints, _EXPERT, 6))
    if scene.target_points is not None:
        layers.insert(0, ("target points", scene.target_points, _TARGET, 6))
    driven = np.nan_to_num(np.vstack([found.waypoints, *(scene.expert or ())]), posinf=0, neginf=0)
    reach = max(40.0, 1.1 * driven[:, 0].max(), 2.2 * np.abs(driven[:, 1]).max())
    scale, ego = 0.9 * _SIDE / reach, (_SIDE / 2, 0.92 * _SIDE)
    image = Image.new("RGB", (_SIDE, _SIDE), "#f6f6f6")
    draw = ImageDraw.Draw(image)
    for metres in np.arange(4) * 10 * round(reach / 40):
        draw.line([(0, ego[1] - metres * scale), (_SIDE, ego[1] - metres * scale)], "#dddddd")
        draw.text((_SIDE - 4, ego[1] - metres * scale), f"{metres} m", "#777777", font, "rd")
    draw.rectangle([ego[0] - scale, ego[1] - 2.5 * scale, ego[0] + scale, ego[1] + 2.5 * scale], outline=_INK)
    for row, (name, points, colour, radius) in enumerate(layers):
        for x, y in points[(np.abs(points) < 2 * reach).all(1)]:
            draw.circle((ego[0] + y * scale, ego[1] - x * scale), radius, colour)
        draw.circle((_MARGIN + 4, _MARGIN + 8 + 18 * row), 4, colour)
        draw.text((_MARGIN + 14, _MARGIN + 18 * row), name, _INK, font)
    return image
