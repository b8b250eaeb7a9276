"""The catalogue: the log's items and the item file's."""

import polars as pl

from data_contracts import schemas
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.ingest.item_file import read_items

_SUM_ROW = r"(?i)^((grand |sub)?totals?|sum|summe):?$"


def catalogue(study: Study, clicked_or_shown: pl.Series) -> tuple[pl.DataFrame, list[str]]:
    """A numbered row per item, and any warnings."""
    items = clicked_or_shown.to_frame("item_id")
    warnings: list[str] = []
    if study.items is None:
        nothing = pl.lit(None, pl.String)
        items = items.with_columns(
            title=nothing, category=nothing, published=pl.lit(None, schemas.Time), available=True
        )
    else:
        described, warnings = read_items(study.items, study.folder)
        sums = described.filter(pl.col("item_id").str.contains(_SUM_ROW)).join(items, "item_id", "anti")
        warnings += [f"The item file's row '{name}' was taken for a sum, and left out." for name in sums["item_id"]]
        described = described.join(sums, "item_id", "anti")
        if len(unknown := items.join(described, "item_id", "anti").sort("item_id")):
            example = f"'{described['item_id'].min()!s}'" if len(described) else "none"
            message = (
                f"{len(unknown):,} of the log's {len(items):,} items, such as '{unknown[0, 0]}', "
                "are not in the item file"
            )
            if len(unknown) == len(items):
                raise InputError(f"{message}, whose ids are like {example}. Check [items] id.")
            warnings.append(f"{message}{', and count as unavailable' if study.items.available else ''}.")
        # An item that is only in the item file has no clicks, so any minimum removes it.
        items = items.join(described, "item_id", "left" if study.log.min_item_clicks else "full", coalesce=True)
        items = items.with_columns(pl.col("available").fill_null(not study.items.available))
        if not items["available"].any():
            raise InputError(f'No item meets available = "{study.items.available}".')
    return items.sort("item_id").with_columns(item=pl.int_range(pl.len(), dtype=pl.Int32)), warnings
