"""The modules that carry numbers into a language model's sequence, and waypoints out of it."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from open_r1_video.driving.geometry import ROUTE_POINTS, SPEED_POINTS
from open_r1_video.driving.scenes import SPEED, TARGET_POINT, require_count
from open_r1_video.driving.tasks import MODES
from open_r1_video.errors import RowError

QUERIES = ROUTE_POINTS + SPEED_POINTS


class _Layers(nn.Sequential):
    def __init__(self, widths: Sequence[int], activation: type[nn.Module], last_bias: bool = True) -> None:
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise(widths[:-1]):
            layers += [nn.Linear(before, after), activation()]
        super().__init__(*layers, nn.Linear(widths[-2], widths[-1], bias=last_bias))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.to(next(self.parameters())))


class WaypointInputAdaptor(_Layers):
    """`[..., 2]` to `[..., width]`."""

    def __init__(self, width: int) -> None:
        super().__init__((2, 256, 512, width), nn.ReLU)


class VectorInputAdaptor(_Layers):
    """`[..., 1]` to `[..., width]`."""

    def __init__(self, width: int) -> None:
        super().__init__((1, 256, width), nn.ReLU)


class RouteEncode(nn.Module):
    """`[rows, 3, height, width]` pictures to `[rows, 1, width]`."""

    def __init__(self, width: int) -> None:
        from torchvision.models import resnet18

        super().__init__()
        # With BatchNorm a row's output would depend on its batch, and a run's result on its number of ranks.
        self.resnet = resnet18(num_classes=width, norm_layer=lambda channels: nn.GroupNorm(32, channels))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.resnet(pictures.to(next(self.parameters())))[:, None]


class LanguageAdaptor(nn.Module):
    """Embeds ids, with each placeholder's value in its place.

    It holds the added tokens' embeddings itself, so they train under LoRA and the backbone keeps its vocabulary.
    """

    def __init__(self, width: int, token_ids: Mapping[str, int], speed_as_text: bool = True) -> None:
        super().__init__()
        self.token_ids = dict(token_ids)
        self.points = WaypointInputAdaptor(width)
        self.speed = None if speed_as_text else VectorInputAdaptor(width)
        self.modes = _learnt_tokens(len(MODES), width)

    def forward(
        self,
        embed: Callable[[Tensor], Tensor],
        ids: Tensor,
        values: Sequence[Mapping[str, Tensor]],
        names: Sequence[str],
    ) -> Tensor:
        """`ids` is `[rows, length]`. A row's `values` give `[n, 2]` for its target points and `[n, 1]` for speeds."""
        places = {token: ids == number for token, number in self.token_ids.items()}
        embeds = embed(ids.masked_fill(torch.stack(list(places.values())).any(0), 0))
        # Every module runs, if only on nothing: ranks hang unless all run the same modules.
        for token, encoder, size in ((TARGET_POINT, self.points, 2), (SPEED, self.speed, 1)):
            given = [row.get(token, torch.zeros(0, size)) for row in values]
            for name, count, own in zip(names, places[token].sum(1).tolist(), given, strict=True):
                try:
                    require_count(token, count, len(own) if encoder else 0)
                except RowError as error:
                    raise RowError(f"{name}: {error}") from None
            if encoder:
                embeds = embeds.masked_scatter(places[token][..., None], encoder(torch.cat(given)).to(embeds.dtype))
        is_mode = places[MODES[0]] | places[MODES[1]]
        return embeds.masked_scatter(is_mode[..., None], self.modes(places[MODES[1]][is_mode].long()).to(embeds.dtype))

    @staticmethod
    def predicting(hidden: Tensor, prompts: Sequence[int], replies: Sequence[int]) -> Tensor:
        """Of `[rows, length, width]`, the states that the text loss is taken on, given each row's two lengths."""
        return torch.cat([own[at - 1 : at - 1 + n] for own, at, n in zip(hidden, prompts, replies, strict=True)])


class Waypoints(NamedTuple):
    route: Tensor  # [rows, 20, 2]
    waypoints: Tensor  # [rows, 10, 2]


class DrivingAdaptor(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.queries = _learnt_tokens(QUERIES, width)
        self.route_head = _Layers((width, 512, 256, 2), nn.SiLU, last_bias=False)
        self.speed_head = _Layers((width, 256, 2), nn.SiLU, last_bias=False)

    def forward(self, rows: int) -> Tensor:
        return self.queries(torch.arange(QUERIES, device=self.queries.weight.device)).expand(rows, -1, -1)

    def read(self, hidden: Tensor) -> Waypoints:
        """From the queries' states. The heads give steps, which are summed in fp32."""
        steps = self.route_head(hidden[:, :ROUTE_POINTS]), self.speed_head(hidden[:, ROUTE_POINTS:])
        return Waypoints(*(each.float().cumsum(1) for each in steps))

    @staticmethod
    def losses(predicted: Waypoints, true: Waypoints) -> list[Tensor]:
        """`[rows]` for each head: smooth L1, as a mean over the coordinates."""
        pairs = zip(predicted, true, strict=True)
        return [F.smooth_l1_loss(one, other.to(one), reduction="none").mean((1, 2)) for one, other in pairs]


class AdaptorList:
    """Several adaptors' sequences as one, with all padding moved to its end."""

    def __init__(self, parts: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        """Each part is `[rows, length, width]`, with a mask of its real tokens unless all are."""
        masks = [each.new_ones(each.shape[:2], dtype=torch.bool) if mask is None else mask for each, mask in parts]
        self.lengths, real = [mask.shape[1] for mask in masks], torch.cat(masks, 1)
        self.row_lengths: list[int] = real.sum(1).tolist()
        self.order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        joined = torch.cat([each.to(parts[0][0].dtype) for each, _ in parts], 1)
        self.embeds = joined.take_along_dim(self.order[:, : max(self.row_lengths), None], 1)

    def split(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Each part's outputs, in the places of its inputs."""
        whole = F.pad(hidden, (0, 0, 0, self.order.shape[1] - hidden.shape[1]))
        return whole.take_along_dim(self.order.argsort(1)[..., None], 1).split(self.lengths, 1)


def _learnt_tokens(count: int, width: int) -> nn.Embedding:
    """A module, not a bare parameter, so that ZeRO-3 gathers it."""
    return nn.Embedding.from_pretrained(0.02 * torch.randn(count, width), freeze=False)
