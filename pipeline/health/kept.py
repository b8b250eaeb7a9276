"""Whether requests can still filter by the columns of `[items] keep`."""

import math
from collections.abc import Iterator, Sequence

import polars as pl

from data_contracts import Col, schemas
from pipeline.config.findings import Finding
from pipeline.config.study import HealthLimits
from pipeline.config.wording import per_cent
from pipeline.health.history import Unusable, Vitals
from pipeline.health.rates import STANDARD_ERRORS, graded
from pipeline.ingest.raw import MISSING
from pipeline.ingest.tables import Tables, read_optional, read_table


def unusable_cells(tables: Tables, servable: set[str]) -> dict[str, Unusable]:
    """Only the items that can be served count, and of an item with several rows any row will do."""
    if (kept := read_optional(tables, schemas.ITEM_COLUMNS)) is None:
        return {}
    items = read_table(tables, schemas.ITEMS).filter(pl.col(Col.ITEM_ID).is_in(servable))
    cells = kept.join(items, Col.ITEM, "semi").select(
        Col.COLUMN,
        Col.ITEM,
        empty=pl.col(Col.TEXT).str.to_lowercase().is_in(MISSING).fill_null(True),
        unreadable=pl.col(Col.NUMBER).is_null() & pl.col(Col.TIME).is_null(),
        zero=pl.col(Col.NUMBER).eq_missing(0),
    )
    marks = pl.col(*Unusable._fields)
    shares = cells.group_by(Col.COLUMN, Col.ITEM).agg(marks.all()).group_by(Col.COLUMN).agg(marks.mean().round(4))
    return {name: Unusable(*row) for name, *row in shares.sort(Col.COLUMN).iter_rows()}


def kept_findings(now: Vitals, recent: Sequence[Vitals], limits: HealthLimits) -> Iterator[Finding]:
    """Against the worst that a recent champion had, since a column such as a discount is filled only at times."""
    # Many items may sell out in a day, so zeros have the limit on lost items.
    tests = ("empty", limits.max_share_rise), ("no number or time", limits.max_share_rise), ("0", limits.max_item_loss)
    for name, shares in now.kept.items():
        kind, earlier = f"kept column {name}", [then.kept[name] for then in recent if name in then.kept]
        for (words, limit), share, *before in zip(tests, shares, *earlier, strict=True):
            usual = max(before, default=share)
            # A few items that keep changing, as the news do, may lack a value together by chance.
            if share < 1 and share - usual <= STANDARD_ERRORS * math.sqrt(usual * (1 - usual) / now.servable):
                continue
            clause = f"the kept column '{name}' is {words} for {per_cent(share)} of the items that can be served"
            yield from graded(kind, f"{clause}, up from {per_cent(usual)}", share - usual, limit)
        if shares.empty == 1:
            yield Finding.of(kind, f"the kept column '{name}' is empty for every item that can be served")
