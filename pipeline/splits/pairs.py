"""Events collapsed to pairs of user and item."""

import polars as pl

from data_contracts.names import Col


def collapse(events: pl.DataFrame, *also_by: str) -> pl.DataFrame:
    """A sorted row per pair, with every flag that any of its repeats has."""
    keys = [*also_by, *Col.PAIR]
    return events.group_by(keys).agg(pl.col(Col.FLAGS).any()).sort(keys)


def past_items(pairs: pl.DataFrame, exclude: str) -> pl.DataFrame:
    """The pairs that `[evaluation] exclude` keeps out of every list."""
    flag = {"clicked": pl.col(Col.CLICK), "liked": pl.col(Col.LIKE), "none": pl.lit(False)}[exclude]
    return pairs.filter(flag).select(Col.PAIR).unique().sort(Col.PAIR)
