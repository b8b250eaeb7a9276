"""The held-out parts as tensors: the views of each period, and validators on them."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import polars as pl
import polars.selectors as cs
import torch
from torch import Tensor

from data_contracts import Col, Parts, Views, schemas, store
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.periods import load_known
from pipeline.dataset.tensors import lists, tensor
from pipeline.metrics.objective import Objective
from pipeline.metrics.ranking import CATALOGUE_RECALL
from pipeline.metrics.validator import Validator
from pipeline.metrics.views import Brought, View
from pipeline.splits.split import Period

_NUMBER = "number"


def view_inputs(dataset: Dataset, part: str) -> object:
    """Digests of all that `load_views` reads for a part."""
    is_randomised = Views.RANDOMISED in dataset.views(part)
    return [_rows_inputs(dataset, part), is_randomised and dataset.split.periods[part][-1].tables.digest("items")]


def validator_inputs(dataset: Dataset, objective: Objective) -> object:
    """All that a validator depends on. Only one metric reads which items are available, which changes often."""
    reads_items = objective.metric.startswith(CATALOGUE_RECALL)
    return [(view_inputs if reads_items else _rows_inputs)(dataset, Parts.VALIDATION), str(objective)]


def _rows_inputs(dataset: Dataset, part: str) -> object:
    return [[each.digest(), dataset.known[each.name].digest()] for each in dataset.split.periods[part]]


def load_views(dataset: Dataset, period: Period, device: str, names: Collection[str] = Views.ALL) -> dict[str, View]:
    """Those of a period's views that have any rows."""
    table, sizes = store.read(schemas.VIEW_ROWS, period.views), period.tables.record.sizes
    later = store.read(schemas.LATER_CLICKS, period.later_clicks).filter(pl.col(Col.ITEM) < sizes.item)
    users = max(sizes.user, *(int(each[Col.USER].to_numpy().max(initial=0)) + 1 for each in (table, later)))
    past_pairs = store.read(schemas.PAST, period.past)
    past = lists(past_pairs, users, device)
    known = load_known(dataset.known[period.name], device)
    if dataset.split.record.holdout == "last":
        # As in papers, the last session is asked for with all those before it.
        earlier, later = (later.filter(pl.col(Col.HELD_OUT) == each) for each in (False, True))
        known = known.after(tensors.history_of(earlier, users, known.history.timed, device))
    hidden = tensors.too_old(period.tables, device) if period.as_served else None
    views = {}
    for (name,), rows in table.filter(pl.col(Col.VIEW).is_in(names)).group_by(Col.VIEW, maintain_order=True):
        if name == Views.SLATE or name in Views.WITH_HISTORIES:
            rows = rows.with_columns(pl.struct(Col.SLATE, Col.USER, cs.starts_with(Col.QUERY)).rle_id().alias(_NUMBER))
            owner = tensor(rows.unique(_NUMBER, maintain_order=True)[Col.USER], device)
        else:
            rows, owner = rows.with_columns(pl.col(Col.USER).alias(_NUMBER)), torch.arange(users, device=device)
        of_each_query = partial(lists, count=len(owner), device=device, by=_NUMBER)
        queries = tensor(rows[_NUMBER].unique().sort(), device)
        view = View(known, queries, owner, of_each_query(rows.filter(Col.RELEVANT)))
        if name in Views.WITH_CANDIDATES:
            view = replace(view, candidates=of_each_query(rows))
        elif Col.REPEAT in rows and name not in (Views.TRUTH, Views.COLD):
            view = replace(view, repeats=of_each_query(rows.filter(Col.RELEVANT, Col.REPEAT)))
        if name in Views.WITH_HISTORIES:
            clicks, spans = (_of_baskets if name == Views.BASKET else _of_moments)(rows, later)
            history = tensors.history_of(clicks.with_columns(user=0), 1, known.history.timed, device)
            start, end, now = (tensor(each, device) for each in spans)
            view = replace(view, brought=Brought(history, start, end, now, are_baskets=name == Views.BASKET))
        if name == Views.RANDOMISED:
            unlisted = _unavailable(period, device) if hidden is None else hidden | _unavailable(period, device)
            servable = rows.filter(pl.col(Col.RELEVANT) & ~pl.Series(unlisted.cpu().numpy()).gather(rows[Col.ITEM]))
            relevant = of_each_query(servable.join(past_pairs, Col.PAIR, "anti", maintain_order="left"))
            catalogue = replace(view, relevant=relevant, candidates=None, seen=past, hidden=unlisted)
            view = replace(view, catalogue=catalogue)
        as_served = name not in (Views.TRUTH, Views.RANDOMISED) and (view.candidates is None or period.as_served)
        views[str(name)] = replace(view, seen=past, hidden=hidden) if as_served else view
    return views


def _of_moments(rows: pl.DataFrame, later: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The clicks that `next` brings, and each query's first, end and moment: all of its user's before that moment."""
    queries = rows.unique(_NUMBER, maintain_order=True).select(Col.USER, moment=Col.QUERY, is_click=False)
    # Sorted in among the clicks, a query comes just before those of its own moment.
    both = pl.concat([queries, later.select(Col.USER, Col.MOMENT, is_click=True)]).sort(pl.all())
    both = both.with_columns(end=pl.col("is_click").cum_sum() - pl.col("is_click"))
    both = both.with_columns(start=pl.min("end").over(Col.USER))
    return later, both.filter(is_click=False).select("start", "end", Col.MOMENT)


def _of_baskets(rows: pl.DataFrame, later: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The same for `basket`, where a query brings its session's clicks on the items that are not relevant."""
    given = rows.filter(~pl.col(Col.RELEVANT)).select(*Col.PAIR, _NUMBER, session=Col.QUERY)
    clicks = later.filter(Col.HELD_OUT).join(given, [*Col.PAIR, Col.SESSION], maintain_order="left")
    clicks = clicks.sort(_NUMBER, maintain_order=True).with_row_index("start")
    spans = clicks.group_by(_NUMBER, maintain_order=True).agg(
        pl.min("start"), pl.max(Col.MOMENT), end=pl.max("start") + 1
    )
    return clicks, spans.select("start", "end", Col.MOMENT)


def _unavailable(period: Period, device: str) -> Tensor:
    return ~tensor(store.read(schemas.ITEMS, period.tables.table("items"))[Col.AVAILABLE], device)


def true_probabilities(period: Period, device: str) -> Tensor:
    truth = store.read(schemas.TRUTH, period.tables.table("truth"))
    matrix = torch.zeros(*period.tables.record.sizes, device=device)
    user, item, probability = (tensor(truth[column], device) for column in (*Col.PAIR, Col.PROBABILITY))
    return matrix.index_put_((user, item), probability)


def validator(dataset: Dataset, device: str, objective: Objective | None = None) -> Validator:
    """The validator of the dataset's objective, or of this one."""
    objective = objective or dataset.objective
    periods = dataset.split.periods[Parts.VALIDATION]
    views = [load_views(dataset, period, device, [objective.view]).get(objective.view) for period in periods]
    return Validator(views, objective.metric)
