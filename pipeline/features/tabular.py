"""The features that need no encoder: tags, and vectors that the user already has."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from pipeline.config.errors import InputError
from pipeline.ingest.numbers import read_numbers
from pipeline.ingest.raw import LIST_SEPARATOR, RawTable, present

MOST_TAGS = 1024


def read_tags(table: RawTable, column: str, separator: str) -> pl.Series:
    """A list of tags per row, whose letter case and surrounding spaces do not count."""
    listed = table.with_lists_in([column])
    if separator.strip() == "," and listed.column(column).dtype != table.column(column).dtype:
        # The commas between the values of a list are gone, and any that are left were in quotes.
        separator = ""
    cells = listed.text(column).str.replace_all(separator or LIST_SEPARATOR, LIST_SEPARATOR, literal=True)
    return cells.str.split(LIST_SEPARATOR).list.eval(
        pl.element().str.strip_chars().str.to_lowercase().replace("", None)
    )


def tag_vectors(tags: pl.Series) -> NDArray[np.float32]:
    """A column for each of the commonest tags, with 1 where the item has it."""
    cells = tags.to_frame("tag").with_row_index("row").explode("tag")
    counts = cells["tag"].value_counts().sort("count", "tag", descending=[True, False])
    cells = cells.join(counts.head(MOST_TAGS).with_row_index("column"), "tag")
    vectors = np.zeros((len(tags), min(len(counts), MOST_TAGS)), np.float32)
    vectors[cells["row"].to_numpy(), cells["column"].to_numpy()] = 1
    return vectors


def read_vectors(table: RawTable, columns: Sequence[str], decimal: str) -> pl.Series:
    """A list of numbers per row, or null: from one column of lists such as `[0.1, 2]`, or from a column per number."""
    if len(columns) > 1:
        numbers, wrong = zip(*(read_numbers(table, table.column(column), decimal) for column in columns), strict=True)
        cells = pl.DataFrame({str(place): column for place, column in enumerate(numbers)})
        is_filled = pl.any_horizontal(pl.all().is_not_null())
        vectors = cells.select(pl.when(is_filled).then(pl.concat_list(pl.all()))).to_series()
        broken = pl.select(pl.any_horizontal(*wrong)).to_series()
    else:
        vectors = table.column(columns[0])
        if not isinstance(vectors.dtype, pl.List | pl.Array):
            text = present(vectors)
            text = text.str.replace_all(",", ".") if decimal == "," else text
            vectors = text.str.extract_all(rf"[^\s,;|\[\]()'\"{LIST_SEPARATOR}]+")
        broken = pl.repeat(False, len(vectors), eager=True)
    vectors = vectors.cast(pl.List(pl.Float32), strict=False)
    broken |= vectors.list.eval(~pl.element().is_finite().fill_null(False)).list.any().fill_null(False)
    if broken.any():
        raise InputError(
            f"{table.name}, line {table.line_of(broken)}: the vector in '{columns[0]}' is not all numbers."
        )
    return vectors.to_frame("vector").select(pl.when(pl.col("vector").list.len() > 0).then("vector")).to_series()
