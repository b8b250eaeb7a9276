"""From the user's ids to row numbers."""

import polars as pl

from data_contracts.names import Col

_HOUR = 3_600_000_000


def rows_of(ids: pl.Series, known: pl.Series) -> pl.Series:
    """The place of each id in `known`, or null."""
    return ids.replace_strict(known, pl.int_range(len(known), eager=True), default=None, return_dtype=pl.Int32)


def number_rows(rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series, pl.Series, pl.Series]:
    """The rows with numbers in place of ids, and the sorted ids of the users, items and slates that they refer to."""
    numbers = {Col.USER_ID: Col.USER, Col.ITEM_ID: Col.ITEM, Col.SLATE_ID: Col.SLATE}
    ids = {key: rows[key].drop_nulls().unique().sort() for key in numbers}
    events = rows.select(pl.exclude(*numbers), *(rows_of(rows[key], ids[key]).alias(numbers[key]) for key in numbers))
    return events, ids[Col.USER_ID], ids[Col.ITEM_ID], ids[Col.SLATE_ID]


def number_slates(events: pl.DataFrame, slate_ids: pl.Series) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events and the `slates` table. A slate is one user's, so two users' rows with one id are two slates."""
    key = [Col.USER, Col.SLATE]
    named = events.select(key).drop_nulls().unique().sort(key)
    named = named.with_columns(number=pl.int_range(pl.len(), dtype=pl.Int32))
    number = pl.col("number").alias(Col.SLATE)
    events = events.join(named, key, "left", maintain_order="left").with_columns(number)
    return events, named.select(number, Col.USER, slate_ids.gather(named[Col.SLATE]))


def with_moments(events: pl.DataFrame) -> pl.DataFrame:
    """Order events by time, or else by place in the files. Untimed rows of a timed log come first, an hour apart."""
    moment = time = pl.col(Col.TIME).cast(pl.Int64)
    if not events[Col.TIME].count():
        moment = pl.int_range(pl.len())
    elif events[Col.TIME].has_nulls():
        later_untimed = time.is_null().cum_sum(reverse=True).over(Col.USER).cast(pl.Int64)
        moment = time.fill_null(time.min() - _HOUR * later_untimed)
    return events.with_columns(moment.alias(Col.MOMENT))


def known_rows(rows: pl.DataFrame, users: pl.DataFrame, items: pl.DataFrame) -> pl.DataFrame:
    """The rows whose ids are in the `users` and `items` tables, by row number and sorted."""
    user, item = rows_of(rows[Col.USER_ID], users[Col.USER_ID]), rows_of(rows[Col.ITEM_ID], items[Col.ITEM_ID])
    numbered = rows.select(user.alias(Col.USER), item.alias(Col.ITEM), pl.exclude(Col.USER_ID, Col.ITEM_ID))
    return numbered.drop_nulls(Col.PAIR).sort(Col.PAIR)
