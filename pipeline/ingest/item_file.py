"""Reading the item file, which may have several rows for an item, and the other files that have a row for each id."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

import polars as pl

from data_contracts import Col
from data_contracts.columns import Time
from pipeline.config.errors import InputError
from pipeline.config.findings import Finding
from pipeline.config.input_files import CauseFile, CurrentFile, FileSpec, Items
from pipeline.config.study import Study
from pipeline.ingest.numbering import ROW_NUMBER
from pipeline.reading.conditions import FileCondition, columns_of, with_value
from pipeline.reading.layouts import read_table
from pipeline.reading.numbers import read_numbers
from pipeline.reading.raw import IfPresent, RawTable, doubting_header, present
from pipeline.reading.times import read_dates, read_times
from pipeline.scoring.names import LIST_SEPARATOR
from pipeline.sources.file_stages import local_files
from pipeline.storage.workspace import Workspace

# Trying every spelling of a time on a long column of titles would take seconds. So a kept column is read as times only
# if one of its first cells has three numbers, after any names of a day and a month, or else one long number.
_CELLS_TRIED = 20
_LIKE_A_TIME = r"^(\w{3,9},? ){0,2}\d+(\D{1,11}\d+){2}|^\d{5,}"


class ItemFile(NamedTuple):
    """What is known of the items.

    Attributes:
        items: A row for each item, with its title, category, date of publication and whether it is available.
        kept: A row for each cell of the columns of `[items] keep`, or None if there are none.
    """

    items: pl.DataFrame
    kept: pl.DataFrame | None
    findings: list[Finding]


def item_tables(
    study: Study,
    workspace: Workspace,
    spec: FileSpec,
    id_column: str,
    columns: Sequence[str] | None,
    *,
    of_users: bool = False,
) -> Iterator[RawTable]:
    """Yield the rows of each file of a table in which every row has an id.

    Args:
        id_column: The column or the expression that gives the id.
        columns: The other columns to read, among which "" is skipped. None reads all.
        of_users: Whether the rows are users', in which case no error quotes the file.

    Raises:
        InputError: A row cannot be used. These files have no table of rejected rows.
    """
    wanted = None
    if columns is not None:
        wanted = columns_of(id_column) + [column for column in columns if column]

    for path, name in local_files(study, workspace, spec).items():
        table = read_table(path, name, spec, wanted)
        with doubting_header(table) if of_users else nullcontext():
            table = with_value(table, "id", id_column, spec)
            lacks_id = table.text(id_column).is_null()
        if len(table.faults):
            line, reason, _ = table.faults.row(0)
            raise InputError(f"{table.name}, line {line} {reason}. Check its quotes, or set `separator`.")
        if lacks_id.any():
            raise InputError(f"{table.name}, line {table.line_of(lacks_id)}: {id_column} is empty.")
        yield table


def tables_with_values(
    study: Study, workspace: Workspace, spec: CauseFile | CurrentFile, expressions: Mapping[str, str]
) -> Iterator[RawTable]:
    """Yield the rows of each file of a table of items, with a column worked out for each of its other keys.

    Args:
        expressions: Each of those keys' column or expression. One that is "" is not set, and is skipped.
    """
    given = {key: text for key, text in expressions.items() if text}
    columns = [column for text in given.values() for column in columns_of(text)]
    for read in item_tables(study, workspace, spec, spec.item, columns, of_users=bool(spec.user)):
        table = read
        for key, text in given.items():
            table = with_value(table, key, text, spec)
        yield table


def read_time_column(table: RawTable, column: str, spec: FileSpec) -> pl.Series:
    """Return a column's times, with null for an empty cell. Raises `InputError` if a cell holds anything else."""
    cells = table.column(column)
    times, is_wrong = read_dates(cells, spec, f"{table.name}, column '{column}'")
    if is_wrong.any():
        raise InputError(f"{table.name}, line {table.line_of(is_wrong)}: {column} is not a time. Set `time_format`.")
    return times


def read_item_file(study: Study, workspace: Workspace) -> ItemFile | None:
    """Read the item file into tables that go by `item_id`, or return None if the study has none.

    Of an item with several rows, the first title, category and date count, and it is available if any row is.
    """
    spec = study.item_file
    if spec is None:
        return None
    condition = FileCondition("available", spec.available) if spec.available else None
    may_hold_lists = [*spec.keep, *(condition.columns if condition else [])]
    columns = [spec.title or IfPresent(Col.TITLE), spec.category, spec.published, *may_hold_lists]

    described = []
    kept_cells = []
    findings = []
    for table in item_tables(study, workspace, spec, spec.id, columns):
        table = table.with_lists_in(may_hold_lists)
        ids = table.text(spec.id).to_frame(Col.ITEM_ID)
        described.append(ids.with_columns(_describe_items(table, spec, condition)))
        for column in dict.fromkeys(spec.keep):
            kept_cells.append(ids.with_columns(_read_kept_column(table, column, spec)))
        findings += table.findings

    first_known = pl.col(Col.TITLE, Col.CATEGORY, Col.PUBLISHED).drop_nulls().first()
    items = pl.concat(described).group_by(Col.ITEM_ID).agg(first_known, pl.any(Col.AVAILABLE))
    if not kept_cells:
        return ItemFile(items, None, findings)
    row_of_item = ROW_NUMBER.over(Col.COLUMN, Col.ITEM_ID).alias(Col.ROW)
    return ItemFile(items, pl.concat(kept_cells).with_columns(row_of_item), findings)


def _describe_items(table: RawTable, spec: Items, condition: FileCondition | None) -> list[pl.Expr]:
    """Return each row's title, category, date of publication and availability."""
    titles = None
    if spec.title or table.has(Col.TITLE):
        titles = table.text(spec.title or Col.TITLE)
    categories = table.text(spec.category) if spec.category else None
    published = _read_published(table, spec) if spec.published else None
    available = _test_availability(table, spec, condition) if condition else True
    return [
        pl.lit(titles, pl.String).alias(Col.TITLE),
        pl.lit(categories, pl.String).alias(Col.CATEGORY),
        pl.lit(published, Time).alias(Col.PUBLISHED),
        pl.lit(available).alias(Col.AVAILABLE),
    ]


def _read_published(table: RawTable, spec: Items) -> pl.Series:
    cells = table.column(spec.published)
    times, is_wrong = read_dates(cells, spec, f"{table.name}, column '{spec.published}'")
    if is_wrong.any():
        place = f"{table.name}, line {table.line_of(is_wrong)}"
        raise InputError(f"{place}: '{cells.filter(is_wrong)[0]}' is not a time. Set `time_format`.")
    return times


def _test_availability(table: RawTable, spec: Items, condition: FileCondition) -> pl.Series:
    outcome = condition.on(table, spec)
    has_fault = outcome.fault.is_not_null()
    if has_fault.any():
        raise InputError(f"{table.name}, line {table.line_of(has_fault)}: {outcome.fault.drop_nulls()[0]}.")
    return outcome.met


def _read_kept_column(table: RawTable, column: str, spec: Items) -> list[pl.Expr]:
    """Return a kept column as text, as numbers and as times, since a request may compare it with any of them."""
    cells = table.column(column)
    texts = table.text(column)
    lists = table.lists(column)
    if lists is not None:
        # The last separator tells a list of one value from a plain cell.
        texts = lists.list.join(LIST_SEPARATOR).replace("", None) + LIST_SEPARATOR

    numbers = None
    with suppress(InputError):
        numbers, _ = read_numbers(table, cells, spec.decimal)

    times = None
    if present(cells).drop_nulls().head(_CELLS_TRIED).str.contains(_LIKE_A_TIME).any():
        with suppress(InputError):
            times = read_times(cells, spec, "")

    return [
        pl.lit(column).alias(Col.COLUMN),
        pl.lit(texts).alias(Col.TEXT),
        pl.lit(numbers, pl.Float64).alias(Col.NUMBER),
        pl.lit(times, Time).alias(Col.TIME),
    ]
