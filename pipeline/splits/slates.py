"""The rows of the `slate` view."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from data_contracts import Col
from pipeline.splits.pairs import collapse


class Slates(NamedTuple):
    """`mixed` has the rows, in order, of the slates with both a click and a non-click. `total` counts all slates."""

    mixed: pl.DataFrame
    total: int

    @classmethod
    def of(cls, events: pl.DataFrame, past: pl.DataFrame | None = None) -> "Slates":
        """Serving lists no `past` item, even as a candidate, so such a row is neither a click nor a non-click."""
        shown, click, listed = collapse(events.drop_nulls(Col.SLATE), Col.SLATE), pl.col(Col.CLICK), pl.lit(True)
        if past is not None:
            shown = shown.join(past.with_columns(past=True), Col.PAIR, "left", maintain_order="left")
            listed = pl.col("past").is_null()
        shown = shown.with_columns((click & listed).alias(Col.RELEVANT))
        mixed = shown.filter(pl.col(Col.RELEVANT).any().over(Col.SLATE) & (~click & listed).any().over(Col.SLATE))
        return cls(mixed.select(Col.SLATE, *Col.PAIR, Col.RELEVANT), shown[Col.SLATE].n_unique())

    @classmethod
    def joined(cls, pieces: Sequence["Slates"]) -> "Slates":
        return cls(pl.concat(each.mixed for each in pieces), sum(each.total for each in pieces))
