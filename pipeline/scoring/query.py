"""What a scorer is asked: a user, a history of clicks, or both."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .frozen import Frozen
from .ragged import PADDING, Ragged

_HOUR = 3.6e9

Mark = Literal["engaged", "like"]
MARKS: tuple[Mark, ...] = ("engaged", "like")


class Recent(NamedTuple):
    """A row for each user: the places of their last clicks, oldest first, which are real, and log(1 + age) of each."""

    places: Tensor
    real: Tensor
    log_ages: Tensor


@dataclass(frozen=True, eq=False)
class ClickHistory(Frozen):
    """Each user's clicked items, in the order of their first click.

    `moments` has a value for each of those: microseconds if the log is `timed`, and else the place in the files.
    `published` has one for each item of the catalogue, with NaN where it is unknown. `marks` has a row for each click
    and a column for each of `MARKS`. Where they are not known, as for a visitor's fresh clicks, a click has them all.
    """

    items: Ragged
    moments: Tensor
    timed: bool
    published: Tensor | None = None
    marks: Tensor | None = None

    @classmethod
    def of(cls, user: Tensor, item: Tensor, moment: Tensor, users: int, timed: bool, published: Tensor | None) -> Self:
        """From a value for each clicked pair. Clicks at the same moment keep the order that they come in."""
        order = moment.argsort(stable=True)
        order = order[user[order].argsort(stable=True)]
        return cls(Ragged.from_pairs(user[order], item[order], users), moment[order], timed, published)

    def take(self, users: Tensor) -> Self:
        return self.regrouped(*self.items.places(users), len(users))

    def regrouped(self, rows: Tensor, places: Tensor, count: int) -> Self:
        """The clicks at these `places`, as the histories of `count` users. `rows` ascends, and says whose each is."""
        items, marks = self.items.values[places], None if self.marks is None else self.marks[places]
        return replace(self, items=Ragged.from_pairs(rows, items, count), moments=self.moments[places], marks=marks)

    def followed_by(self, fresh: Ragged, moment: Tensor) -> Self:
        """Each user's history, with their row of `fresh` clicks added at `moment` unless it has them already."""
        users = torch.arange(len(fresh.offsets) - 1, device=moment.device)
        (old_rows, old), (new_rows, new) = self.items.pairs(users), fresh.pairs(users)
        is_new = ~torch.isin((new_rows << 32) + new, (old_rows << 32) + old)
        count = int(is_new.sum())
        longer = replace(
            self,
            items=Ragged(self.items.offsets, torch.cat([old, new[is_new]])),
            moments=torch.cat([self.moments, moment.expand(count)]),
            marks=None if self.marks is None else pad(self.marks, (0, 0, 0, count), value=True),
        )
        return longer.regrouped(*torch.cat([old_rows, new_rows[is_new]]).sort(stable=True), len(users))

    def marked(self, mark: Mark) -> Tensor:
        """Whether each click has the mark."""
        if self.marks is None:
            return torch.ones_like(self.moments, dtype=torch.bool)
        return self.marks[:, MARKS.index(mark)]

    def only(self, kept: Tensor) -> Self:
        """The clicks where `kept` is true."""
        lengths = self.items.offsets.diff()
        return self.regrouped(torch.repeat_interleave(lengths)[kept], kept.nonzero()[:, 0], len(lengths))

    def recent(self, users: Tensor, counts: Tensor, length: int) -> Recent:
        """The last `length` of each user's first `counts` clicks.

        Ages are hours back from the latest of them, to publication if known and else to the click. Without times,
        they are places in the history.
        """
        steps = torch.arange(length, device=users.device)
        lengths = counts.clamp(max=length)[:, None]
        last = (self.items.offsets[users] + counts - 1).clamp(min=0)[:, None]
        at = torch.minimum(last + 1 - lengths + steps, last)
        ages = (last - at).double()
        if self.timed:
            since = self.moments[at].double()
            if self.published is not None:
                published = self.published[self.items.values[at]]
                since = torch.where(published.isnan(), since, published)
            ages = (self.moments[last] - since).clamp(min=0) / _HOUR
        return Recent(at, steps < lengths, ages.log1p().float())


@dataclass(frozen=True, eq=False)
class StandIns(Frozen):
    """For each item of today's catalogue, the trained items that stand in for it, the likest first.

    A trained item stands for itself. A new item is the mean of a few trained ones under `weights`, or has none if
    nothing is known about it.
    """

    items: Ragged
    weights: Tensor

    def mix(self, table: Tensor, items: Tensor | None = None) -> Tensor:
        """The rows of these items, or of the whole catalogue, from a table with a row for each trained item."""
        if items is None:
            return self.items.sum_of(table, self.weights)
        return self.items.take(items).sum_of(table, self.weights[self.items.places(items)[1]])

    def scores(self, trained: Tensor) -> Tensor:
        """Scores (Q, today's items) from scores over the trained catalogue. Items without stand-ins come last."""
        nearest, mixed, sources, mixes, weights, unknown = self._layout
        scores = trained.gather(1, nearest.expand(len(trained), -1))
        if len(mixed):
            columns = trained.gather(1, sources.expand(len(trained), -1)).T.contiguous()
            scores.scatter_(1, mixed.expand(len(trained), -1), mixes.sum_of(columns, weights).T)
        if len(unknown):
            scores.scatter_(1, unknown.expand(len(trained), -1), trained.amin(1, keepdim=True).expand(-1, len(unknown)))
        return scores

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor, Ragged, Tensor, Tensor]:
        """Most items have one stand-in, whose score is copied. Only the others need sums, over a few `sources`."""
        lengths = self.items.offsets.diff()
        nearest, mixed = pad(self.items.values, (0, 1))[self.items.offsets[:-1]], (lengths > 1).nonzero()[:, 0]
        rows, places = self.items.places(mixed)
        sources, inverse = self.items.values[places].unique(return_inverse=True)
        mixes = Ragged.from_pairs(rows, inverse, len(mixed))
        return nearest, mixed, sources, mixes, self.weights[places], (lengths == 0).nonzero()[:, 0]


@dataclass(frozen=True)
class Query:
    """A few queries. Query q has every click so far in row q of `history`, and what must not be listed in `seen`.

    `users` has each query's row among the scorer's users, or `PADDING` for a user that it was not trained on. With
    `stand_ins`, the items are those of today's catalogue and not the scorer's.
    """

    users: Tensor
    history: ClickHistory
    seen: Ragged
    stand_ins: StandIns | None = None

    @classmethod
    def of(cls, users: Tensor, fresh: Ragged, history: ClickHistory, seen: Ragged, newest: Tensor) -> Self:
        """Each user's stored clicks, and then their `fresh` ones, which count as made at the `newest` event."""
        known = (users != PADDING).nonzero()[:, 0]
        rows, places = history.items.places(users[known])
        past = history.regrouped(known[rows], places, len(users))
        rows, items = seen.pairs(users[known])
        fresh_rows = torch.repeat_interleave(fresh.offsets.diff())
        pairs = torch.cat([(known[rows] << 32) + items, (fresh_rows << 32) + fresh.values]).unique()
        return cls(users, past.followed_by(fresh, newest), Ragged.from_pairs(pairs >> 32, pairs % 2**32, len(users)))

    @property
    def rows(self) -> Tensor:
        """The queries' own numbers, by which the scorer that answers them is asked."""
        return torch.arange(len(self.users), device=self.users.device)

    @property
    def lengths(self) -> Tensor:
        return self.history.items.offsets.diff()

    def sum_of(self, table: Tensor) -> Tensor:
        """For each query, the sum of its clicked items' rows in a table with a row for each trained item."""
        clicks, weights = self.trained_clicks()
        return clicks.sum_of(table, weights)

    def trained_clicks(self) -> tuple[Ragged, Tensor | None]:
        """Each query's clicks as trained items, with a weight for each if they are stand-ins."""
        clicks = self.history.items
        if self.stand_ins is None:
            return clicks, None
        click, places = self.stand_ins.items.places(clicks.values)
        trained = Ragged(torch.searchsorted(click, clicks.offsets), self.stand_ins.items.values[places])
        return trained, self.stand_ins.weights[places]

    def rows_of(self, table: Tensor, items: Tensor) -> Tensor:
        """The rows of these items of the history, from a table with a row for each trained item."""
        if self.stand_ins is None:
            return table[items]
        return self.stand_ins.mix(table, items.flatten()).unflatten(0, items.shape)

    def nearest(self, items: Tensor) -> Tensor:
        """The trained item that is most like each of these items of the history, or `PADDING`."""
        if self.stand_ins is None:
            return items
        return self.stand_ins.items.padded(items.flatten())[:, 0].view_as(items)

    def each_click_left_out(self) -> "Query":
        """From one query with n clicks, n + 1 copies: copy c lacks click c, and the last lacks none."""
        clicks = self.history.items.values
        copies = len(clicks) + 1
        copy, click = (1 - torch.eye(copies, len(clicks), device=clicks.device)).nonzero().T
        history = self.history.regrouped(copy, click, copies)
        return Query(self.users.expand(copies), history, self.seen.take(clicks.new_zeros(copies)), self.stand_ins)


@dataclass(frozen=True, eq=False)
class Update(Frozen):
    """What a refresh tells a trained scorer: today's users, items and clicks, in today's row numbers.

    `users` has each user's row in the scorer, or `PADDING`. `latest` says when each pair in `history` was last clicked.
    `non_clicks` counts, for each item, the users who were shown it and did not click.
    """

    users: Tensor
    history: ClickHistory
    latest: Tensor
    seen: Ragged
    stand_ins: StandIns
    non_clicks: Tensor | None = None

    @property
    def items(self) -> int:
        return len(self.stand_ins.items.offsets) - 1

    @property
    def clicks(self) -> Tensor:
        """The number of users who clicked each item."""
        return self.history.items.values.bincount(minlength=self.items)

    def on(self, mark: Mark) -> Self:
        """As if only the clicks with this mark were clicks, and the others had been shown in vain."""
        kept = self.history.marked(mark)
        others = self.history.items.values[~kept].bincount(minlength=self.items)
        return replace(self, history=self.history.only(kept), latest=self.latest[kept], non_clicks=others)
