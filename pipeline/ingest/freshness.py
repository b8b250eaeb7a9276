"""`window` and `max_age`. Both count back from the newest event, so the clock changes no result."""

from datetime import timedelta
from typing import TypeVar

import polars as pl

from data_contracts.names import Col
from data_contracts.schemas import Time
from pipeline.config.durations import microseconds

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)


def in_window(rows: Frame, window: str) -> Frame:
    """The rows inside the window. Rows without a time have no known age, and stay."""
    time = pl.col(Col.TIME)
    if not window or (newest := rows.lazy().select(time.max()).collect(engine="streaming").item()) is None:
        return rows
    return rows.filter(time.is_null() | (time >= pl.lit(newest, Time) - timedelta(microseconds=microseconds(window))))


def first_rows(rows: pl.LazyFrame) -> pl.DataFrame:
    """When each item first occurs, and as `newest` the time of the newest row of all."""
    firsts = rows.group_by(Col.ITEM_ID).agg(pl.min(Col.TIME), newest=pl.max(Col.TIME)).collect(engine="streaming")
    return firsts.with_columns(pl.max("newest"))


def item_ages(items: pl.DataFrame, firsts: pl.DataFrame, max_age: str) -> pl.DataFrame:
    """An item's age runs from its publication, or else from its first row. One with neither is not too old."""
    since = pl.coalesce(Col.PUBLISHED, Col.TIME)
    too_old = since < firsts["newest"].dt.offset_by(f"-{microseconds(max_age)}us").first()
    ages = items.join(firsts, Col.ITEM_ID, "left", maintain_order="left")
    return ages.select(Col.ITEM, since.alias(Col.TIME), too_old.fill_null(False).alias(Col.TOO_OLD))
