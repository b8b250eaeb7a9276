"""The `showings` and `requests` tables: each place that a policy filled with a known chance, and what came of it."""

import polars as pl
from pandera.polars import DataFrameSchema

from data_contracts import schemas
from data_contracts.names import Col
from pipeline.config.study import Study
from pipeline.ingest.freshness import in_window
from pipeline.ingest.served import Joined
from pipeline.scoring.exploration import CATALOGUE

_SHOWN = pl.col(Col.PROPENSITY).is_not_null()
_SLATE = pl.col(Col.SLATE_ID)


def with_lone_slates(rows: pl.DataFrame) -> pl.DataFrame:
    """Each showing without a slate becomes one, so that a random hold-out deals it out by itself.

    Dealt by pair, the held-out rows would hold only items that the model has not seen the user click.
    """
    repeat = pl.int_range(pl.len()).over(Col.USER_ID, Col.ITEM_ID, order_by=Col.TIME)
    lone = pl.when(_SHOWN).then(pl.format("{} {}", Col.ITEM_ID, repeat))
    return rows.with_columns(pl.coalesce(_SLATE, lone))


def showing_tables(study: Study, joined: Joined) -> list[tuple[DataFrameSchema, pl.DataFrame]]:
    """They go by ids, since a showing counts whether or not its user and item pass the minimum counts."""
    if joined.served is not None:
        return _of_served(in_window(joined.served, study.log.window))
    if Col.PROPENSITY not in joined.rows.columns:
        return []
    rows = in_window(joined.rows, study.log.window)
    position = pl.col(Col.POSITION) if Col.POSITION in rows.columns else pl.lit(1, pl.Int32)
    # A slate's click may stand on a row of its own, beside the row that says it was shown.
    place = [Col.USER_ID, Col.SLATE_ID, Col.ITEM_ID]
    flags = (
        pl.when(_SLATE.is_null()).then(flag).otherwise(pl.col(flag).any().over(place)) for flag in (Col.CLICK, Col.LIKE)
    )
    rows = rows.with_columns(*flags, (position + (position.min() == 0)).fill_null(1).alias(Col.POSITION)).filter(_SHOWN)
    rows = rows.filter(_SLATE.is_null() | pl.struct(*place, Col.POSITION).is_first_distinct())
    return [(schemas.SHOWINGS, _showings(rows.with_columns(pl.lit(None, pl.String).alias(Col.REQUEST_ID))))]


def drawn_pairs(study: Study, joined: Joined) -> pl.DataFrame | None:
    """The served rows that were drawn from the whole catalogue, as rows of a randomised log."""
    if joined.served is None:
        return None
    drawn = in_window(joined.served, study.log.window).filter(pl.col(Col.DRAWN_FROM) == CATALOGUE)
    signal = Col.LIKE if any(source.like for source in study.log.all_sources) else Col.CLICK
    return drawn.select(Col.USER_ID, Col.ITEM_ID, pl.col(signal).alias(Col.RELEVANT))


def _of_served(served: pl.DataFrame) -> list[tuple[DataFrameSchema, pl.DataFrame]]:
    """A list of similar items is not the model's choice for a user, so it is not replayed."""
    requests = served.filter(pl.col(Col.POSITION) == 1, pl.col(Col.SIMILAR_TO).is_null())
    rows = served.join(requests, Col.REQUEST_ID, "semi")
    rows = rows.with_columns(pl.lit(None, pl.String).alias(Col.SLATE_ID), pl.lit(None, schemas.Part).alias(Col.PART))
    return [(schemas.SHOWINGS, _showings(rows)), (schemas.REQUESTS, schemas.only(schemas.REQUESTS, requests))]


def _showings(rows: pl.DataFrame) -> pl.DataFrame:
    return schemas.only(schemas.SHOWINGS, rows).sort(pl.all())
