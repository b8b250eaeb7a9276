"""Events collapsed to pairs of user and item."""

import numpy as np
import polars as pl

from data_contracts import Col, Parts
from data_contracts.schemas import Part


def collapse(events: pl.DataFrame, *also_by: str) -> pl.DataFrame:
    """A sorted row per pair, with every flag that any of its repeats has."""
    keys = [*also_by, *Col.PAIR]
    pair = pl.col(Col.USER).cast(pl.Int64) * 2**31 + pl.col(Col.ITEM)
    # In this order a pair's repeats stand together, which spares a hash table of every pair.
    rows = events.select(*keys, *Col.FLAGS)
    if also_by or not rows.select(pair).to_series().is_sorted():
        rows = rows.sort(*also_by, pair)
    starts = rows.select(pl.any_horizontal(pl.col(keys).ne_missing(pl.col(keys).shift()))).to_series()
    at = np.flatnonzero(starts.to_numpy())
    flags = {flag: np.logical_or.reduceat(rows[flag].to_numpy(), at) for flag in Col.FLAGS}
    return rows.select(keys).filter(starts).with_columns(**flags)


def pairs_by_part(events: pl.DataFrame) -> pl.DataFrame:
    """Repeats are collapsed within a part, so that no later like reaches training."""
    parts = ((part, collapse(events.filter(pl.col(Col.PART) == part))) for part in Parts.ALL)
    return pl.concat(pairs.select(pl.lit(part, Part).alias(Col.PART), pl.all()) for part, pairs in parts)


def known_pairs(pairs: pl.DataFrame, randomised: pl.DataFrame | None) -> pl.DataFrame:
    """The pairs that views are built from: those clicked, and those that a randomised log has too."""
    if randomised is None:
        return pairs.filter(Col.CLICK)
    marked = pairs.join(randomised, Col.PAIR, "left", maintain_order="left")
    return pairs.filter(marked[Col.CLICK] | marked[Col.RELEVANT].is_not_null())


def past_items(pairs: pl.DataFrame, exclude: str) -> pl.DataFrame:
    """The pairs that `[evaluation] exclude` keeps out of every list."""
    flag = {"clicked": pl.col(Col.CLICK), "liked": pl.col(Col.LIKE), "none": pl.lit(False)}[exclude]
    return pairs.filter(flag).select(Col.PAIR).unique().sort(Col.PAIR)
