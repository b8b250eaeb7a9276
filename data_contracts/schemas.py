"""The stored tables. docs/tables.md describes those that users read.

A column named `user` or `item` is a row number of the `users` or `items` table.
"""

from collections.abc import Callable
from typing import Any

import pandera.polars as pa
import polars as pl

from data_contracts.names import Col, Parts, Views

Part = pl.Enum(Parts.ALL)
ViewName = pl.Enum(Views.ALL)
Time = pl.Datetime("us")

_ID = pa.Column(pl.String, pa.Check.str_length(min_value=1))
_NUMBER = pa.Column(pl.Int32, pa.Check.ge(0))
_TEXT = pa.Column(pl.String, nullable=True)
_FLAG = pa.Column(pl.Boolean)
_TIME = pa.Column(Time, nullable=True)
_FLAGS = {Col.CLICK: _FLAG, Col.ENGAGED: _FLAG, Col.LIKE: _FLAG}
_PAIR = {Col.USER: _NUMBER, Col.ITEM: _NUMBER}
_SLATE = pa.Column(pl.Int32, pa.Check.ge(0), nullable=True)
_PROPENSITY = pa.Column(pl.Float64, pa.Check.in_range(0, 1, include_min=False))
_IDS = pa.Column(pl.List(pl.String), nullable=True)
_ASKED = {Col.HISTORY: _IDS, Col.CANDIDATES: _IDS, Col.EXCLUDE: _IDS, Col.WHERE: _TEXT}
_ASKED |= {Col.OPTIONS: pa.Column(pl.String, nullable=True, required=False)}
_ANY_PROPENSITY = pa.Column(pl.Float64, _PROPENSITY.checks, nullable=True, required=False)
_ANY_POSITION = pa.Column(pl.Int32, pa.Check.ge(0), nullable=True, required=False)
_PART = pa.Column(Part, nullable=True)
_ANY_FLAG = pa.Column(pl.Boolean, required=False)
_ANY_SESSION = {Col.SESSION: pa.Column(pl.Int64, pa.Check.ge(0), required=False)}
_ANY_DISLIKE = {Col.DISLIKE: _ANY_FLAG}
_ANY_DETAILS = {
    Col.VALUE: pa.Column(pl.Float64, pa.Check.ge(0), nullable=True, required=False),
    Col.CONTEXT: pa.Column(pl.String, nullable=True, required=False),
}
_ANY_TIME = pa.Column(Time, nullable=True, required=False)


def _holds(name: str, condition: pl.Expr) -> pa.Check:
    """A check that answers once for the table, since a list of failing rows could be as large as the table."""
    return whole_table(name, lambda table: answer(table, condition))


def answer(table: pl.LazyFrame, *conditions: pl.Expr) -> bool:
    """Whether no row fails a condition. The table is in memory, and the streaming engine takes longer to start."""
    return (
        table.select(pl.all_horizontal(True, *(each.all() for each in conditions))).collect(engine="in-memory").item()
    )


def whole_table(name: str, test: Callable[[pl.LazyFrame], bool]) -> pa.Check:
    return pa.Check(lambda data: bool(test(data.lazyframe)), name=name, error=name)


def _unique(*key: str) -> pa.Check:
    def test(table: pl.LazyFrame) -> bool:
        columns = pl.struct(name for name in key if name in table.collect_schema())
        # Distinct hashes prove distinct keys, in a fraction of the memory. Only a clash needs the keys themselves.
        hashes = table.select(columns.hash()).collect(engine="in-memory").to_series().to_numpy(writable=True)
        hashes.sort()
        return (hashes[1:] != hashes[:-1]).all() or table.select(columns.n_unique() == pl.len()).collect().item()

    return whole_table(f"one row per {' and '.join(key)}", test)


def _numbered(column: str) -> pa.Check:
    return _holds(f"{column} counts the rows from 0", pl.col(column) == pl.int_range(pl.len()))


def _table(name: str, columns: dict[str, Any], *checks: pa.Check) -> pa.DataFrameSchema:
    return pa.DataFrameSchema(columns, list(checks), name=name, strict=True)


def _is_float_array(table: pl.LazyFrame) -> bool:
    vector = table.collect_schema()[Col.VECTOR]
    return isinstance(vector, pl.Array) and vector.inner == pl.Float32


_IMPLIED_CLICK = _holds("engaged and like imply click", pl.col(Col.CLICK) | ~(pl.col(Col.ENGAGED) | pl.col(Col.LIKE)))
_ASCENDING_PAIRS = _holds(
    "pairs ascend without repeats", (pl.col(Col.USER).cast(pl.Int64) * 2**31 + pl.col(Col.ITEM)).diff() > 0
)
_VECTOR_CHECKS = (
    whole_table("vector is an array of Float32", _is_float_array),
    _holds("vectors are finite", pl.col(Col.VECTOR).arr.sum().is_finite()),
)

_LOGGED = {Col.USER_ID: _ID, Col.ITEM_ID: _ID, Col.TIME: _TIME, Col.SLATE_ID: _TEXT}
_OF_POLICY = {Col.POSITION: _ANY_POSITION, Col.PROPENSITY: _ANY_PROPENSITY}
_OPTIONAL = {**_OF_POLICY, **_ANY_SESSION, **_ANY_DISLIKE, **_ANY_DETAILS}
# The usable rows of one log file.
SOURCE_ROWS = _table("source_rows", {**_LOGGED, **_FLAGS, **_OPTIONAL}, _IMPLIED_CLICK)
# Those of all files, where they are joined to impressions. `moment` is their order in the files.
JOINED_ROWS = _table(
    "joined_rows", {**SOURCE_ROWS.columns, Col.MOMENT: pa.Column(pl.UInt32), Col.PART: _PART, Col.DRAWN: _ANY_FLAG}
)
REJECTED = _table(
    "rejected", {Col.FILE: _ID, Col.LINE: pa.Column(pl.Int64, pa.Check.ge(1)), Col.REASON: _ID, Col.TEXT: _TEXT}
)
USERS = _table("users", {Col.USER: _NUMBER, Col.USER_ID: _ID}, _numbered(Col.USER), _unique(Col.USER_ID))
USER_ATTRIBUTES = _table("user_attributes", {Col.USER_ID: _ID, Col.CONTEXT: _ID}, _unique(Col.USER_ID))
_ITEM = {Col.ITEM: _NUMBER, Col.ITEM_ID: _ID, Col.TITLE: _TEXT, Col.AVAILABLE: _FLAG}
ITEMS = _table("items", _ITEM, _numbered(Col.ITEM), _unique(Col.ITEM_ID))
ITEM_TRAITS = _table("item_traits", {Col.ITEM: _NUMBER, Col.CATEGORY: _TEXT, Col.PUBLISHED: _TIME}, _numbered(Col.ITEM))
# Under `max_age`: the `time` from which each item's age runs.
ITEM_AGES = _table("item_ages", {Col.ITEM: _NUMBER, Col.TIME: _TIME, Col.TOO_OLD: _FLAG}, _numbered(Col.ITEM))
# The items of the log that the item file lacks.
UNLISTED_ITEMS = _table("unlisted_items", {Col.ITEM: _NUMBER}, _unique(Col.ITEM))
_CELL = {Col.TEXT: _TEXT, Col.NUMBER: pa.Column(pl.Float64, nullable=True), Col.TIME: _TIME}
# Each cell of `[items] keep`, read in every way that a condition may compare it. An item may have several rows.
ITEM_COLUMNS = _table(
    "item_columns",
    {Col.COLUMN: _ID, Col.ITEM: _NUMBER, Col.ROW: pa.Column(pl.Int32, _NUMBER.checks, required=False), **_CELL},
    _unique(Col.COLUMN, Col.ITEM, Col.ROW),
)
SLATES = _table(
    "slates",
    {Col.SLATE: _NUMBER, Col.USER: _NUMBER, Col.SLATE_ID: _ID},
    _holds("slate counts the rows", pl.col(Col.SLATE).diff() == 1),
)
_EVENT = {**_PAIR, Col.TIME: _TIME, Col.MOMENT: pa.Column(pl.Int64), Col.SLATE: _SLATE, **_FLAGS, Col.PART: _PART}
EVENTS = _table("events", {**_EVENT, **_OPTIONAL, Col.DRAWN: _ANY_FLAG}, _IMPLIED_CLICK)
SERVED = _table(
    "served",
    {
        Col.REQUEST_ID: _ID,
        Col.TIME: pa.Column(Time),
        Col.VERSION: pa.Column(pl.Int32, pa.Check.ge(1)),
        Col.USER_ID: _TEXT,
        Col.ITEM_ID: _TEXT,
        Col.POSITION: pa.Column(pl.Int32, pa.Check.ge(1)),
        Col.PROPENSITY: _PROPENSITY,
        Col.DRAWN_FROM: pa.Column(pl.String, pa.Check.isin(["catalogue", "subset"]), nullable=True),
        Col.K: pa.Column(pl.Int32, pa.Check.ge(1), nullable=True),
        **_ASKED,
        Col.SIMILAR_TO: _TEXT,
        Col.EXPERIMENT: pa.Column(pl.String, nullable=True, required=False),
        Col.ARM: pa.Column(pl.String, pa.Check.isin(["control", "challenger"]), nullable=True, required=False),
        Col.SUBSTITUTED: pa.Column(pl.Boolean, nullable=True, required=False),
    },
    _holds("a request stands on its first row", (pl.col(Col.POSITION) == 1) == pl.col(Col.K).is_not_null()),
)
# Each impression that has a propensity. The whole log's table also has the times of its first click and like.
IMPRESSIONS = _table(
    "showings",
    {
        **_LOGGED,
        Col.REQUEST_ID: _TEXT,
        Col.POSITION: pa.Column(pl.Int32, pa.Check.ge(1)),
        Col.PROPENSITY: _PROPENSITY,
        Col.CLICK: _FLAG,
        Col.LIKE: _FLAG,
        Col.PART: _PART,
        **{Col.TIME_OF[flag]: _ANY_TIME for flag in (Col.CLICK, Col.LIKE)},
    },
)
# The served requests that are replayed. `known_until` is when their version first served.
REQUESTS = _table(
    "requests",
    {Col.REQUEST_ID: _ID, Col.USER_ID: _ID, Col.KNOWN_UNTIL: pa.Column(Time), **_ASKED, Col.K: _ANY_POSITION},
    _unique(Col.REQUEST_ID),
)
_COUNT = pa.Column(pl.Int64, pa.Check.ge(0))
_DAILY = dict.fromkeys(("rows", "rows_by_then", "users", "clicks", "engaged", "likes"), _COUNT)
_DAILY |= dict.fromkeys(("of_busiest_user", "unlisted", "rounded"), _COUNT)
# For the health check. `rows_by_then` counts up to the newest event's time of day.
DAYS = _table("days", {Col.DAY: pa.Column(pl.Date), "first": _TIME, "last": _TIME, **_DAILY}, _unique(Col.DAY))
_HOURLY = dict.fromkeys(("rows", "rows_by_then", "of_known_users", "of_known_items"), _COUNT)
_HOURLY |= dict.fromkeys(("done_for_the_day", "last_of_user", "last_of_pair"), _COUNT)
# The same by the hour, with how many users or pairs have their last row in it: of the day, or of all.
HOURS = _table("hours", {Col.TIME: pa.Column(Time), **_HOURLY}, _unique(Col.TIME))
RANDOMISED = _table(
    "randomised",
    {**_PAIR, Col.RELEVANT: _FLAG, Col.TIME: _ANY_TIME, Col.TIME_OF[Col.RELEVANT]: _ANY_TIME},
    _unique(Col.USER, Col.ITEM),
)
TRUTH = _table(
    "truth", {**_PAIR, Col.PROBABILITY: pa.Column(pl.Float32, pa.Check.in_range(0, 1))}, _unique(Col.USER, Col.ITEM)
)
PAIRS = _table(
    "pairs",
    {Col.PART: pa.Column(Part), **_PAIR, **_FLAGS, **_ANY_DISLIKE},
    _IMPLIED_CLICK,
    _unique(Col.PART, Col.USER, Col.ITEM),
)
_ANY_QUERY = pa.Column(pl.Int64, nullable=True, required=False)
# The pairs of a held-out part's views. The `query` is the moment in `next`, and the session in `basket`.
VIEW_ROWS = _table(
    "views",
    {
        Col.VIEW: pa.Column(ViewName),
        Col.SLATE: _SLATE,
        **_PAIR,
        Col.RELEVANT: _FLAG,
        Col.QUERY: _ANY_QUERY,
        Col.REPEAT: _ANY_FLAG,
    },
    _holds("only the slate view has slates", (pl.col(Col.VIEW) == Views.SLATE) == pl.col(Col.SLATE).is_not_null()),
    _unique(Col.VIEW, Col.SLATE, Col.QUERY, Col.USER, Col.ITEM),
)
# The pairs that are never ranked.
PAST = _table("past", _PAIR, _unique(Col.USER, Col.ITEM))
# The training pairs. Each has the largest propensity of its clicks, and its best position.
EDGES = _table("edges", {**_PAIR, **_FLAGS, **_OF_POLICY, **_ANY_DISLIKE}, _IMPLIED_CLICK, _ASCENDING_PAIRS)
CLICK_TIMES = _table(
    "click_times",
    {**_PAIR, Col.FIRST_CLICK: pa.Column(pl.Int64), Col.LAST_CLICK: pa.Column(pl.Int64)},
    _ASCENDING_PAIRS,
    _holds("the first click is not after the last", pl.col(Col.FIRST_CLICK) <= pl.col(Col.LAST_CLICK)),
)
_CLICK = {**_PAIR, Col.MOMENT: pa.Column(pl.Int64), Col.ENGAGED: _FLAG, Col.LIKE: _FLAG}
# The training clicks, in each user's order.
CLICKS = _table("clicks", {**_CLICK, **_ANY_SESSION, **_ANY_DETAILS})
_WHERE_SHOWN = {
    Col.SLATE: pa.Column(pl.Int32, _SLATE.checks, nullable=True, required=False),
    Col.POSITION: _ANY_POSITION,
}
# The clicks that a held-out period's queries may bring: those `held_out` in it, and those that came before it.
LATER_CLICKS = _table("later_clicks", {**CLICKS.columns, **_WHERE_SHOWN, Col.HELD_OUT: _FLAG})
# How often each item was shown and clicked in training, at each position.
SHOWN = _table("shown", {Col.ITEM: _NUMBER, Col.POSITION: _ANY_POSITION, "rows": _COUNT, "clicks": _COUNT})
VECTORS = _table(
    "vectors",
    {Col.ITEM: _NUMBER, Col.PRESENT: _FLAG, Col.FIRST_TAG: _TEXT, Col.VECTOR: pa.Column()},
    _numbered(Col.ITEM),
    *_VECTOR_CHECKS,
)
MEDIA_GAPS = _table("media_gaps", {Col.ITEM_ID: _ID, Col.REASON: _ID})
# Encoded media, by the digest of their `content`.
CACHED_VECTORS = _table("cached_vectors", {Col.CONTENT: _ID, Col.VECTOR: pa.Column()}, *_VECTOR_CHECKS)
FILE_DIGESTS = _table("file_digests", {Col.PATH: _ID, Col.STATE: _ID, Col.DIGEST: _ID}, _unique(Col.PATH))
_RANKING_METRICS = r"^(\w+@\d+|\w*auc)$"
PER_USER = _table(
    "per_user",
    {
        Col.METHOD: _ID,
        Col.VIEW: pa.Column(ViewName),
        Col.USER_ID: _ID,
        _RANKING_METRICS: pa.Column(pl.Float64, nullable=True, regex=True),
        r"^(logged_)?(clicks|likes)(_\w+)?$": pa.Column(pl.Float64, nullable=True, regex=True, required=False),
    },
    _holds("ranking metrics are not negative", pl.min_horizontal(pl.col(_RANKING_METRICS)) >= 0),
)
RECOMMENDATIONS = _table(
    "recommendations",
    {
        Col.USER_ID: _TEXT,
        Col.ITEM_ID: pa.Column(pl.String),
        Col.RANK: pa.Column(pl.Int32, pa.Check.ge(1)),
        Col.SCORE: pa.Column(pl.Float64),
        Col.SOURCE: pa.Column(pl.String, pa.Check.isin(["model", "fallback"])),
        Col.PARTS: pa.Column(pl.String, required=False),
        Col.BECAUSE: pa.Column(pl.String, required=False),
    },
    _holds("scores are finite", pl.col(Col.SCORE).is_finite()),
)


def types_of(schema: pa.DataFrameSchema) -> dict[str, pl.DataType]:
    """The columns that such a table must have."""
    return {name: column.dtype.type for name, column in schema.columns.items() if column.required}


def only(schema: pa.DataFrameSchema, table: pl.DataFrame) -> pl.DataFrame:
    """The table's columns that the schema names, in the schema's order."""
    return table.select(name for name in schema.columns if name in table.columns)


ALL = [value for value in list(globals().values()) if isinstance(value, pa.DataFrameSchema)]
