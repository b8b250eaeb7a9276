"""A Delta table, a partition at a time. Its folder also holds deleted rows, so only its log says what to read.

`deltalake` reads the log, once. The data files are read here, since its own scan gives their rows in no set order.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import polars as pl
import pyarrow as pa

from pipeline.config.errors import InputError
from pipeline.config.paths import scheme_of
from pipeline.sources.remote import Remote, partition_folder, reading
from pipeline.storage.digests import digest_of

if TYPE_CHECKING:
    from deltalake import DeltaTable

# Raise it when the same table comes to give other rows.
_VERSION = 2
_KNOWN_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "typeWidening"),
    *("v2Checkpoint", "vacuumProtocolCheck", "variantType"),
}
_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_ROW = "\0row"


class _DataFile(NamedTuple):
    place: str
    deleted_rows: pl.Series | None


@dataclass(frozen=True)
class DeltaPartition(Remote):
    """`mapping` is the table's mode of column mapping: none, name or id."""

    values: dict[str, Any] = field(compare=False)
    files: list[_DataFile] = field(compare=False, repr=False)
    schema: pa.Schema = field(compare=False, repr=False)
    mapping: str

    def download(self, path: Path) -> None:
        pl.concat(map(self._rows_of, self.files), how="vertical_relaxed").sink_parquet(path)

    def state_now(self) -> str | None:
        """A version of a table never changes."""
        return self.state

    def _rows_of(self, file: _DataFile) -> pl.LazyFrame:
        rows = pl.scan_parquet(file.place, glob=False, hive_partitioning=False)
        stored = rows.collect_schema()
        if self.mapping == "id":
            known = set(map(self._stored_name, self.schema))
            if any(name not in known and not name.startswith(("col-", "_")) for name in stored):
                raise ValueError("one of its files has columns that only their ids tell apart. Rewrite the table.")
        if file.deleted_rows is not None:
            rows = rows.with_row_index(_ROW).filter(~pl.col(_ROW).is_in(file.deleted_rows.implode()))
        columns = []
        for column in self.schema:
            if column.name in self.values or (name := self._stored_name(column)) not in stored:
                columns.append(pl.lit(self.values.get(column.name)).cast(_dtype(column.type)).alias(column.name))
            else:
                columns.append(self._as_declared(pl.col(name), stored[name], column.type).alias(column.name))
        return rows.with_columns(columns).select(pl.selectors.by_name(self.schema.names))

    def _stored_name(self, column: pa.Field) -> str:
        physical = (column.metadata or {}).get(_PHYSICAL_NAME)
        return physical.decode() if physical and self.mapping != "none" else column.name

    def _as_declared(self, cells: pl.Expr, stored: Any, declared: pa.DataType) -> pl.Expr:
        """With the names and types that the table has now, which may have changed since the file was written."""
        if pa.types.is_struct(declared):
            kinds, fields = stored.to_schema(), []
            for each in declared:
                if (name := self._stored_name(each)) in kinds:
                    fields.append(self._as_declared(cells.struct.field(name), kinds[name], each.type).alias(each.name))
                else:
                    fields.append(pl.lit(None, _dtype(each.type)).alias(each.name))
            return pl.when(cells.is_not_null()).then(pl.struct(fields))
        if pa.types.is_list(declared):
            return cells.list.eval(self._as_declared(pl.element(), stored.inner, declared.value_type))
        return cells if pa.types.is_nested(declared) else cells.cast(_dtype(declared))


def delta_partitions(table: str, name: str) -> list[Remote]:
    with reading(name, "delta"):
        from deltalake import DeltaTable

        delta = DeltaTable(table)
        features = {feature.removesuffix("-preview") for feature in delta.protocol().reader_features or ()}
        if unknown := sorted(features - _KNOWN_FEATURES):
            raise ValueError(f"recause does not know its reader features ({', '.join(unknown)}).")
        if not delta.file_uris():
            raise InputError(f"The Delta table {name} is empty.")
        schema, columns = pa.schema(delta.schema().to_arrow()), delta.metadata().partition_columns
        # deltalake fails to flatten the whole of this table if only some files have a deletion vector.
        wanted = ["path", "modification_time", *(["partition"] if columns else [])]
        files = pl.DataFrame(pa.table(delta.get_add_actions().select(wanted)).flatten())
        deleted = _deleted_rows(delta, files["path"].to_list()) if "deletionVectors" in features else {}
    mapping = delta.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    shared, keys = [_VERSION, delta.schema().to_json()], [f"partition.{key}" for key in columns]
    # The log lists the newest commit first, and a checkpoint forgets which commit added a file.
    files = files.sort(*keys, "modification_time", "path")
    partitions: list[Remote] = []
    for values, own in files.group_by(keys, maintain_order=True) if keys else [((), files)]:
        pairs = dict(zip(columns, values, strict=True))
        folders = "".join(partition_folder(*pair) for pair in pairs.items())
        state = digest_of([shared, [(path, list(deleted.get(path, ()))) for path in own["path"]]])
        data = [_DataFile(_place_of(path, table), deleted.get(path)) for path in own["path"]]
        partitions.append(DeltaPartition(f"{name}{folders}/rows.parquet", state, pairs, data, schema, mapping))
    return partitions


def _place_of(path: str, table: str) -> str:
    """The log has URL-encoded paths, which in a shallow clone are whole URLs."""
    return unquote(path) if scheme_of(path) else f"{table}/{unquote(path)}"


def _deleted_rows(delta: "DeltaTable", paths: list[str]) -> dict[str, pl.Series]:
    """The numbers of the rows that deletion vectors hide, by the path of their file in the log."""
    by_plain_path, root = {unquote(path): path for path in paths}, unquote(delta.table_uri).rstrip("/")
    vectors = pl.DataFrame(delta.deletion_vectors())
    return {
        by_plain_path[unquote(uri).removeprefix(f"{root}/")]: (~kept).arg_true()
        for uri, kept in zip(vectors["filepath"], vectors["selection_vector"], strict=True)
    }


def _dtype(kind: pa.DataType) -> pl.DataType:
    return pl.Series(pa.nulls(0, kind)).dtype
