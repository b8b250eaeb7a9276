"""The held-out parts as tensors: the views of each period, and validators on them."""

from dataclasses import replace

import polars as pl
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
from pipeline.metrics.views import View
from pipeline.splits.split import Period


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


def load_views(dataset: Dataset, period: Period, device: str) -> dict[str, View]:
    """The views of a period that have any rows."""
    table, sizes = store.read(schemas.VIEW_ROWS, period.views), period.tables.record.sizes
    users = max(sizes.user, int(table[Col.USER].to_numpy().max(initial=0)) + 1)
    past_pairs = store.read(schemas.PAST, period.past)
    past = lists(past_pairs, users, device)
    known = load_known(dataset.known[period.name], device)
    hidden = tensors.too_old(period.tables, device) if period.as_served else None
    views = {}
    for (name,), rows in table.group_by(Col.VIEW, maintain_order=True):
        owner = torch.arange(users, device=device)
        rows = rows.with_columns(query=pl.col(Col.SLATE).rank("dense") - 1 if name == Views.SLATE else Col.USER)
        if name == Views.SLATE:
            owner = tensor(rows.unique("query", maintain_order=True)[Col.USER], device)
        relevant = lists(rows.filter(Col.RELEVANT), len(owner), device, "query")
        candidates = lists(rows, len(owner), device, "query") if name in Views.WITH_CANDIDATES else None
        as_served = name not in (Views.TRUTH, Views.RANDOMISED) and (candidates is None or period.as_served)
        queries = tensor(rows["query"].unique().sort(), device)
        view = View(known, queries, owner, relevant, candidates)
        if name == Views.RANDOMISED:
            unlisted = _unavailable(period, device) if hidden is None else hidden | _unavailable(period, device)
            servable = rows.filter(pl.col(Col.RELEVANT) & ~pl.Series(unlisted.cpu().numpy()).gather(rows[Col.ITEM]))
            relevant = lists(servable.join(past_pairs, Col.PAIR, "anti", maintain_order="left"), users, device)
            catalogue = replace(view, relevant=relevant, candidates=None, seen=past, hidden=unlisted)
            view = replace(view, catalogue=catalogue)
        views[str(name)] = replace(view, seen=past, hidden=hidden) if as_served else view
    return views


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
    periods = (load_views(dataset, period, device) for period in dataset.split.periods[Parts.VALIDATION])
    return Validator([views.get(objective.view) for views in periods], objective.metric)
