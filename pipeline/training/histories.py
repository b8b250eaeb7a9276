"""Training slates, each with the clicks that its user had made before it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.scoring.ragged import PADDING, Ragged
from pipeline.training.data import NO_SLATE, Timeline, TrainingData

_HOUR = 3.6e9
RUN_LENGTH = 8


class History(NamedTuple):
    """Each user's last clicks, oldest first and then `PADDING`, with log(1 + age) of each."""

    items: Tensor
    log_ages: Tensor


@dataclass(frozen=True)
class Slates:
    """`earlier` counts the user's clicks before the slate began. `logged` is false if the log has no slates."""

    user: Tensor
    earlier: Tensor
    items: Tensor
    clicked: Tensor
    logged: bool


def _sorted_by(*keys: Tensor) -> Tensor:
    order = torch.arange(len(keys[0]), device=keys[0].device)
    for key in reversed(keys):
        order = order[key[order].argsort(stable=True)]
    return order


def _smallest(values: Tensor, groups: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amin", include_self=False)


class Histories:
    """Each user's clicked items in the order of their first click."""

    def __init__(self, data: TrainingData, length: int) -> None:
        assert data.timeline is not None
        self._data, self._timeline = data, data.timeline
        events = data.timeline
        pairs, pair = (events.user * data.items + events.item)[events.click].unique(return_inverse=True)
        user, item = pairs // data.items, pairs % data.items
        moment = _smallest(events.moment[events.click], pair, len(pairs))
        order = _sorted_by(user, moment)
        self._user, self._moment = user[order], moment[order]
        self._clicks = Ragged.from_pairs(self._user, item[order], data.users)
        self.counts = self._clicks.offsets.diff()
        self._length = min(length, int(self.counts.max()))

    def before(self, users: Tensor, counts: Tensor) -> History:
        """The last of each user's first `counts` clicks.

        Ages are hours back from the latest of them, to publication if known and else to the click. Without times,
        they are places in the history.
        """
        steps = torch.arange(self._length, device=users.device)
        lengths = counts.clamp(max=self._length)[:, None]
        last = (self._clicks.offsets[users] + counts - 1).clamp(min=0)[:, None]
        at = torch.minimum(last + 1 - lengths + steps, last)
        items = self._clicks.values[at]
        ages = (last - at).double()
        if self._timeline.timed:
            since = self._moment[at].double()
            if self._data.published is not None:
                published = self._data.published[items]
                since = torch.where(published.isnan(), since, published)
            ages = (self._moment[last] - since).clamp(min=0) / _HOUR
        return History(items.masked_fill(steps >= lengths, PADDING), ages.log1p().float())

    def slates(self, widest: int) -> Slates:
        """The slates that have a click and a history. One wider than `widest` is dealt into narrower ones.

        A log without slates gets runs of each user's consecutive clicks in their place.
        """
        logged = bool((self._timeline.slate != NO_SLATE).any())
        events = self._timeline if logged else self._runs()
        shown = events.slate != NO_SLATE
        cells, cell = (events.slate * self._data.items + events.item)[shown].unique(return_inverse=True)
        clicked = ~_smallest(~events.click[shown], cell, len(cells))
        ids, slate = (cells // self._data.items).unique(return_inverse=True)
        user = _smallest(events.user[shown], slate[cell], len(ids))
        earlier = self._count_before(user, _smallest(events.moment[shown], slate[cell], len(ids)))

        sizes = slate.bincount()
        pieces = (sizes + widest - 1) // widest
        place = torch.arange(len(slate), device=slate.device) - (sizes.cumsum(0) - sizes)[slate]
        piece = (pieces.cumsum(0) - pieces)[slate] + place % pieces[slate]
        source = torch.repeat_interleave(pieces)
        rows = torch.arange(len(source), device=slate.device)
        items = Ragged.from_pairs(piece, cells % self._data.items, len(source)).padded(rows)
        labels = Ragged.from_pairs(piece, clicked.long(), len(source)).padded(rows) == 1
        keep = labels.any(1) & (earlier[source] > 0)
        return Slates(user[source][keep], earlier[source][keep], items[keep], labels[keep], logged)

    def _runs(self) -> Timeline:
        user = self._user
        place = torch.arange(len(user), device=user.device) - self._clicks.offsets[user]
        # Runs start short and double, so that a user with few clicks still gives examples.
        starts = (place % RUN_LENGTH == 0) | ((place < RUN_LENGTH) & (place & (place - 1) == 0))
        click = torch.ones_like(starts)
        return Timeline(user, self._clicks.values, starts.cumsum(0), self._moment, click, self._timeline.timed)

    def _count_before(self, users: Tensor, moments: Tensor) -> Tensor:
        """How many clicks each user had made strictly before the moment."""
        distinct, order = torch.cat([self._moment, moments]).unique(return_inverse=True)
        keys = torch.cat([self._user, users]) * len(distinct) + order
        return torch.searchsorted(keys[: len(self._user)], keys[len(self._user) :]) - self._clicks.offsets[users]
