"""Who and what is in the log, counted without holding its rows."""

from datetime import datetime
from typing import NamedTuple

import polars as pl

from data_contracts import Col

ROWS = "rows"


class Census(NamedTuple):
    """`users` has each id in order with its `ROWS`, and `items` each id. `timed` counts the rows with a time."""

    users: pl.DataFrame
    items: pl.Series
    rows: int
    clicks: int
    timed: int
    first: datetime | None
    last: datetime | None


def census_of(rows: pl.LazyFrame) -> Census:
    users = rows.group_by(Col.USER_ID).len(ROWS).collect(engine="streaming").sort(Col.USER_ID)
    items = rows.select(Col.ITEM_ID).unique().collect(engine="streaming").to_series().sort()
    whole = rows.select(pl.len(), pl.sum(Col.CLICK), pl.count(Col.TIME), first=pl.min(Col.TIME), last=pl.max(Col.TIME))
    return Census(users, items, *whole.collect(engine="streaming").row(0))
