"""The catalogue: the log's items and the item file's, numbered in the order of their ids."""

from datetime import datetime

import polars as pl

from data_contracts import Col, schemas
from data_contracts.columns import Time
from pipeline.config.errors import InputError
from pipeline.config.findings import Finding
from pipeline.config.input_files import Items
from pipeline.config.study import Study
from pipeline.ingest.ids import is_missing_id
from pipeline.ingest.item_file import ItemFile
from pipeline.ingest.numbering import ROW_NUMBER, rows_of
from pipeline.reading.raw import SUM_NAME

LISTED = "listed"


def catalogue(
    study: Study, item_file: ItemFile | None, logged_ids: pl.Series, before: datetime | None = None
) -> ItemFile:
    """Return a numbered row for each item in the log or the item file, and their kept columns by row number.

    With an item file, the column `listed` says which items are in it.

    Args:
        item_file: What `read_item_file` returned.
        logged_ids: The items that the log has.
        before: Give the catalogue as it was at this time. The item file is today's, so it then adds only the items that
            were published by then. What was available then is not known, so everything is.

    Raises:
        InputError: The item file has none of the log's items, or none that is available.
    """
    logged = logged_ids.to_frame(Col.ITEM_ID)
    spec = study.item_file
    if spec is None or item_file is None:
        items = logged.with_columns(
            pl.lit(None, pl.String).alias(Col.TITLE),
            pl.lit(None, pl.String).alias(Col.CATEGORY),
            pl.lit(None, Time).alias(Col.PUBLISHED),
            pl.lit(True).alias(Col.AVAILABLE),
        )
        return ItemFile(_number_items(items), None, [])

    listed = item_file.items
    kept = item_file.kept
    findings = list(item_file.findings)
    listed_ids = listed[Col.ITEM_ID]
    is_logged = listed_ids.is_in(logged_ids.implode())
    is_sum = listed_ids.str.contains(SUM_NAME) & ~is_logged
    for name in listed_ids.filter(is_sum):
        findings.append(Finding("sum row", f"The item file's row '{name}' was taken for a sum, and left out."))
    is_item = ~is_sum & ~is_missing_id(listed_ids)
    if before:
        listed = listed.filter(is_item, is_logged | (pl.col(Col.PUBLISHED) < before))
    else:
        listed = listed.filter(is_item)
        findings += _find_unlisted(logged, listed, spec)

    # An item that is only in the item file has no clicks, so any minimum removes it.
    listed = listed.with_columns(pl.lit(True).alias(LISTED))
    items = logged.join(listed, Col.ITEM_ID, "left" if study.log.min_item_clicks else "full", coalesce=True)
    is_available = pl.col(Col.AVAILABLE).fill_null(not spec.available) | bool(before)
    items = _number_items(items.with_columns(is_available, pl.col(LISTED).fill_null(False)))
    if not items[Col.AVAILABLE].any():
        raise InputError(f'No item meets available = "{spec.available}".')

    if kept is not None:
        kept = kept.with_columns(rows_of(kept[Col.ITEM_ID], items[Col.ITEM_ID]).alias(Col.ITEM)).drop_nulls(Col.ITEM)
        kept = schemas.select_columns(schemas.ITEM_COLUMNS, kept).sort(Col.COLUMN, Col.ITEM, Col.ROW)
    return ItemFile(items, kept, findings)


def _find_unlisted(logged: pl.DataFrame, listed: pl.DataFrame, spec: Items) -> list[Finding]:
    """Warn of the log's items that the item file lacks, and raise `InputError` if it lacks them all."""
    unlisted = logged.join(listed, Col.ITEM_ID, "anti")[Col.ITEM_ID].sort()
    if unlisted.is_empty():
        return []
    problem = f"{len(unlisted):,} of the log's {len(logged):,} items, such as '{unlisted[0]}', are not in the item file"
    if len(unlisted) == len(logged):
        example = f"'{listed[Col.ITEM_ID].min()!s}'" if len(listed) else "none"
        raise InputError(f"{problem}, whose ids are like {example}. Check [items] id.")
    if spec.available:
        problem += ", and count as unavailable"
    return [Finding("unlisted items", f"{problem}.")]


def _number_items(items: pl.DataFrame) -> pl.DataFrame:
    return items.sort(Col.ITEM_ID).with_columns(ROW_NUMBER.alias(Col.ITEM))
