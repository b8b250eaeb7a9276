"""Events collapsed to pairs of user and item."""

import polars as pl

PAIR = ["user", "item"]


def collapse(events: pl.DataFrame, *also_by: str) -> pl.DataFrame:
    """A sorted row per pair, with every flag that any of its repeats has."""
    keys = [*also_by, *PAIR]
    return events.group_by(keys).agg(pl.col("click", "engaged", "like").any()).sort(keys)


def past_items(pairs: pl.DataFrame, exclude: str) -> pl.DataFrame:
    """The pairs that `[evaluation] exclude` keeps out of every list."""
    flag = {"clicked": pl.col("click"), "liked": pl.col("like"), "none": pl.lit(False)}[exclude]
    return pairs.filter(flag).select(PAIR).unique().sort(PAIR)
