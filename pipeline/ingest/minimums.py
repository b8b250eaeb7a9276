"""Minimum counts of clicks per user and per item."""

import polars as pl

from data_contracts.names import Col
from pipeline.config.errors import InputError
from pipeline.config.study import Log


def apply_minimums(events: pl.DataFrame, log: Log) -> pl.DataFrame:
    """Drop users and items with too few clicked pairs, again and again until nothing changes."""
    minimums = {
        key: least for key, least in ((Col.USER, log.min_user_clicks), (Col.ITEM, log.min_item_clicks)) if least
    }
    if not minimums:
        return events
    pairs = events.filter(Col.CLICK).select(Col.USER, Col.ITEM).unique()
    steps = [f"{_counts(pairs)} at first"]
    before = -1
    while len(pairs) != before:
        before = len(pairs)
        for key, least in minimums.items():
            pairs = pairs.filter(pl.len().over(key) >= least)
            steps.append(f"{_counts(pairs)} after min_{key}_clicks = {least}")
            if pairs.is_empty():
                raise InputError(f"The minimum counts leave no clicks: {'; '.join(steps)}. Lower them.")
    return events.filter(pl.col(key).is_in(pairs[key].unique().implode()) for key in minimums)


def _counts(pairs: pl.DataFrame) -> str:
    return f"{len(pairs):,} clicks, {pairs[Col.USER].n_unique():,} users and {pairs[Col.ITEM].n_unique():,} items"
