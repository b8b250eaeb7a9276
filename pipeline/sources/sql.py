"""The rows of a SQL query, through SQLAlchemy: whole, or a partition for each value of one column."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import polars as pl
import sqlalchemy as sa

from pipeline.config.addresses import public
from pipeline.config.errors import InputError
from pipeline.sources.remote import Remote, reading
from pipeline.storage.digests import digest_of

_BATCH_ROWS = 100_000
_POSTGRES = ("postgresql", "postgres")


@dataclass(frozen=True)
class SqlQuery:
    """`database` is a URL, or `$NAME` for the variable that holds one. That is read anew each time, and never kept."""

    database: str
    folder: Path
    text: str
    partition: str

    @contextmanager
    def connection(self) -> Iterator[sa.Connection]:
        given = os.environ.get(self.database[1:], "") if self.database.startswith("$") else self.database
        if "://" not in given:
            raise InputError(
                f"With a `query`, `path` must be a database's URL, such as postgresql://host/shop, or $NAME for a "
                f"variable that holds one. {self.database if self.database[:1] == '$' else 'This'} is neither."
            )
        is_postgres = given.partition("://")[0] in _POSTGRES
        with reading(self.database, "postgres" * is_postgres):
            url = sa.make_url(given)
            if "@" in (url.host or "")[1:]:
                raise ValueError("an @ in its password must be percent-encoded.")
            if is_postgres:
                url = url.set(drivername="postgresql+psycopg")
            elif url.drivername == "sqlite":
                url = url.set(database=str((self.folder / (url.database or "")).resolve(strict=True)))
            with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
                yield connection

    def select(self, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
        # A colon would name a parameter, and a comment at the end would swallow the closing bracket.
        text = sa.text(self.text.strip().rstrip(";").replace(":", r"\:") + "\n")
        return sa.select(*columns).select_from(text.columns().subquery("recause_rows"))

    def states(self, *only: sa.ColumnElement[bool]) -> dict[Any, str | None]:
        """That of each partition, by its value: its number of rows, and in PostgreSQL a checksum of them."""
        keys: list[sa.ColumnElement[Any]] = [sa.column(self.partition)] if self.partition else []
        with self.connection() as connection:
            checksum: list[sa.ColumnElement[Any]] = []
            if connection.dialect.name == "postgresql":
                checksum = [sa.literal_column("sum(hashtextextended(recause_rows::text, 0))")]
            if not keys and not checksum:
                return {None: None}
            summary = self.select(*keys, sa.func.count(), *checksum).where(*only).group_by(*keys).order_by(*keys)
            rows = connection.execute(summary).all()
        return {row[0] if keys else None: digest_of([self.database, self.text, str(row)]) for row in rows}


@dataclass(frozen=True)
class QueryPartition(Remote):
    query: SqlQuery
    value: Any

    def download(self, path: Path) -> None:
        rows = self.query.select(sa.literal_column("*")).where(*self._own())
        with self.query.connection() as connection, TemporaryDirectory() as scratch:
            streamed, parts = connection.execution_options(yield_per=_BATCH_ROWS), list[Path]()
            for batch in pl.read_database(
                rows, streamed, iter_batches=True, batch_size=_BATCH_ROWS, infer_schema_length=None
            ):
                parts.append(Path(scratch) / f"{len(parts)}.parquet")
                texts = (_as_text(cells) for cells in batch if cells.dtype == pl.Object)
                batch.with_columns(texts).write_parquet(parts[-1])
            if not parts:
                raise InputError(f"The query on {public(self.query.database)} gives no rows.")
            # A column that is empty throughout one batch has no type there.
            pl.concat(map(pl.scan_parquet, parts), how="vertical_relaxed").sink_parquet(path)

    def state_now(self) -> str | None:
        return self.query.states(*self._own()).get(self.value)

    def _own(self) -> list[sa.ColumnElement[bool]]:
        return [sa.column(self.query.partition) == self.value] if self.query.partition else []


def query_partitions(query: SqlQuery) -> list[Remote]:
    def name(value: object) -> str:
        folder = f"/{query.partition}={quote(str(value), safe='')}" if query.partition else ""
        return f"{public(query.database).partition('?')[0]}{folder}/query.parquet"

    if not (states := query.states()):
        raise InputError(f"The query on {public(query.database)} gives no rows.")
    return [QueryPartition(name(value), state, query, value) for value, state in states.items()]


def _as_text(cells: pl.Series) -> pl.Series:
    """For types that polars lacks, such as UUID."""
    return pl.Series(cells.name, [None if cell is None else str(cell) for cell in cells], pl.String)
