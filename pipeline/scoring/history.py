"""What users have clicked, in order and with repeats."""

from dataclasses import replace
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from .frozen import Frozen
from .ragged import Ragged

Mark = Literal["engaged", "like"]
MARKS: tuple[Mark, ...] = ("engaged", "like")


class History(Frozen):
    """Each user's clicks, oldest first.

    `moments` has a value for each click: microseconds since 1970 if the log is `timed`, and else its row in the files.
    `marks` has a row for each click and a column for each of `MARKS`. `may_repeat` is false where it is known that
    nobody has clicked an item twice, which saves looking.
    """

    items: Ragged
    moments: Tensor
    marks: Tensor
    timed: bool
    may_repeat: bool = True

    @classmethod
    def of(cls, user: Tensor, item: Tensor, moment: Tensor, marks: Tensor | None, users: int, timed: bool) -> Self:
        """From a value for each click. Clicks at one moment keep their order. Without `marks`, a click has them all."""
        order = moment.argsort(stable=True)
        order = order[user[order].argsort(stable=True)]
        marks = item.new_ones(len(item), len(MARKS), dtype=torch.bool) if marks is None else marks[order]
        return cls(Ragged.from_pairs(user[order], item[order], users), moment[order], marks, timed)

    def take(self, users: Tensor) -> Self:
        """The histories of these users. That of `PADDING` is empty."""
        return self.regrouped(*self.items.places(users), len(users))

    def only(self, kept: Tensor) -> Self:
        """The clicks where `kept` is true."""
        return self.regrouped(self.items.rows[kept], kept.nonzero()[:, 0], len(self.items.sizes))

    def regrouped(self, rows: Tensor, clicks: Tensor, users: int) -> Self:
        """The clicks with these numbers, as this many users' histories. `rows` ascends, and says whose each is."""
        items = Ragged.from_sorted(rows, self.items.values[clicks], users)
        return replace(self, items=items, moments=self.moments[clicks], marks=self.marks[clicks])

    def merged(self, other: "History") -> "History":
        """Each user's clicks in both, by time. Within one moment, those of `other` come last."""
        both = ((each.items.rows, each.items.values, each.moments, each.marks) for each in (self, other))
        user, item, moment, marks = map(torch.cat, zip(*both, strict=True))
        return History.of(user, item, moment, marks, len(self.items.sizes), self.timed)

    @cached_property
    def distinct(self) -> "History":
        """Each user's first click on each item, with the marks of all their clicks on it."""
        if not self.may_repeat:
            return self
        return replace(self, marks=self._pair_marks, may_repeat=False).only(self._is_first)

    @property
    def latest(self) -> Tensor:
        """For each click of `distinct`, the moment of that user's last click on its item."""
        return self.moments.scatter_reduce(0, self._first, self.moments, "amax")[self._is_first]

    def marked(self, mark: Mark) -> Tensor:
        """For each click, whether any of that user's clicks on its item has the mark."""
        return self._pair_marks[:, MARKS.index(mark)]

    @cached_property
    def _first(self) -> Tensor:
        """For each click, the number of that user's first click on its item."""
        clicks = torch.arange(len(self.moments), device=self.moments.device)
        if not self.may_repeat:
            return clicks
        pair = ((self.items.rows << 32) + self.items.values).unique(return_inverse=True)[1]
        return clicks.scatter_reduce(0, pair, clicks, "amin", include_self=False)[pair]

    @property
    def _is_first(self) -> Tensor:
        return self._first == torch.arange(len(self.moments), device=self.moments.device)

    @property
    def _pair_marks(self) -> Tensor:
        counts = self.marks.int()
        return counts.index_add(0, self._first, counts)[self._first] > 0
