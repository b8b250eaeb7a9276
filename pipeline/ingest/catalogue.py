"""The catalogue: the log's items and the item file's."""

import polars as pl

from data_contracts import schemas
from data_contracts.names import Col
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.ingest.item_file import read_items

_SUM_ROW = r"(?i)^((grand |sub)?totals?|sum|summe):?$"


def catalogue(study: Study, clicked_or_shown: pl.Series) -> tuple[pl.DataFrame, list[str]]:
    """A numbered row for each item in the log or the item file, and any warnings."""
    items = clicked_or_shown.to_frame(Col.ITEM_ID)
    warnings: list[str] = []
    if study.items is None:
        unknown_texts = (pl.lit(None, pl.String).alias(column) for column in (Col.TITLE, Col.CATEGORY))
        items = items.with_columns(
            *unknown_texts, pl.lit(None, schemas.Time).alias(Col.PUBLISHED), pl.lit(True).alias(Col.AVAILABLE)
        )
    else:
        described, warnings = read_items(study.items, study.folder)
        sums = described.filter(pl.col(Col.ITEM_ID).str.contains(_SUM_ROW)).join(items, Col.ITEM_ID, "anti")
        warnings += [f"The item file's row '{name}' was taken for a sum, and left out." for name in sums[Col.ITEM_ID]]
        described = described.join(sums, Col.ITEM_ID, "anti")
        if len(unknown := items.join(described, Col.ITEM_ID, "anti").sort(Col.ITEM_ID)):
            example = f"'{described[Col.ITEM_ID].min()!s}'" if len(described) else "none"
            message = (
                f"{len(unknown):,} of the log's {len(items):,} items, such as '{unknown[0, 0]}', "
                "are not in the item file"
            )
            if len(unknown) == len(items):
                raise InputError(f"{message}, whose ids are like {example}. Check [items] id.")
            warnings.append(f"{message}{', and count as unavailable' if study.items.available else ''}.")
        # An item that is only in the item file has no clicks, so any minimum removes it.
        items = items.join(described, Col.ITEM_ID, "left" if study.log.min_item_clicks else "full", coalesce=True)
        items = items.with_columns(pl.col(Col.AVAILABLE).fill_null(not study.items.available))
        if not items[Col.AVAILABLE].any():
            raise InputError(f'No item meets available = "{study.items.available}".')
    return items.sort(Col.ITEM_ID).with_columns(pl.int_range(pl.len(), dtype=pl.Int32).alias(Col.ITEM)), warnings
