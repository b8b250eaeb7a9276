"""The item file, which may have several rows for an item."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from data_contracts.names import Col
from data_contracts.schemas import Time
from pipeline.config.errors import InputError
from pipeline.config.paths import files_of, shown
from pipeline.config.study import FileSpec, Items
from pipeline.ingest.conditions import Condition
from pipeline.ingest.layouts import read_table
from pipeline.ingest.numbers import present
from pipeline.ingest.raw import RawTable
from pipeline.ingest.times import read_times


def item_tables(
    spec: FileSpec, folder: Path, id_column: str, columns: Sequence[str]
) -> Iterator[tuple[Path, RawTable]]:
    """Each file's rows. An item file has no table of rejected rows, so a row that cannot be used is an error."""
    for path in files_of(spec.path, folder):
        table = read_table(path, shown(path, folder), spec, [id_column, *filter(None, columns)])
        nameless = table.text(id_column).is_null()
        if len(table.faults):
            line, reason, _ = table.faults.row(0)
            raise InputError(f"{table.name}, line {line} {reason}. Check its quotes, or set `separator`.")
        if nameless.any():
            raise InputError(f"{table.name}, line {table.line_of(nameless)}: {id_column} is empty.")
        yield path, table


def read_items(spec: Items, folder: Path) -> tuple[pl.DataFrame, list[str]]:
    """A row per item, with its item_id, title, available, category and published; and any warnings."""
    available = Condition("available", spec.available) if spec.available else None
    columns = [spec.title or "title", spec.category, spec.published, *(available.columns if available else [])]
    pieces, warnings = [], []
    for _, table in item_tables(spec, folder, spec.id, columns):
        title = spec.title or ("title" if table.has("title") else "")
        piece = table.text(spec.id).to_frame(Col.ITEM_ID)
        pieces.append(
            piece.with_columns(
                pl.lit(table.text(title) if title else None, pl.String).alias(Col.TITLE),
                pl.lit(table.text(spec.category) if spec.category else None, pl.String).alias(Col.CATEGORY),
                pl.lit(_published(table, spec) if spec.published else None, Time).alias(Col.PUBLISHED),
                pl.lit(_available(table, spec, available) if available else True).alias(Col.AVAILABLE),
            )
        )
        warnings += table.warnings
    first_known = pl.col(Col.TITLE, Col.CATEGORY, Col.PUBLISHED).drop_nulls().first()
    return pl.concat(pieces).group_by(Col.ITEM_ID).agg(first_known, pl.col(Col.AVAILABLE).any()), warnings


def _published(table: RawTable, spec: Items) -> pl.Series:
    cells = table.column(spec.published)
    times = read_times(cells, spec.time_format, f"{table.name}, column '{spec.published}'")
    if (wrong := times.is_null() & present(cells).is_not_null()).any():
        raise InputError(
            f"{table.name}, line {table.line_of(wrong)}: '{cells.filter(wrong)[0]}' is not a time. Set `time_format`."
        )
    return times


def _available(table: RawTable, spec: Items, condition: Condition) -> pl.Series:
    met, fault = condition.on(table, spec)
    if (wrong := fault.is_not_null()).any():
        raise InputError(f"{table.name}, line {table.line_of(wrong)}: {fault.drop_nulls()[0]}.")
    return met
