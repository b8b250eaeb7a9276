"""Scoring rules that count clicks, and so are counted again by a refresh."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .linear import ItemScores
from .query import Update

# Far less than one click's worth, and well above float32's rounding.
_TIE_BREAK = 1e-3


@dataclass(frozen=True, eq=False)
class Popularity(ItemScores):
    """The number of users who clicked each item, or log(1 + that) if `logarithmic`."""

    logarithmic: bool = False

    @classmethod
    def of(cls, clicks: Tensor, *, logarithmic: bool = False) -> Self:
        return cls(clicks.float().log1p() if logarithmic else clicks.float(), logarithmic)

    def refreshed(self, update: Update) -> Self:
        return self.of(update.clicks, logarithmic=self.logarithmic)


@dataclass(frozen=True, eq=False)
class ClickRate(ItemScores):
    """Each item's clicks per showing, as if it also had `prior` showings at the overall rate."""

    prior: float

    @classmethod
    def of(cls, clicks: Tensor, non_clicks: Tensor, prior: float) -> Self:
        showings = clicks + non_clicks
        return cls((clicks + prior * clicks.sum() / showings.sum().clamp(min=1)) / (showings + prior), prior)

    def refreshed(self, update: Update) -> Self:
        assert update.non_clicks is not None
        return self.of(update.clicks, update.non_clicks, self.prior)


@dataclass(frozen=True, eq=False)
class Trending(ItemScores):
    """log(1 + clicks), where a click counts 2^(−age / half_life) and ages run back from the newest click.

    The logarithm changes no order, and keeps a few hot items from drowning the other components of a blend.
    """

    half_life: float

    @classmethod
    def of(cls, item: Tensor, time: Tensor, items: int, half_life: float) -> Self:
        """From each clicked pair's item and latest time. Times and `half_life` are in microseconds."""
        exponent = (time - time.max()).double() * (math.log(2) / half_life)
        newest = exponent.new_full((items,), -torch.inf).scatter_reduce_(0, item, exponent, "amax")
        log_clicks = newest + torch.zeros_like(newest).index_add_(0, item, (exponent - newest[item]).exp()).log()
        # Old clicks round to nothing, so each item's place in the exact order is added to keep that order.
        place = torch.searchsorted(log_clicks.sort().values, log_clicks) / items
        return cls((log_clicks.exp().log1p() + _TIE_BREAK * place).float(), half_life)

    def refreshed(self, update: Update) -> Self:
        return self.of(update.history.items.values, update.latest, update.items, self.half_life)
