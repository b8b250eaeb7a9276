"""From the user's ids to row numbers."""

import polars as pl

from data_contracts import Col


def rows_of(ids: pl.Series, known: pl.Series) -> pl.Series:
    """The place of each id in `known`, or null."""
    return ids.replace_strict(known, pl.int_range(len(known), eager=True), default=None, return_dtype=pl.Int32)


def rows_by(rows: pl.LazyFrame, key: str, size: int) -> pl.Series:
    """How many of the rows each user or each item has, by row number."""
    numbers, counts = rows.group_by(key).len().collect(engine="streaming")
    return pl.zeros(size, pl.Int64, eager=True).scatter(numbers, counts)


def numbered(rows: pl.LazyFrame, user_ids: pl.Series, item_ids: pl.Series) -> pl.LazyFrame:
    """The rows with each id's place among these in place of the id. Every id must be among them."""
    user = pl.col(Col.USER_ID).cast(pl.Enum(user_ids)).to_physical().cast(pl.Int32)
    item = pl.col(Col.ITEM_ID).cast(pl.Enum(item_ids)).to_physical().cast(pl.Int32)
    return rows.select(user.alias(Col.USER), item.alias(Col.ITEM), pl.exclude(Col.USER_ID, Col.ITEM_ID))


def number_slates(events: pl.DataFrame, first: int = 0) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events and the `slates` table. A slate is one user's, so two users' rows with one id are two slates."""
    key = [Col.USER, Col.SLATE_ID]
    # The rows of a slate mostly stand together, so each run of them is looked up once.
    starts = events.select(pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()))).to_series()
    runs = events.select(key).filter(starts)
    slates = runs.drop_nulls().unique().sort(key)
    slates = slates.select((first + pl.int_range(pl.len(), dtype=pl.Int32)).alias(Col.SLATE), *key)
    numbers = runs.join(slates, key, "left", maintain_order="left")[Col.SLATE]
    return events.drop(Col.SLATE_ID).with_columns(numbers.gather(starts.cum_sum() - 1)), slates


def known_rows(rows: pl.DataFrame, users: pl.DataFrame, items: pl.DataFrame) -> pl.DataFrame:
    """The rows whose ids are in the `users` and `items` tables, by row number and sorted."""
    user, item = rows_of(rows[Col.USER_ID], users[Col.USER_ID]), rows_of(rows[Col.ITEM_ID], items[Col.ITEM_ID])
    numbered = rows.select(user.alias(Col.USER), item.alias(Col.ITEM), pl.exclude(Col.USER_ID, Col.ITEM_ID))
    return numbered.drop_nulls(Col.PAIR).sort(Col.PAIR)
