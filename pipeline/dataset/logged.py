"""A period's showings, with the requests behind them as tensors."""

from contextlib import suppress
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from data_contracts import schemas, store
from data_contracts.names import Col, Views
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.snapshot import UPDATE_FILE
from pipeline.dataset.tensors import tensor
from pipeline.ingest.numbering import rows_of
from pipeline.ingest.tables import Tables
from pipeline.metrics.replay import Requests
from pipeline.scoring.errors import RequestError
from pipeline.scoring.item_columns import items_where
from pipeline.scoring.query import Update
from pipeline.scoring.ragged import PADDING, Ragged
from pipeline.splits.split import Period

REQUEST = "request"
_ASKED = [Col.USER_ID, Col.HISTORY, Col.CANDIDATES, Col.EXCLUDE, Col.WHERE]


class Logged(NamedTuple):
    """Each of the `rows` has its `item`, or `PADDING` for one that no model knows, and the number of its `request`.

    In a backtest, a scorer first gets the `update`.
    """

    rows: pl.DataFrame
    requests: Requests
    update: Update | None


def logged_inputs(dataset: Dataset, part: str) -> object:
    """Digests of what `load_logged` reads, beside what the other views do."""
    return Views.OFF_POLICY in dataset.views(part) and [
        [
            each.split.digest(f"{each.name}_showings", f"{each.name}_requests"),
            each.tables.digest("items", "item_ages", "item_columns", "item_traits"),
        ]
        for each in dataset.split.periods[part]
    ]


def load_logged(dataset: Dataset, period: Period, device: str) -> Logged:
    """Requests that ask the same thing become one."""
    rows, (user_ids, item_ids) = store.read(schemas.SHOWINGS, period.showings), tensors.ids(period.tables)
    if period.requests.exists():
        key, every = Col.REQUEST_ID, store.read(schemas.REQUESTS, period.requests)
    else:
        key, blank = Col.USER_ID, pl.DataFrame(schema=schemas.types_of(schemas.REQUESTS))
        every = pl.concat([blank, rows.select(key).unique().sort(key)], how="diagonal")
    asked = every.group_by(_ASKED, maintain_order=True).agg(keys=key).with_row_index(REQUEST)
    rows = rows.join(asked.select(REQUEST, pl.col("keys").alias(key)).explode(key), key, maintain_order="left")
    rows = rows.with_columns(rows_of(rows[Col.ITEM_ID], item_ids).fill_null(PADDING).alias(Col.ITEM))

    def items_in(column: str) -> pl.DataFrame:
        pairs = asked.select(REQUEST, column).explode(column).unique(maintain_order=True)
        return pairs.select(REQUEST, rows_of(pairs[column], item_ids).alias(Col.ITEM)).drop_nulls()

    def lists(pairs: pl.DataFrame) -> Ragged:
        return tensors.lists(pairs, len(asked), device, REQUEST)

    update = None
    if dataset.split.is_backtest:
        update = Update.load(dataset.updates[period.name].folder, UPDATE_FILE, device)
    history = update.history if update else tensors.click_history(dataset, device)[0]
    seen = update.seen if update else tensors.seen_items(dataset, device)
    numbers = rows_of(asked[Col.USER_ID], user_ids).alias(Col.USER)
    users = tensor(numbers.fill_null(PADDING), device)
    # A backtest's table of past items has only the users who clicked in the period.
    past = store.read(schemas.PAST, period.past)
    if update:
        owners, items = seen.pairs(torch.arange(len(user_ids), device=device))
        past = pl.DataFrame({Col.USER: owners.cpu().numpy(), Col.ITEM: items.cpu().numpy()}).cast(pl.Int32)
    fresh, conditions = items_in(Col.HISTORY), asked[Col.WHERE].fill_null("")
    past = asked.select(REQUEST, numbers).join(past, Col.USER).drop(Col.USER)
    requests = Requests(
        users.masked_fill(history.items.offsets.diff()[users] == 0, PADDING),
        lists(fresh),
        lists(pl.concat([past, fresh, items_in(Col.EXCLUDE)])),
        tensor(asked[Col.CANDIDATES].is_not_null(), device),
        lists(items_in(Col.CANDIDATES)),
        tensor(conditions.rank("dense") - 1, device),
        _hidden(period.tables, conditions.unique().sort()).to(device),
        history,
        seen,
    )
    return Logged(rows, requests, update)


def _hidden(tables: Tables, conditions: pl.Series) -> Tensor:
    """For each `where`, the items that may not be listed. A model that lacks its columns can list none."""
    servable, columns = tensors.servable(tables, "cpu"), tensors.item_columns(tables)
    allowed = servable.new_zeros(len(conditions), len(servable))
    for row, text in enumerate(conditions):
        with suppress(RequestError):
            allowed[row] = servable & items_where(text, columns, len(servable)) if text else servable
    return ~allowed
