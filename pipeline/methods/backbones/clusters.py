"""k-means on the device."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_ROUNDS = 25
_STARTS = 4


def cluster(points: Tensor, known: Tensor, count: int) -> Tensor:
    """Fit up to `count` centres to the `known` points, and give every point the number of its nearest."""
    fitted = points[known] if known.any() else points
    trials = [_lloyd(fitted, _spread_out(fitted, count)) for _ in range(_STARTS)]
    centres = min(trials, key=lambda centres: float(torch.cdist(fitted, centres).amin(1).square().sum()))
    return torch.cdist(points, centres).argmin(1)


def _spread_out(points: Tensor, count: int) -> Tensor:
    """k-means++: each start is drawn by its squared distance from those before."""
    centres = points[torch.randint(len(points), (1,), device=points.device)]
    for _ in range(count - 1):
        gaps = torch.cdist(points, centres).amin(1).square()
        centres = torch.cat([centres, points[torch.multinomial(gaps + 1e-12, 1)]])
    return centres


def _lloyd(points: Tensor, centres: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        members = one_hot(torch.cdist(points, centres).argmin(1), len(centres)).T.float()
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members @ points / sizes.clamp(min=1), centres)
    return centres
