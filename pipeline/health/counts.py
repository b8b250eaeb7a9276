"""The stage that counts a log's rows of each kind: in `days` for each day in UTC, and in its record for the whole."""

from datetime import date, datetime
from pathlib import Path

import polars as pl
import polars.selectors as cs

from data_contracts import schemas, store
from data_contracts.names import Col
from pipeline.ingest.tables import Tables, read_optional
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage

# How a spreadsheet or a column of floats spells a whole number: -2.38258E+18 or 42.0.
_ROUNDED = r"^-?\d+(([.,]\d+)?[eE]\+\d+|\.0)$"


class RowCounts(Record):
    """`unlisted` rows have an item that the item file lacks, and `rounded` ones an id that is spelled as a float."""

    rows: int
    clicks: int
    engaged: int
    likes: int
    of_busiest_user: int
    unlisted: int
    rounded: int


class Day(RowCounts):
    """A user or an item is known if an earlier day has it, and an item also if the item file has it.

    `rows_by_then` counts up to the time of day of the log's newest event, since the newest day is seldom over.
    """

    day: date
    first: datetime
    last: datetime
    rows_by_then: int
    users: int
    of_known_users: int
    of_known_items: int


def count_rows(job: Job, tables: Tables) -> Stage[RowCounts]:
    def build(folder: Path) -> RowCounts:
        rows, day = _marked_rows(tables), pl.col(Col.DAY)
        whole = {
            "rows": pl.len(),
            "clicks": pl.sum(Col.CLICK),
            "engaged": pl.sum(Col.ENGAGED),
            "likes": pl.sum(Col.LIKE),
            "of_busiest_user": pl.col(Col.USER).unique_counts().max(),
            "unlisted": pl.sum("unlisted"),
            "rounded": pl.sum("rounded"),
        }
        timed = rows.drop_nulls(Col.DAY).with_columns(
            rows_by_then=pl.col(Col.TIME).dt.time() <= pl.max(Col.TIME).dt.time(),
            of_known_users=day > day.min().over(Col.USER),
            of_known_items=(day > day.min().over(Col.ITEM)) | pl.col("listed"),
        )
        daily = pl.sum("rows_by_then", "of_known_users", "of_known_items"), pl.n_unique(Col.USER).alias("users")
        days = timed.group_by(Col.DAY).agg(*daily, **whole, first=pl.min(Col.TIME), last=pl.max(Col.TIME)).sort(Col.DAY)
        days = days.with_columns(cs.integer().cast(pl.Int64)).select(list(schemas.DAYS.columns))
        store.write(schemas.DAYS, days, folder / "days.parquet")
        return RowCounts(**rows.select(**whole).row(0, named=True))

    inputs = tables.digest("events", "users", "items", "unlisted_items")
    return job.workspace.stage("counts", RowCounts, build, version=1, inputs=inputs)


def days_of(counts: Stage[RowCounts]) -> list[Day]:
    """The days that have rows, oldest first."""
    return [Day(**row) for row in store.read(schemas.DAYS, counts.table("days")).iter_rows(named=True)]


def _marked_rows(tables: Tables) -> pl.DataFrame:
    events = store.read(schemas.EVENTS, tables.table("events"))
    users, items = (store.read(schema, tables.table(str(schema.name))) for schema in (schemas.USERS, schemas.ITEMS))
    absent = read_optional(tables, schemas.UNLISTED_ITEMS)
    unlisted = pl.lit(False) if absent is None else pl.col(Col.ITEM).is_in(absent[Col.ITEM].implode())
    return events.select(
        *Col.PAIR,
        *Col.FLAGS,
        Col.TIME,
        pl.col(Col.TIME).dt.date().alias(Col.DAY),
        unlisted=unlisted,
        listed=~unlisted & (absent is not None),
        rounded=users[Col.USER_ID].str.contains(_ROUNDED).gather(events[Col.USER])
        | items[Col.ITEM_ID].str.contains(_ROUNDED).gather(events[Col.ITEM]),
    )
