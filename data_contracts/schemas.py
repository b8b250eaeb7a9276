"""The stored tables. A column named `user` or `item` is a row number of the `users` or `items` table."""

from collections.abc import Callable
from typing import Any

import pandera.polars as pa
import polars as pl

PARTS = ("train", "validation", "test")
VIEWS = ("natural", "balanced", "liked", "slate", "randomised", "truth", "cold")

Part = pl.Enum(PARTS)
ViewName = pl.Enum(VIEWS)
Time = pl.Datetime("us")

_ID = pa.Column(pl.String, pa.Check.str_length(min_value=1))
_NUMBER = pa.Column(pl.Int32, pa.Check.ge(0))
_TEXT = pa.Column(pl.String, nullable=True)
_FLAG = pa.Column(pl.Boolean)
_TIME = pa.Column(Time, nullable=True)
_FLAGS = {"click": _FLAG, "engaged": _FLAG, "like": _FLAG}
_PAIR = {"user": _NUMBER, "item": _NUMBER}
_SLATE = pa.Column(pl.Int32, pa.Check.ge(0), nullable=True)


def _holds(name: str, condition: pl.Expr) -> pa.Check:
    """A check that answers once for the table, since a list of failing rows could be as large as the table."""
    return _whole(name, lambda table: table.select(condition.all()).collect().item())


def _whole(name: str, test: Callable[[pl.LazyFrame], bool]) -> pa.Check:
    return pa.Check(lambda data: bool(test(data.lazyframe)), name=name, error=name)


def _unique(*key: str) -> pa.Check:
    def test(table: pl.LazyFrame) -> bool:
        return table.select(pl.struct(key).n_unique() == pl.len()).collect().item()

    return _whole(f"one row per {' and '.join(key)}", test)


def _numbered(column: str) -> pa.Check:
    return _holds(f"{column} counts the rows from 0", pl.col(column) == pl.int_range(pl.len()))


def _table(name: str, columns: dict[str, Any], *checks: pa.Check) -> pa.DataFrameSchema:
    return pa.DataFrameSchema(columns, list(checks), name=name, strict=True)


def _is_float_array(table: pl.LazyFrame) -> bool:
    vector = table.collect_schema()["vector"]
    return isinstance(vector, pl.Array) and vector.inner == pl.Float32


_IMPLIED_CLICK = _holds("engaged and like imply click", pl.col("click") | ~(pl.col("engaged") | pl.col("like")))
_VECTOR_CHECKS = (
    _whole("vector is an array of Float32", _is_float_array),
    _holds("vectors are finite", pl.col("vector").arr.sum().is_finite()),
)

SOURCE_ROWS = _table(
    "source_rows", {"user_id": _ID, "item_id": _ID, "time": _TIME, "slate_id": _TEXT, **_FLAGS}, _IMPLIED_CLICK
)
REJECTED = _table("rejected", {"file": _ID, "line": pa.Column(pl.Int64, pa.Check.ge(1)), "reason": _ID, "text": _TEXT})
USERS = _table("users", {"user": _NUMBER, "user_id": _ID}, _numbered("user"), _unique("user_id"))
ITEMS = _table(
    "items",
    {"item": _NUMBER, "item_id": _ID, "title": _TEXT, "available": _FLAG},
    _numbered("item"),
    _unique("item_id"),
)
ITEM_TRAITS = _table("item_traits", {"item": _NUMBER, "category": _TEXT, "published": _TIME}, _numbered("item"))
SLATES = _table("slates", {"slate": _NUMBER, "user": _NUMBER, "slate_id": _ID}, _numbered("slate"))
EVENTS = _table(
    "events",
    {
        **_PAIR,
        "time": _TIME,
        "moment": pa.Column(pl.Int64),
        "slate": _SLATE,
        **_FLAGS,
        "part": pa.Column(Part, nullable=True),
    },
    _IMPLIED_CLICK,
)
RANDOMISED = _table("randomised", {**_PAIR, "relevant": _FLAG}, _unique("user", "item"))
TRUTH = _table(
    "truth", {**_PAIR, "probability": pa.Column(pl.Float32, pa.Check.in_range(0, 1))}, _unique("user", "item")
)
PAIRS = _table("pairs", {"part": pa.Column(Part), **_PAIR, **_FLAGS}, _IMPLIED_CLICK, _unique("part", "user", "item"))
VIEW_ROWS = _table(
    "views",
    {"view": pa.Column(ViewName), "slate": _SLATE, **_PAIR, "relevant": _FLAG},
    _holds("only the slate view has slates", (pl.col("view") == "slate") == pl.col("slate").is_not_null()),
    _unique("view", "slate", "user", "item"),
)
PAST = _table("past", _PAIR, _unique("user", "item"))
EDGES = _table(
    "edges",
    {**_PAIR, **_FLAGS},
    _IMPLIED_CLICK,
    _holds("pairs ascend without repeats", (pl.col("user").cast(pl.Int64) * 2**31 + pl.col("item")).diff() > 0),
)
VECTORS = _table(
    "vectors",
    {"item": _NUMBER, "present": _FLAG, "first_tag": _TEXT, "vector": pa.Column()},
    _numbered("item"),
    *_VECTOR_CHECKS,
)
MEDIA_GAPS = _table("media_gaps", {"item_id": _ID, "reason": _ID})
CACHED_VECTORS = _table("cached_vectors", {"content": _ID, "vector": pa.Column()}, *_VECTOR_CHECKS)
FILE_DIGESTS = _table("file_digests", {"path": _ID, "state": _ID, "digest": _ID}, _unique("path"))
PER_USER = _table(
    "per_user",
    {
        "method": _ID,
        "view": pa.Column(ViewName),
        "user_id": _ID,
        r"^(\w+@\d+|\w*auc)$": pa.Column(pl.Float64, pa.Check.ge(0), nullable=True, regex=True),
    },
)
RECOMMENDATIONS = _table(
    "recommendations",
    {
        "user_id": pa.Column(pl.String),
        "item_id": pa.Column(pl.String),
        "rank": pa.Column(pl.Int32, pa.Check.ge(1)),
        "score": pa.Column(pl.Float64),
        "source": pa.Column(pl.String, pa.Check.isin(["model", "fallback"])),
        "parts": pa.Column(pl.String, required=False),
    },
    _holds("scores are finite", pl.col("score").is_finite()),
)

ALL = [value for value in list(globals().values()) if isinstance(value, pa.DataFrameSchema)]
