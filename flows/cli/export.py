"""Recommendations to a file, a chunk at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from data_contracts import Col, schemas, store
from pipeline.config.errors import InputError
from pipeline.scoring.recommender import EXPLANATIONS, Row
from pipeline.storage.atomic import replacing

_COLUMNS = schemas.types_of(schemas.RECOMMENDATIONS)
_PIECE_ROWS = 100_000


def write_recommendations(chunks: Iterable[list[Row]], path: Path, *, explained: bool) -> int:
    """Parquet or CSV, by the name's ending. Returns the number of rows. A failure leaves any earlier file as it was."""
    if path.suffix.lower() not in (".parquet", ".csv") or path.is_dir():
        raise InputError(f"--out must name a .parquet or .csv file, not '{path}'.")
    count = 0

    def pieces() -> Iterator[pl.DataFrame]:
        nonlocal count
        for rows in _regrouped(chunks):
            count += len(rows)
            piece = pl.DataFrame({key: [row[key] for row in rows] for key in _COLUMNS}, _COLUMNS)
            explanations = {key: [json.dumps(row[key]) for row in rows] for key in EXPLANATIONS if explained}
            yield piece.with_columns(pl.Series(key, cells, pl.String) for key, cells in explanations.items())

    with replacing(path) as draft:
        if path.suffix.lower() == ".parquet":
            store.write_pieces(schemas.RECOMMENDATIONS, pieces(), draft)
        else:
            with draft.open("wb") as file:
                for number, piece in enumerate(pieces()):
                    checked = store.check(schemas.RECOMMENDATIONS, piece)
                    inert = checked.with_columns(_inert(Col.USER_ID), _inert(Col.ITEM_ID))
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


def _inert(column: str) -> pl.Expr:
    """An apostrophe before any id that a spreadsheet would run as a formula. A negative number is none."""
    text = pl.col(column)
    formula = text.str.contains(r"^\s*[=+\-@]") & ~text.str.contains(r"^-\d+$")
    return pl.when(formula).then("'" + text).otherwise(text).alias(column)
