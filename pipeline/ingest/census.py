"""Who and what is in the log, counted without holding its rows."""

from datetime import datetime
from typing import NamedTuple

import polars as pl

from data_contracts.names import Col

ROWS, CLICKS = "rows", "clicks"


class Census(NamedTuple):
    """`users` and `items` have each id in order, with its `ROWS` and `CLICKS`. `timed` counts the rows with a time."""

    users: pl.DataFrame
    items: pl.DataFrame
    timed: int
    first: datetime | None
    last: datetime | None

    @property
    def rows(self) -> int:
        return int(self.items[ROWS].sum())

    @property
    def clicks(self) -> int:
        return int(self.items[CLICKS].sum())


def census_of(rows: pl.LazyFrame) -> Census:
    counts = {ROWS: pl.len().cast(pl.Int64), CLICKS: pl.sum(Col.CLICK).cast(pl.Int64)}
    users, items = (
        rows.group_by(key).agg(**counts).collect(engine="streaming").sort(key) for key in (Col.USER_ID, Col.ITEM_ID)
    )
    times = rows.select(timed=pl.count(Col.TIME), first=pl.min(Col.TIME), last=pl.max(Col.TIME))
    return Census(users, items, *times.collect(engine="streaming").row(0))
