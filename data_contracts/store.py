"""Reading and writing tables as parquet, checked on the way in and on the way out."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pandera.polars as pa
import polars as pl
import pyarrow
import pyarrow.parquet as pq
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError, SchemaErrors

from data_contracts.files import naming
from data_contracts.names import Col
from data_contracts.schemas import ViewName

FORMAT_VERSION = 1
_FORMAT_KEY = "recause.format"
_MOST_REMEMBERED = 10_000
# The schemas and contents that have passed in this process. A run reads a table many times, and a check is slow.
_passed: set[tuple[object, ...]] = set()


class ContractError(Exception):
    """A table breaks its schema. That is a fault in recause, or a file damaged on disk."""


class Sizes(NamedTuple):
    """The lengths of the `users` and `items` tables. Their rows are numbered from 0, so these say which keys exist."""

    user: int
    item: int


def check(schema: pa.DataFrameSchema, table: pl.DataFrame, sizes: Sizes | None = None) -> pl.DataFrame:
    try:
        with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
            schema.validate(table)
    except (SchemaError, SchemaErrors) as error:
        raise ContractError(f"The {schema.name} table breaks its contract: {str(error)[:400]}") from None
    for key, size in sizes._asdict().items() if sizes else ():
        if key in table.columns and (table[key] >= size).any():
            raise ContractError(f"The {schema.name} table refers to {key} {table[key].max()!s}, of only {size}.")
    return table


def write(schema: pa.DataFrameSchema, table: pl.DataFrame, path: Path, sizes: Sizes | None = None) -> None:
    """`sizes` is required of every table that refers to users or items."""
    if sizes is None and set(Sizes._fields) & set(table.columns):
        raise ContractError(f"The {schema.name} table cannot be written without the sizes that its keys refer to.")
    # Equal tables must give equal bytes however they were put together, since stages are named by content.
    write_pieces(schema, [table.rechunk()], path, sizes)
    with path.open("rb") as file:
        _remember((schema.name, hashlib.file_digest(file, "sha256").digest()))


def write_pieces(
    schema: pa.DataFrameSchema, pieces: Iterable[pl.DataFrame], path: Path, sizes: Sizes | None = None
) -> None:
    """Write one or more pieces with the same columns, holding one at a time."""
    tables = (check(schema, piece, sizes).to_arrow() for piece in pieces)
    first = next(tables)
    stamped = first.schema.with_metadata({_FORMAT_KEY: str(FORMAT_VERSION), "recause.table": schema.name})
    with naming(path), path.open("wb") as file, pq.ParquetWriter(file, stamped, compression="zstd") as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def read(schema: pa.DataFrameSchema, *paths: Path) -> pl.DataFrame:
    """The rows of these files, one after another, checked once."""
    tables, digests = zip(*map(_read_file, paths), strict=True)
    table, key = pl.concat(tables), (schema.name, *digests)
    try:
        if key not in _passed:
            check(schema, table)
    except ContractError as error:
        raise ContractError(f"{error} It was read from {', '.join(map(str, paths[:3]))}.") from None
    _remember(key)
    return table


def _remember(key: tuple[object, ...]) -> None:
    if len(_passed) > _MOST_REMEMBERED:
        _passed.clear()
    _passed.add(key)


def _read_file(path: Path) -> tuple[pl.DataFrame, bytes]:
    """The table, and the digest of the very bytes that it came from."""
    try:
        with naming(path):
            content = path.read_bytes()
            metadata = pq.read_schema(pyarrow.BufferReader(content)).metadata or {}
        if (version := int(metadata.get(_FORMAT_KEY.encode(), 0))) != FORMAT_VERSION:
            raise ContractError(f"{path} has table format {version}, and this recause reads format {FORMAT_VERSION}.")
        table = pl.read_parquet(content)
    except (pyarrow.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ContractError(f"{path} is damaged: {error}") from None
    # A table from an earlier release lists fewer views.
    table = table.cast({Col.VIEW: ViewName}) if isinstance(table.schema.get(Col.VIEW), pl.Enum) else table
    return table, hashlib.sha256(content).digest()
