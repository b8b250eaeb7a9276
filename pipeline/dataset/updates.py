"""What a refresh tells a trained model. The backtest builds the same thing before each period, with the same code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.snapshot import UPDATE_FILE, Snapshot, UpdateRecord, snapshot_of
from pipeline.dataset.stand_ins import stand_ins
from pipeline.features.stage import Features, build_features
from pipeline.ingest.numbering import rows_of
from pipeline.scoring.query import Update
from pipeline.scoring.ragged import PADDING
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage


class Trained(NamedTuple):
    """The users and items that a model was trained on, which users had clicks, and each item's clicks."""

    user_ids: Sequence[str] | pl.Series
    item_ids: Sequence[str] | pl.Series
    modelled: Tensor
    clicks: Tensor
    digest: str


def build_update(job: Job, trained: Trained, today: Snapshot) -> Stage[UpdateRecord]:
    def build(folder: Path) -> UpdateRecord:
        user_ids, item_ids = tensors.ids(today.tables)
        users, items = (
            _rows(ids, known) for ids, known in ((user_ids, trained.user_ids), (item_ids, trained.item_ids))
        )
        users = users.masked_fill(~trained.modelled[users], PADDING)
        history, latest = tensors.click_history(today, "cpu")
        features = [tensors.feature(stage, "cpu").vectors for stage in today.features.stages.values()]
        placed = stand_ins(items, trained.clicks, history.items, torch.cat(features, 1) if features else None)
        seen, non_clicks = tensors.seen_items(today, "cpu"), tensors.non_click_counts(today, "cpu")
        Update(users, history, latest, seen, placed, non_clicks).save(folder, UPDATE_FILE)
        new_users = (users == PADDING) & (history.items.offsets.diff() > 0)
        return UpdateRecord(new_users=int(new_users.sum()), new_items=int((items == PADDING).sum()))

    features = [stage.digest("vectors") for stage in today.features.stages.values()]
    inputs = [
        trained.digest,
        today.tables.digest("users", "item_traits"),
        today.tables.record.catalogue,
        today.graph.stage.digest(),
        features,
    ]
    return job.workspace.stage("update", UpdateRecord, build, version=2, inputs=inputs)


def with_updates(job: Job, dataset: Dataset, features: Features) -> Dataset:
    """A backtest's dataset, with the features of its training catalogue and an update for each period."""
    by_user, by_item = tensors.click_counts(dataset, "cpu")
    digest = [dataset.tables.digest("users"), dataset.tables.record.catalogue, dataset.graph.stage.digest()]
    trained = Trained(*tensors.ids(dataset.tables), by_user > 0, by_item, str(digest))
    updates = {
        period.name: build_update(job, trained, snapshot_of(job, period.tables))
        for periods in dataset.split.periods.values()
        for period in periods
    }
    training = build_features(job, dataset.tables, features.stages)
    return replace(dataset.with_features(features), features=training, updates=updates)


def _rows(ids: pl.Series, known: Sequence[str] | pl.Series) -> Tensor:
    return tensors.tensor(rows_of(ids, pl.Series(known, dtype=pl.String)).fill_null(PADDING), "cpu")
