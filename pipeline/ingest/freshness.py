"""`window` and `max_age`. Both count back from the newest event, so the clock changes no result."""

from datetime import timedelta

import polars as pl

from data_contracts.names import Col
from pipeline.config.durations import microseconds


def in_window(rows: pl.DataFrame, window: str) -> pl.DataFrame:
    """The rows inside the window. Rows without a time have no known age, and stay."""
    if not window:
        return rows
    time = pl.col(Col.TIME)
    return rows.filter(time.is_null() | (time >= time.max() - timedelta(microseconds=microseconds(window))))


def first_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """When each item first occurs, and as `newest` the time of the newest row of all."""
    firsts = rows.group_by(Col.ITEM_ID).agg(pl.min(Col.TIME))
    return firsts.with_columns(newest=pl.lit(rows[Col.TIME].max(), rows.schema[Col.TIME]))


def item_ages(items: pl.DataFrame, firsts: pl.DataFrame, max_age: str) -> pl.DataFrame:
    """An item's age runs from its publication, or else from its first row. One with neither is not too old."""
    since = pl.coalesce(Col.PUBLISHED, Col.TIME)
    too_old = since < firsts["newest"].dt.offset_by(f"-{microseconds(max_age)}us").first()
    ages = items.join(firsts, Col.ITEM_ID, "left", maintain_order="left")
    return ages.select(Col.ITEM, since.alias(Col.TIME), too_old.fill_null(False).alias(Col.TOO_OLD))
