"""InternVL3 as transformers ships it. An image is a grid of tiles and a thumbnail; a video's frame is one tile."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from open_r1_video.data.media.video import Size
from open_r1_video.data.media.visuals import Visual
from open_r1_video.models.family import Family, Pixels, Processor, channels_first


class InternVL(Family):
    tower_modules = ("model.vision_tower", "model.multi_modal_projector")
    decoder_module = "model.language_model"

    def __init__(self, config: PreTrainedConfig, processor: Processor) -> None:
        super().__init__(config, processor)
        self.tile: int = config.vision_config.image_size[0]
        self.least_frame_tokens = config.image_seq_length

    @property
    def token_side(self) -> int:
        return round(self.config.vision_config.patch_size[0] / self.config.downsample_ratio)

    @property
    def placeholder_ids(self) -> tuple[int, ...]:
        return (self.config.image_token_id,)

    def fit_size(self, size: Size, min_pixels: int, max_pixels: int) -> Size:
        most = max(min(max_pixels // self.tile**2, self.processor.image_processor.max_patches), 1)
        columns, rows = get_optimal_tiled_canvas(size, (self.tile, self.tile), 1, most)
        return rows * self.tile, columns * self.tile

    def fit_frame(self, size: Size, min_pixels: int, max_pixels: int) -> Size:
        return self.tile, self.tile

    def placeholder(self, visual: Visual) -> str:
        if visual.kind == "image":
            tiles = self._tiles(visual)
            return self.processor.replace_image_token({"num_patches": [tiles + (tiles > 1)]}, 0)
        return self.processor.replace_video_token({"pixel_values_videos": [torch.empty(len(visual.frames))]}, 0)

    def encode(self, model: Any, visuals: Sequence[Visual], pixels: Pixels) -> list[torch.Tensor]:
        tiles = []
        for visual in visuals:
            frames, count = list(channels_first(pixels[visual], model.device)), self._tiles(visual)
            options = {"crop_to_patches": True, "min_patches": count, "max_patches": count, "return_tensors": "pt"}
            tiles.append(self.processor.image_processor(frames, **options)["pixel_values"])
        features = model.get_image_features(torch.cat(tiles), return_dict=True).pooler_output
        return [own.flatten(0, 1)[None] for own in features.split([len(each) for each in tiles])]

    def _tiles(self, visual: Visual) -> int:
        return visual.size[0] * visual.size[1] // self.tile**2
