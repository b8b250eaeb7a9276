"""The bias in the log itself: how clicks pile up on a few items, and which items are clicked more than liked."""

from typing import Any

import numpy as np
import polars as pl

from data_contracts import Col, Parts, Views, schemas, store
from pipeline.dataset.assembly import Dataset
from pipeline.ingest.numbering import rows_of
from pipeline.report import charts
from pipeline.splits.split import Period

_FEWEST_USERS = 5
_SUSPECTS = 8
# An item is mostly lure if its clicks are liked under this share as often as clicks usually are.
_MOSTLY_LURE = 2 / 3


def _balanced_items(period: Period) -> pl.Series:
    """The item's id for each click of the `balanced` view."""
    balanced = store.read(schemas.VIEW_ROWS, period.views).filter(pl.col(Col.VIEW) == Views.BALANCED)
    return store.read(schemas.ITEMS, period.ids("items"))[Col.ITEM_ID].gather(balanced[Col.ITEM])


def describe_bias(dataset: Dataset, items: pl.DataFrame) -> dict[str, Any]:
    pairs = store.read_where(schemas.PAIRS, dataset.split.stage.table("pairs"), Col.CLICK)
    clicked = {part: pairs.filter(pl.col(Col.PART) == part)[Col.ITEM] for part in Parts.ALL}
    balanced = pl.concat(_balanced_items(period) for period in dataset.split.periods[Parts.TEST])
    clicked["test, balanced"] = rows_of(balanced, items[Col.ITEM_ID]).drop_nulls()
    counts = {name: np.bincount(item, minlength=len(items)) for name, item in clicked.items() if len(item)}
    order = np.argsort(-counts.get(Parts.TRAIN, counts[Parts.TEST]), kind="stable")
    shares = {name: each[order].cumsum() / each.sum() for name, each in counts.items()}
    section: dict[str, Any] = {"curves": charts.concentration(shares)}

    events = store.scan(dataset.log.table("events")).group_by(Col.ITEM)
    per_item = events.agg(shown=pl.len(), clicks=pl.sum(Col.CLICK), likes=pl.sum(Col.LIKE)).collect(engine="streaming")
    users = pairs.group_by(Col.ITEM).agg(users=pl.n_unique(Col.USER))
    rates = bool((per_item["clicks"] < per_item["shown"]).any())
    overall = float(per_item["likes"].sum()) / float(per_item["clicks"].sum())
    per_item = per_item.join(users, Col.ITEM).filter(pl.col("users") >= _FEWEST_USERS).sort(Col.ITEM)
    if not 0 < overall < 1 or per_item.is_empty():
        return section
    like_rate = pl.col("likes") / pl.col("clicks")
    per_item = per_item.with_columns(
        draw=pl.col("clicks") / (pl.col("shown") if rates else 1),
        like_rate=like_rate,
        # In standard errors over users, so that an item that few have clicked needs a larger gap to stand out.
        missing_likes=(overall - like_rate) * (pl.col("users") / (overall * (1 - overall))).sqrt(),
    )
    suspects = per_item.filter(pl.col("draw") >= pl.median("draw"), pl.col("missing_likes") > 2)
    lures = items[Col.ITEM_ID].gather(suspects.filter(pl.col("like_rate") < _MOSTLY_LURE * overall)[Col.ITEM])
    suspects = suspects.sort("missing_likes", descending=True, maintain_order=True).head(_SUSPECTS)
    marked = per_item[Col.ITEM].is_in(suspects[Col.ITEM].implode())
    chart = charts.likes_against_clicks(per_item["draw"], per_item["like_rate"], marked, rates=rates)
    named = suspects.join(items, Col.ITEM, maintain_order="left").to_dicts()
    return section | {"likes": chart, "suspects": named, "like_rate": overall, "rates": rates, "lures": set(lures)}
