"""The views of one held-out part: which items are relevant to whom."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts import schemas
from pipeline.splits.balance import draw_balanced
from pipeline.splits.hash_sampler import HashSampler
from pipeline.splits.pairs import PAIR, collapse
from pipeline.storage.workspace import Facts

TRULY_LIKED_SHARE = 0.05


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
    ) -> tuple[pl.DataFrame, Facts]:
        """From the part's own events and pairs. Views cover warm users, and `cold` has the others' clicks."""
        fresh = pairs.filter("click").join(past, PAIR, "anti", maintain_order="left")
        is_warm = self._is_warm(fresh)
        clicks = fresh.filter(is_warm)
        views = {"cold": fresh.filter(~is_warm), "liked": clicks.filter("like")}
        facts: Facts = {
            "users": fresh["user"].n_unique(),
            "cold_users": views["cold"]["user"].n_unique(),
            "items": fresh["item"].n_unique(),
            "new_items": int((self.popularity[fresh["item"].unique().to_numpy()] == 0).sum()),
        }
        if self.intervened:
            views["balanced"] = clicks
        else:
            lot = self.sampler.draw("balance", clicks, *PAIR)
            views |= {
                "natural": clicks,
                "balanced": clicks.filter(draw_balanced(self._popularity(clicks), lot, self.balanced_share)),
            }
        before = self.train.filter("click") if self.intervened else clicks
        facts["balance"] = {
            "popularity_before": self._mean_popularity(before),
            "popularity_after": self._mean_popularity(views["balanced"]),
            "users_before": before["user"].n_unique(),
            "users_after": views["balanced"]["user"].n_unique(),
        }
        views = {name: rows.with_columns(relevant=True) for name, rows in views.items()}
        if events["slate"].count() and not self.intervened:
            views["slate"], facts["slates"] = self._slates(events)
        if self.randomised is not None:
            views["randomised"] = self._randomised(part, self.randomised)
        if self.truth is not None:
            place = pl.col("probability").rank("ordinal", descending=True).over("user")
            best = self.truth.filter(place <= max(1, round(TRULY_LIKED_SHARE * len(self.popularity))))
            views["truth"] = best.filter(self._is_warm(best)).with_columns(relevant=True)
        facts["views"] = {name: views[name]["user"].n_unique() for name in schemas.VIEWS if len(views.get(name, ()))}
        named = (rows.with_columns(view=pl.lit(name, schemas.ViewName)) for name, rows in views.items())
        rows = pl.concat([events.select("slate").clear(), *named], how="diagonal").select(
            list(schemas.VIEW_ROWS.columns)
        )
        return rows.sort("view", "slate", *PAIR), facts

    def _slates(self, events: pl.DataFrame) -> tuple[pl.DataFrame, Facts]:
        shown = collapse(events.drop_nulls("slate"), "slate").with_columns(relevant="click")
        mixed = shown.filter(pl.col("click").any().over("slate") & ~pl.col("click").all().over("slate"))
        kept = mixed.filter(self._is_warm(mixed))
        total, usable, count = (rows["slate"].n_unique() for rows in (shown, mixed, kept))
        return kept, {"kept": count, "dropped": total - usable, "of_cold_users": usable - count}

    def _randomised(self, part: str, pairs: pl.DataFrame) -> pl.DataFrame:
        in_half = (self.sampler.draw("half", pairs, "user") < 0.5) == (part == "validation")
        rows = pairs.filter(in_half & self._is_warm(pairs)).join(self.train, PAIR, "anti")
        return rows.filter(pl.col("relevant").any().over("user"))

    def _is_warm(self, rows: pl.DataFrame) -> NDArray[np.bool_]:
        return self.warm[rows["user"].to_numpy()]

    def _popularity(self, rows: pl.DataFrame) -> NDArray[np.int64]:
        return self.popularity[rows["item"].to_numpy()]

    def _mean_popularity(self, rows: pl.DataFrame) -> float:
        return float(self._popularity(rows).mean()) if len(rows) else 0.0
