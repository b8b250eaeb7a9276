"""From stored tables to tensors on the device: the bridge to the code that knows no polars."""

from collections.abc import Sequence

import polars as pl
import torch
from torch import Tensor

from data_contracts import schemas, store
from pipeline.dataset.assembly import Dataset
from pipeline.metrics.validator import Validator
from pipeline.metrics.views import View
from pipeline.scoring.ragged import Ragged
from pipeline.storage.workspace import Stage
from pipeline.training.data import NO_SLATE, Feature, Timeline, TrainingData


def tensor(column: pl.Series, device: str) -> Tensor:
    return torch.from_numpy(
        (column.cast(pl.Int64) if column.dtype.is_integer() else column).to_numpy(writable=True)
    ).to(device)


def _lists(rows: pl.DataFrame, count: int, device: str, by: str = "user") -> Ragged:
    return Ragged.from_pairs(tensor(rows[by], device), tensor(rows["item"], device), count)


def _codes(names: pl.Series, device: str) -> Tensor | None:
    """A number for each distinct name, and 0 for none."""
    return tensor(names.rank("dense").fill_null(0), device) if names.count() else None


def training_inputs(dataset: Dataset, features: Sequence[str]) -> object:
    """Digests of all that `training_data` reads."""
    events, table = dataset.events
    described = [(name, dataset.profile.features[name], dataset.features[name].digest("vectors")) for name in features]
    details = [dataset.tables.digest("item_traits"), events.digest(table)] if features else []
    return [dataset.graph.digest(), dataset.profile.users, dataset.profile.items, described, details]


def training_data(dataset: Dataset, features: Sequence[str], device: str) -> TrainingData:
    """The clicks, and for a method that reads features also the items' traits and the timeline."""
    users = dataset.profile.users
    edges = store.read(schemas.EDGES, dataset.graph.table("edges"))
    clicks = edges.filter("click")
    category = published = timeline = None
    if features:
        traits = store.read(schemas.ITEM_TRAITS, dataset.tables.table("item_traits"))
        category = _codes(traits["category"], device)
        published = tensor(traits["published"].cast(pl.Int64).cast(pl.Float64), device)
        timeline = _timeline(*dataset.events, device)
    user, item, engaged, like = (tensor(clicks[column], device) for column in ("user", "item", "engaged", "like"))
    non_clicks = _lists(edges.filter(~pl.col("click")), users, device)
    vectors = {name: _feature(dataset.features[name], device) for name in features}
    seen = seen_items(dataset, device)
    return TrainingData(
        dataset.profile, user, item, engaged, like, non_clicks, seen, vectors, category, published, timeline
    )


def _timeline(stage: Stage, table: str, device: str) -> Timeline:
    events = store.read(schemas.EVENTS, stage.table(table)).with_columns(pl.col("slate").fill_null(NO_SLATE))
    user, item, slate, moment, click = (
        tensor(events[key], device) for key in ("user", "item", "slate", "moment", "click")
    )
    return Timeline(user, item, slate, moment, click, timed=bool(events["time"].count()))


def _feature(stage: Stage, device: str) -> Feature:
    table = store.read(schemas.VECTORS, stage.table("vectors"))
    return Feature(
        tensor(table["vector"], device), tensor(table["present"], device), _codes(table["first_tag"], device)
    )


def seen_items(dataset: Dataset, device: str) -> Ragged:
    return _lists(store.read(schemas.PAST, dataset.graph.table("past")), dataset.profile.users, device)


def click_counts(dataset: Dataset, device: str) -> tuple[Tensor, Tensor]:
    """The training clicks of each user, and of each item."""
    clicks = store.read(schemas.EDGES, dataset.graph.table("edges")).filter("click")
    user, item = tensor(clicks["user"], device), tensor(clicks["item"], device)
    return user.bincount(minlength=dataset.profile.users), item.bincount(minlength=dataset.profile.items)


def view_inputs(dataset: Dataset, part: str) -> str:
    return dataset.split.digest(part, f"{part}_past")


def load_views(dataset: Dataset, part: str, device: str) -> dict[str, View]:
    users, items = dataset.profile.users, dataset.profile.items
    past = _lists(store.read(schemas.PAST, dataset.split.table(f"{part}_past")), users, device)
    table = store.read(schemas.VIEW_ROWS, dataset.split.table(part))
    views = {}
    for (name,), rows in table.group_by("view", maintain_order=True):
        owner = torch.arange(users, device=device)
        rows = rows.with_columns(query=pl.col("slate").rank("dense") - 1 if name == "slate" else "user")
        if name == "slate":
            owner = tensor(rows.unique("query", maintain_order=True)["user"], device)
        relevant = _lists(rows.filter("relevant"), len(owner), device, "query")
        candidates = _lists(rows, len(owner), device, "query") if name in ("slate", "randomised") else None
        seen = None if candidates or name == "truth" else past
        views[str(name)] = View(items, tensor(rows["query"].unique().sort(), device), owner, relevant, candidates, seen)
    return views


def true_probabilities(dataset: Dataset, device: str) -> Tensor:
    truth = store.read(schemas.TRUTH, dataset.tables.table("truth"))
    matrix = torch.zeros(dataset.profile.users, dataset.profile.items, device=device)
    return matrix.index_put_(
        (tensor(truth["user"], device), tensor(truth["item"], device)), tensor(truth["probability"], device)
    )


def objective_validator(dataset: Dataset, device: str) -> Validator:
    return Validator(load_views(dataset, "validation", device)[dataset.objective.view], dataset.objective.metric)
