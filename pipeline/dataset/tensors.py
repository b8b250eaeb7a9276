"""From stored tables to tensors on the device, for the code that imports no table library."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl
import torch
from torch import Tensor

from data_contracts import schemas, store
from data_contracts.names import Col, Parts, Views
from pipeline.dataset.assembly import Dataset
from pipeline.features.stage import FeatureRecord
from pipeline.metrics.validator import Validator
from pipeline.metrics.views import View
from pipeline.scoring.ragged import Ragged
from pipeline.storage.workspace import Stage
from pipeline.training.data import NO_SLATE, Feature, Timeline, TrainingData


def tensor(column: pl.Series, device: str) -> Tensor:
    return torch.from_numpy(
        (column.cast(pl.Int64) if column.dtype.is_integer() else column).to_numpy(writable=True)
    ).to(device)


def _lists(rows: pl.DataFrame, count: int, device: str, by: str = Col.USER) -> Ragged:
    return Ragged.from_pairs(tensor(rows[by], device), tensor(rows[Col.ITEM], device), count)


def _codes(names: pl.Series, device: str) -> Tensor | None:
    """A number for each distinct name, and 0 for none."""
    return tensor(names.rank("dense").fill_null(0), device) if names.count() else None


def training_inputs(dataset: Dataset, features: Sequence[str]) -> object:
    """Digests of all that `training_data` reads."""
    stages, profile = dataset.features.stages, dataset.profile
    described = [(name, profile.features[name], stages[name].digest("vectors")) for name in features]
    traits = dataset.tables.digest("item_traits") if features else None
    return [dataset.graph.stage.digest(), dataset.graph.events_digest, profile.users, profile.items, described, traits]


def training_data(dataset: Dataset, features: Sequence[str], device: str) -> TrainingData:
    """The clicks, and for a method that reads features also their vectors and the items' traits."""
    graph = dataset.graph
    edges = store.read(schemas.EDGES, graph.stage.table("edges"))
    clicks = edges.filter(Col.CLICK)
    category = published = time = None
    if features:
        traits = store.read(schemas.ITEM_TRAITS, dataset.tables.table("item_traits"))
        category = _codes(traits[Col.CATEGORY], device)
        published = tensor(traits[Col.PUBLISHED].cast(pl.Int64).cast(pl.Float64), device)
    if dataset.profile.timed:
        time = tensor(store.read(schemas.CLICK_TIMES, graph.stage.table("click_times"))[Col.LAST_CLICK], device)
    user, item, engaged, like = (tensor(clicks[column], device) for column in (*Col.PAIR, Col.ENGAGED, Col.LIKE))
    return TrainingData(
        dataset.profile,
        user,
        item,
        engaged,
        like,
        non_clicks=_lists(edges.filter(~pl.col(Col.CLICK)), dataset.profile.users, device),
        seen=seen_items(dataset, device),
        features={name: _feature(dataset.features.stages[name], device) for name in features},
        category=category,
        published=published,
        time=time,
        read_timeline=partial(_timeline, graph.events, device),
    )


def _timeline(table: Path, device: str) -> Timeline:
    events = store.read(schemas.EVENTS, table).with_columns(pl.col(Col.SLATE).fill_null(NO_SLATE))
    user, item, slate, moment, click = (
        tensor(events[key], device) for key in (*Col.PAIR, Col.SLATE, Col.MOMENT, Col.CLICK)
    )
    return Timeline(user, item, slate, moment, click, timed=bool(events[Col.TIME].count()))


def _feature(stage: Stage[FeatureRecord], device: str) -> Feature:
    table = store.read(schemas.VECTORS, stage.table("vectors"))
    return Feature(
        tensor(table[Col.VECTOR], device), tensor(table[Col.PRESENT], device), _codes(table[Col.FIRST_TAG], device)
    )


def seen_items(dataset: Dataset, device: str) -> Ragged:
    return _lists(store.read(schemas.PAST, dataset.graph.stage.table("past")), dataset.profile.users, device)


def click_counts(dataset: Dataset, device: str) -> tuple[Tensor, Tensor]:
    """The training clicks of each user, and of each item."""
    clicks = store.read(schemas.EDGES, dataset.graph.stage.table("edges")).filter(Col.CLICK)
    user, item = tensor(clicks[Col.USER], device), tensor(clicks[Col.ITEM], device)
    return user.bincount(minlength=dataset.profile.users), item.bincount(minlength=dataset.profile.items)


def view_inputs(dataset: Dataset, part: str) -> str:
    return dataset.split.stage.digest(part, f"{part}_past")


def load_views(dataset: Dataset, part: str, device: str) -> dict[str, View]:
    users, items = dataset.profile.users, dataset.profile.items
    past = _lists(store.read(schemas.PAST, dataset.split.stage.table(f"{part}_past")), users, device)
    table = store.read(schemas.VIEW_ROWS, dataset.split.stage.table(part))
    views = {}
    for (name,), rows in table.group_by(Col.VIEW, maintain_order=True):
        owner = torch.arange(users, device=device)
        rows = rows.with_columns(query=pl.col(Col.SLATE).rank("dense") - 1 if name == Views.SLATE else Col.USER)
        if name == Views.SLATE:
            owner = tensor(rows.unique("query", maintain_order=True)[Col.USER], device)
        relevant = _lists(rows.filter(Col.RELEVANT), len(owner), device, "query")
        candidates = _lists(rows, len(owner), device, "query") if name in Views.WITH_CANDIDATES else None
        seen = None if candidates or name == Views.TRUTH else past
        views[str(name)] = View(items, tensor(rows["query"].unique().sort(), device), owner, relevant, candidates, seen)
    return views


def true_probabilities(dataset: Dataset, device: str) -> Tensor:
    truth = store.read(schemas.TRUTH, dataset.tables.table("truth"))
    matrix = torch.zeros(dataset.profile.users, dataset.profile.items, device=device)
    return matrix.index_put_(
        (tensor(truth[Col.USER], device), tensor(truth[Col.ITEM], device)), tensor(truth[Col.PROBABILITY], device)
    )


def objective_validator(dataset: Dataset, device: str) -> Validator:
    return Validator(load_views(dataset, Parts.VALIDATION, device)[dataset.objective.view], dataset.objective.metric)
