"""Reading and writing tables as parquet, checked on the way in and on the way out.

A table that grows with the log's rows is written and read in pieces. Each holds whole users, so that any rule about
a user's rows can be checked, and any work on them done, within one piece.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pandera.polars as pa
import polars as pl
import pyarrow
import pyarrow.parquet as pq
from pandera.errors import SchemaError, SchemaErrors

from data_contracts.files import naming
from data_contracts.names import Col
from data_contracts.schemas import ViewName
from data_contracts.validation import validate

FORMAT_VERSION = 1
# The served log gained `options` and an experiment's columns in its format 2. Files of format 1 are read without them.
_LATER_VERSIONS = {"served": 2}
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
        validate(schema, table)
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
    write_pieces(schema, [table], path, sizes)


def write_pieces(
    schema: pa.DataFrameSchema, pieces: Iterable[pl.DataFrame], path: Path, sizes: Sizes | None = None
) -> None:
    """Write one or more pieces with the same columns, holding one at a time."""
    with writing(schema, path, sizes) as add:
        for piece in pieces:
            add(piece)


@contextmanager
def writing(
    schema: pa.DataFrameSchema, path: Path, sizes: Sizes | None = None
) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Gives a function that adds a piece to the table. It must be called at least once."""
    writer, last_user = None, -1

    def add(piece: pl.DataFrame) -> None:
        nonlocal writer, last_user
        # Equal tables must give equal bytes however they were put together, since stages are named by content.
        table = check(schema, piece.rechunk(), sizes).to_arrow()
        if Col.USER in piece.columns and len(piece):
            first, last = piece.select(first=pl.min(Col.USER), last=pl.max(Col.USER)).row(0)
            if first <= last_user:
                raise ContractError(f"The {schema.name} table has user {first} out of order, or in two pieces.")
            last_user = last
        if writer is None:
            stamped = table.schema.with_metadata({_FORMAT_KEY: str(_version(schema)), "recause.table": schema.name})
            # A dictionary of numbers takes longer to build than it saves.
            texts = [name for name, kind in piece.schema.items() if not (kind.is_numeric() or kind.is_temporal())]
            file = stack.enter_context(path.open("wb"))
            writer = stack.enter_context(pq.ParquetWriter(file, stamped, compression="zstd", use_dictionary=texts))
        with naming(path):
            writer.write_table(table, row_group_size=max(1, len(piece)))

    with naming(path), ExitStack() as stack:
        yield add
    _remember((schema.name, _digest(path)))


def pieces(schema: pa.DataFrameSchema, path: Path) -> Iterator[pl.DataFrame]:
    """The pieces in which a table was written."""
    key, rows, start = (schema.name, _digest(path)), scan(path), 0
    groups = pq.read_metadata(path)
    for count in (groups.row_group(number).num_rows for number in range(groups.num_row_groups)):
        piece = rows.slice(start, count).collect().rechunk()
        yield piece if key in _passed else check(schema, piece)
        start += count
    _remember(key)


def scan(*paths: Path) -> pl.LazyFrame:
    """A stage's files, for a streaming query. They were checked when written, and the stage vouches for their bytes."""
    return pl.scan_parquet(list(paths), glob=False, hive_partitioning=False)


def read_where(schema: pa.DataFrameSchema, path: Path, condition: pl.Expr | str) -> pl.DataFrame:
    """The rows of a stage's table that meet a condition, without ever holding the others."""
    return check(schema, scan(path).filter(condition).collect(engine="streaming").rechunk())


def read(schema: pa.DataFrameSchema, *paths: Path) -> pl.DataFrame:
    """The rows of these files, one after another, checked once."""
    tables, digests = zip(*(_read_file(path, _version(schema)) for path in paths), strict=True)
    table, key = pl.concat(tables, how="diagonal"), (schema.name, *digests)
    try:
        if key not in _passed:
            check(schema, table)
    except ContractError as error:
        raise ContractError(f"{error} It was read from {', '.join(map(str, paths[:3]))}.") from None
    _remember(key)
    return table


def _version(schema: pa.DataFrameSchema) -> int:
    return _LATER_VERSIONS.get(str(schema.name), FORMAT_VERSION)


def _digest(path: Path) -> bytes:
    with naming(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _remember(key: tuple[object, ...]) -> None:
    if len(_passed) > _MOST_REMEMBERED:
        _passed.clear()
    _passed.add(key)


def _read_file(path: Path, newest: int) -> tuple[pl.DataFrame, bytes]:
    """The table, and the digest of the very bytes that it came from."""
    try:
        with naming(path):
            content = path.read_bytes()
            metadata = pq.read_schema(pyarrow.BufferReader(content)).metadata or {}
        if not 1 <= (version := int(metadata.get(_FORMAT_KEY.encode(), 0))) <= newest:
            raise ContractError(f"{path} has table format {version}, and this recause reads format {newest}.")
        table = pl.read_parquet(content)
    except (pyarrow.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ContractError(f"{path} is damaged: {error}") from None
    # A table from an earlier release lists fewer views.
    table = table.cast({Col.VIEW: ViewName}) if isinstance(table.schema.get(Col.VIEW), pl.Enum) else table
    return table, hashlib.sha256(content).digest()
