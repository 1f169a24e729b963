"""From a scene and a task to what the model takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from open_r1_video.data.dataset import Skip
from open_r1_video.data.media.visuals import MediaReader, Visual
from open_r1_video.data.messages import Media, Turn
from open_r1_video.driving.design import Design, add_tokens
from open_r1_video.driving.scenes import SPEED, TARGET_POINT, Scene, SceneSource
from open_r1_video.driving.tasks import Task, prompt_of
from open_r1_video.errors import RowError, one_line
from open_r1_video.models.family import Family
from open_r1_video.models.prompts import Control, Prompt, PromptEncoder
from open_r1_video.models.view import Caps, Viewer
from open_r1_video.settings.prompts import PromptConfig

TOP_SPEED, REACH = 17.8, 32.0  # the base variant scales speeds from 0 to this, and points within this, to ±1
_PICTURE_SIDE = 128


class Seen(NamedTuple):
    """A scene with its frame, at the size that the model sees."""

    scene: Scene
    visual: Visual
    pixels: np.ndarray


@dataclass(frozen=True)
class Inputs:
    seen: Seen
    task: Task
    prompt: Prompt
    values: dict[str, torch.Tensor]  # for each placeholder; in the base variant, for each encoder
    reply: list[int]


class InputBuilder:
    """It holds no weights, so loader workers can use it."""

    def __init__(self, family: Family, design: Design, config: PromptConfig) -> None:
        add_tokens(family)
        self.family, self.design, self.config = family, design, config
        self.encode = PromptEncoder(family)

    def __call__(self, item: SceneSource) -> Seen | Skip:
        try:
            return self.look(item.read())
        except RowError as error:
            return Skip(item.origin, one_line(error))

    def look(self, scene: Scene) -> Seen:
        if self.design.variant == "base" and scene.target_points is None:
            raise RowError("the base variant needs `target_points`")
        viewer = Viewer(self.family, self.config, MediaReader())
        visual = viewer.plan(Media("image", scene.image), Caps())
        return Seen(scene, visual, viewer.reader.pixels([visual])[visual])

    def inputs(self, seen: Seen, task: Task) -> Inputs:
        if self.design.variant == "base":
            return self._without_text(seen, task)
        parts, points = prompt_of(seen.scene, task, self.design.speed_as_text)
        prompt, reply = self.encode([Turn("user", (seen.visual, *parts))]), self.encode.reply(task.reply)
        if len(prompt.ids) + len(reply) > self.config.max_prompt_length:
            raise RowError(
                f"its prompt and reply have {len(prompt.ids) + len(reply)} tokens, "
                f"and --max_prompt_length is {self.config.max_prompt_length}"
            )
        speeds = sum(isinstance(part, Control) and part == SPEED for part in parts)
        values = {TARGET_POINT: torch.tensor(points).float(), SPEED: torch.full((speeds, 1), seen.scene.speed)}
        return Inputs(seen, task, prompt, values, reply)

    def _without_text(self, seen: Seen, task: Task) -> Inputs:
        points, placeholder = seen.scene.target_points, self.family.placeholder_ids[0]
        assert points is not None
        shown = self.family.tokenizer.encode(self.family.placeholder(seen.visual), add_special_tokens=False)
        prompt = Prompt([placeholder] * shown.count(placeholder), (Turn("user", (seen.visual,)),))
        route = route_picture(points) if self.design.route_encoder == "picture" else points / REACH
        values = {"speed": torch.tensor([[2 * seen.scene.speed / TOP_SPEED - 1]]), "route": torch.tensor(route).float()}
        return Inputs(seen, task, prompt, values, [])


def route_picture(points: np.ndarray) -> np.ndarray:
    """`[3, side, side]` from above: the way through the target points. The route's label would give a head away."""
    image = Image.new("RGB", (_PICTURE_SIDE, _PICTURE_SIDE))
    path = [((1 + y / REACH) * _PICTURE_SIDE / 2, (1 - x / REACH) * _PICTURE_SIDE / 2) for x, y in [(0, 0), *points]]
    draw = ImageDraw.Draw(image)
    draw.line(path, "white", 3)
    for place, colour in zip(path[1:], ("red", "lime"), strict=False):
        draw.circle(place, 3, colour)
    return np.asarray(image).transpose(2, 0, 1) / 255
