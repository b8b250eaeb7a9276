"""The views of one held-out part: which items are relevant to whom."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts import schemas
from data_contracts.names import Col, Parts, Views
from pipeline.splits.balance import draw_balanced
from pipeline.splits.hash_sampler import HashSampler
from pipeline.splits.pairs import collapse
from pipeline.storage.workspace import Record

TRULY_LIKED_SHARE = 0.05
_ALL_RELEVANT = pl.lit(True).alias(Col.RELEVANT)


class Balance(Record):
    """The mean training clicks of a held-out click's item, and the users, before and after balancing."""

    popularity_before: float
    popularity_after: float
    users_before: int
    users_after: int


class SlateCounts(Record):
    """`dropped` slates lack a click or a non-click."""

    kept: int
    dropped: int
    of_cold_users: int


class PartRecord(Record):
    """Who and what was clicked in a held-out part. `views` counts the users of each view that has any."""

    users: int
    cold_users: int
    items: int
    new_items: int
    balance: Balance
    slates: SlateCounts | None = None
    views: dict[str, int]


@dataclass(frozen=True)
class ViewBuilder:
    """`popularity` and `warm` say how often each item was clicked in training, and whether each user ever did."""

    train: pl.DataFrame
    popularity: NDArray[np.int64]
    warm: NDArray[np.bool_]
    sampler: HashSampler
    balanced_share: float
    intervened: bool
    randomised: pl.DataFrame | None
    truth: pl.DataFrame | None

    def build(
        self, part: str, events: pl.DataFrame, pairs: pl.DataFrame, past: pl.DataFrame
    ) -> tuple[pl.DataFrame, PartRecord]:
        """The rows of every view, from the part's events and pairs. Users without training clicks go to `cold`."""
        fresh = pairs.filter(Col.CLICK).join(past, Col.PAIR, "anti", maintain_order="left")
        is_warm = self._is_warm(fresh)
        clicks = fresh.filter(is_warm)
        views: dict[str, pl.DataFrame] = {Views.COLD: fresh.filter(~is_warm), Views.LIKED: clicks.filter(Col.LIKE)}
        if self.intervened:
            views[Views.BALANCED] = clicks
        else:
            uniform = self.sampler.draw("balance", clicks, *Col.PAIR)
            views[Views.NATURAL] = clicks
            views[Views.BALANCED] = clicks.filter(draw_balanced(self._popularity(clicks), uniform, self.balanced_share))
        views = {name: rows.with_columns(_ALL_RELEVANT) for name, rows in views.items()}
        slates = None
        if events[Col.SLATE].count() and not self.intervened:
            views[Views.SLATE], slates = self._slates(events)
        if self.randomised is not None:
            views[Views.RANDOMISED] = self._randomised(part, self.randomised)
        if self.truth is not None:
            place = pl.col(Col.PROBABILITY).rank("ordinal", descending=True).over(Col.USER)
            best = self.truth.filter(place <= max(1, round(TRULY_LIKED_SHARE * len(self.popularity))))
            views[Views.TRUTH] = best.filter(self._is_warm(best)).with_columns(_ALL_RELEVANT)

        before = self.train.filter(Col.CLICK) if self.intervened else clicks
        record = PartRecord(
            users=_users(fresh),
            cold_users=_users(views[Views.COLD]),
            items=fresh[Col.ITEM].n_unique(),
            new_items=int((self.popularity[fresh[Col.ITEM].unique().to_numpy()] == 0).sum()),
            balance=Balance(
                popularity_before=self._mean_popularity(before),
                popularity_after=self._mean_popularity(views[Views.BALANCED]),
                users_before=_users(before),
                users_after=_users(views[Views.BALANCED]),
            ),
            slates=slates,
            views={name: _users(views[name]) for name in Views.ALL if len(views.get(name, ()))},
        )
        named = (rows.with_columns(pl.lit(name, schemas.ViewName).alias(Col.VIEW)) for name, rows in views.items())
        rows = pl.concat([events.select(Col.SLATE).clear(), *named], how="diagonal")
        return rows.select(list(schemas.VIEW_ROWS.columns)).sort(Col.VIEW, Col.SLATE, *Col.PAIR), record

    def _slates(self, events: pl.DataFrame) -> tuple[pl.DataFrame, SlateCounts]:
        click = pl.col(Col.CLICK)
        shown = collapse(events.drop_nulls(Col.SLATE), Col.SLATE).with_columns(click.alias(Col.RELEVANT))
        mixed = shown.filter(click.any().over(Col.SLATE) & ~click.all().over(Col.SLATE))
        kept = mixed.filter(self._is_warm(mixed))
        total, usable, count = (rows[Col.SLATE].n_unique() for rows in (shown, mixed, kept))
        return kept, SlateCounts(kept=count, dropped=total - usable, of_cold_users=usable - count)

    def _randomised(self, part: str, pairs: pl.DataFrame) -> pl.DataFrame:
        in_half = (self.sampler.draw("half", pairs, Col.USER) < 0.5) == (part == Parts.VALIDATION)
        rows = pairs.filter(in_half & self._is_warm(pairs)).join(self.train, Col.PAIR, "anti")
        return rows.filter(pl.col(Col.RELEVANT).any().over(Col.USER))

    def _is_warm(self, rows: pl.DataFrame) -> NDArray[np.bool_]:
        return self.warm[rows[Col.USER].to_numpy()]

    def _popularity(self, rows: pl.DataFrame) -> NDArray[np.int64]:
        return self.popularity[rows[Col.ITEM].to_numpy()]

    def _mean_popularity(self, rows: pl.DataFrame) -> float:
        return float(self._popularity(rows).mean()) if len(rows) else 0.0


def _users(rows: pl.DataFrame) -> int:
    return rows[Col.USER].n_unique()
