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
    names = [*Col.FLAGS, *[Col.DISLIKE] * (Col.DISLIKE in events.columns)]
    rows = events.select(*keys, *names)
    if also_by or not rows.select(pair).to_series().is_sorted():
        rows = rows.sort(*also_by, pair)
    starts = rows.select(pl.any_horizontal(pl.col(keys).ne_missing(pl.col(keys).shift()))).to_series()
    at = np.flatnonzero(starts.to_numpy())
    flags = {flag: np.logical_or.reduceat(rows[flag].to_numpy(), at) for flag in names}
    return rows.select(keys).filter(starts).with_columns(**flags)


def pairs_by_part(events: pl.DataFrame) -> pl.DataFrame:
    """Repeats are collapsed within a part, so that no later like reaches training."""
    parts = ((part, collapse(events.filter(pl.col(Col.PART) == part))) for part in Parts.ALL)
    return pl.concat(pairs.select(pl.lit(part, Part).alias(Col.PART), pl.all()) for part, pairs in parts)


def known_pairs(pairs: pl.DataFrame, randomised: pl.DataFrame | None) -> pl.DataFrame:
    """The pairs that views are built from: those clicked or disliked, and those that a randomised log has too."""
    is_kept = pl.col(Col.CLICK) | is_disliked(pairs)
    if randomised is None:
        return pairs.filter(is_kept)
    marked = pairs.join(randomised, Col.PAIR, "left", maintain_order="left")
    return pairs.filter(is_kept | marked[Col.RELEVANT].is_not_null())


def is_disliked(rows: pl.DataFrame) -> pl.Expr:
    return pl.col(Col.DISLIKE) if Col.DISLIKE in rows.columns else pl.lit(False)


def is_excluded(exclude: str) -> pl.Expr:
    """Whether `[evaluation] exclude` keeps a row's item out of its user's later lists."""
    return {"clicked": pl.col(Col.CLICK), "liked": pl.col(Col.LIKE), "none": pl.lit(False)}[exclude]


def past_items(pairs: pl.DataFrame, exclude: str) -> pl.DataFrame:
    """The pairs that are kept out of every list."""
    return pairs.filter(is_excluded(exclude) | is_disliked(pairs)).select(Col.PAIR).unique().sort(Col.PAIR)
