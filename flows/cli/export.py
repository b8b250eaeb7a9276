"""Recommendations to a file, a chunk at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandera.polars as pa
import polars as pl

from data_contracts import Col, schemas, store
from pipeline.config.errors import InputError
from pipeline.scoring.recommender import Row
from pipeline.storage.atomic import replacing

_COLUMNS = schemas.types_of(schemas.RECOMMENDATIONS)
_PIECE_ROWS = 100_000


def write_recommendations(chunks: Iterable[list[Row]], path: Path, extras: Sequence[str] = ()) -> int:
    """Parquet or CSV, by the name's ending. Returns the number of rows. A failure leaves any earlier file as it was.

    The `extras` are further keys of the rows, which are written as text, or as JSON if they are lists or objects.
    """
    if path.suffix.lower() not in (".parquet", ".csv") or path.is_dir():
        raise InputError(f"--out must name a .parquet or .csv file, not '{path}'.")
    count, schema = (
        0,
        schemas.RECOMMENDATIONS.add_columns({name: pa.Column(pl.String, nullable=True) for name in extras}),
    )

    def pieces() -> Iterator[pl.DataFrame]:
        nonlocal count
        for rows in _regrouped(chunks):
            count += len(rows)
            piece = pl.DataFrame({key: [row[key] for row in rows] for key in _COLUMNS}, _COLUMNS)
            yield piece.with_columns(pl.Series(key, [_text(row[key]) for row in rows], pl.String) for key in extras)

    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            store.write_pieces(schema, pieces(), draft)
        else:
            with draft.open("wb") as file:
                for number, piece in enumerate(pieces()):
                    checked = store.check(schema, piece)
                    inert = checked.with_columns(map(_inert, (Col.USER_ID, Col.ITEM_ID, *extras)))
                    inert.write_csv(file, include_header=not number)
    return count


def _regrouped(chunks: Iterable[list[Row]]) -> Iterator[list[Row]]:
    """At least one list, and none much over `_PIECE_ROWS`."""
    rows: list[Row] = []
    for chunk in chunks:
        if len(rows) >= _PIECE_ROWS:
            yield rows
            rows = []
        rows += chunk
    yield rows


def _text(cell: object) -> str | None:
    return cell if isinstance(cell, str | None) else json.dumps(cell)


def _inert(column: str) -> pl.Expr:
    """An apostrophe before any text that a spreadsheet would run as a formula. A negative number is none."""
    text = pl.col(column)
    formula = text.str.contains(r"^\s*[=+\-@]") & ~text.str.contains(r"^-\d+(\.\d+)?$")
    return pl.when(formula).then("'" + text).otherwise(text).alias(column)
