"""A Delta table, a partition at a time. Its folder also holds deleted rows, so only its log says what to read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl

from pipeline.config.errors import InputError
from pipeline.sources.remote import Remote, reading
from pipeline.storage.digests import digest_of


@dataclass(frozen=True)
class DeltaPartition(Remote):
    table: str
    version: int
    values: tuple[tuple[str, Any], ...]

    def download(self, path: Path) -> None:
        own = (pl.col(column).is_null() if value is None else pl.col(column) == value for column, value in self.values)
        pl.scan_delta(self.table, version=self.version).filter(True, *own).sink_parquet(path)

    def state_now(self) -> str | None:
        """A version of a table never changes."""
        return self.state


def delta_partitions(table: str, name: str) -> list[Remote]:
    with reading(name, "delta"):
        from deltalake import DeltaTable

        delta = DeltaTable(table)
        files, columns = pl.DataFrame(delta.get_add_actions(flatten=True)), delta.metadata().partition_columns
    if files.is_empty():
        raise InputError(f"The Delta table {name} is empty.")
    # A deletion vector removes rows and leaves their file's name as it was.
    hides_rows = "deletionVectors" in (delta.protocol().reader_features or ())
    shared, keys = [delta.schema().to_json(), hides_rows and delta.version()], [f"partition.{key}" for key in columns]
    partitions: list[Remote] = []
    for values, own in files.sort(*keys, "path").group_by(keys, maintain_order=True) if keys else [((), files)]:
        pairs = tuple(zip(columns, values, strict=True))
        folders = "".join(f"/{column}={quote(str(value), safe='')}" for column, value in pairs)
        state = digest_of([shared, sorted(own["path"])])
        partitions.append(DeltaPartition(f"{name}{folders}/rows.parquet", state, table, delta.version(), pairs))
    return partitions
