"""The rows of the `off_policy` view: the showings of each held-out period, and the requests behind them."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from data_contracts import schemas, store
from data_contracts.names import Col, Parts
from pipeline.config.study import Study
from pipeline.ingest.tables import Tables, read_optional
from pipeline.splits.hash_sampler import HashSampler, hash_ids
from pipeline.splits.records import ShowingCounts

# A slate goes whole to the part in which it began, as its events do.
START = (
    pl.when(pl.col(Col.SLATE_ID).is_null()).then(Col.TIME).otherwise(pl.min(Col.TIME).over(Col.USER_ID, Col.SLATE_ID))
)


class HeldOut(NamedTuple):
    """A period's showings, with the tables and the clicked pairs that a model knows, which end at `since`."""

    name: str
    showings: pl.DataFrame
    known: Tables
    clicks: pl.DataFrame
    since: datetime | None


def replayable(study: Study) -> bool:
    """Whether the hold-out keeps a showing and its click together, whatever its item."""
    return study.holdout in ("time", "backtest") or (not study.served and study.holdout in ("random", "given"))


def showings_by_part(study: Study, tables: Tables, cuts: Sequence[datetime] | None) -> pl.DataFrame | None:
    """The showings, each in the part that its events were given."""
    rows = read_optional(tables, schemas.SHOWINGS) if replayable(study) else None
    if rows is None or study.holdout == "given":
        return rows
    if cuts:
        number = rows.select(((cuts[0] <= START).cast(pl.UInt8) + (cuts[1] <= START)).fill_null(0)).to_series()
    else:
        hashes = {Col.USER: hash_ids(rows[Col.USER_ID]), Col.SLATE: hash_ids(rows[Col.SLATE_ID])}
        places = pl.DataFrame(dict.fromkeys(hashes, np.arange(len(rows))))
        drawn = HashSampler(study.seed, hashes).draw("part", places, Col.USER, Col.SLATE)
        number = pl.Series(np.searchsorted(np.cumsum(study.split.shares[:2]), drawn))
    return rows.with_columns(pl.Series(Col.PART, Parts.ALL, schemas.Part).gather(number))


def write_showings(folder: Path, study: Study, log: Tables, periods: Sequence[HeldOut]) -> ShowingCounts:
    """Write the showings that a model would have answered. The others get the same fallback under every model."""
    every, answered = read_optional(log, schemas.REQUESTS), []
    for period in periods:
        user_ids = store.read(schemas.USERS, period.known.table("users"))[Col.USER_ID]
        is_answered = pl.col(Col.USER_ID).is_in(user_ids.gather(period.clicks[Col.USER].unique()).implode())
        if every is not None:
            item_ids = store.read(schemas.ITEMS, period.known.table("items"))[Col.ITEM_ID]
            has_history = pl.col(Col.HISTORY).list.eval(pl.element().is_in(item_ids.implode())).list.any()
            requests = every.join(period.showings, Col.REQUEST_ID, "semi").filter(is_answered | has_history)
            requests = _with_known_clicks(study, log, requests, period.since)
            store.write(schemas.REQUESTS, requests, folder / f"{period.name}_requests.parquet")
            is_answered = pl.col(Col.REQUEST_ID).is_in(requests[Col.REQUEST_ID].implode())
        answered.append(period.showings.filter(is_answered))
        store.write(schemas.SHOWINGS, answered[-1], folder / f"{period.name}_showings.parquet")
    rows = pl.concat(answered)
    return ShowingCounts(
        places=sum(len(period.showings) for period in periods),
        answered=len(rows),
        clicks=int(rows[Col.CLICK].sum()),
        likes=int(rows[Col.LIKE].sum()),
        users=rows[Col.USER_ID].n_unique(),
    )


def _with_known_clicks(study: Study, log: Tables, requests: pl.DataFrame, since: datetime | None) -> pl.DataFrame:
    """Each request also excludes what its user clicked after `since`, if the version that served it knew of that.

    That version gave those items no chance, and a new model in its place would have left them out too.
    """
    if study.evaluation.exclude == "none":
        return requests
    events = store.read(schemas.EVENTS, log.table("events"))
    is_new = (pl.col(Col.TIME) >= since) | pl.col(Col.DRAWN)
    events = events.filter(is_new, Col.LIKE if study.evaluation.exclude == "liked" else Col.CLICK)
    users, items = (store.read(schema, log.table(str(schema.name))) for schema in (schemas.USERS, schemas.ITEMS))
    key = [Col.USER_ID, Col.KNOWN_UNTIL]
    clicks = requests.select(key).unique().join(events.join(users, Col.USER).join(items, Col.ITEM), Col.USER_ID)
    known = clicks.filter(pl.col(Col.TIME) < pl.col(Col.KNOWN_UNTIL)).group_by(key).agg(pl.col(Col.ITEM_ID).sort())
    excluded = pl.concat_list(pl.col(Col.EXCLUDE).fill_null([]), pl.col(Col.ITEM_ID).fill_null([]))
    return requests.join(known, key, "left", maintain_order="left").with_columns(excluded).drop(Col.ITEM_ID)
