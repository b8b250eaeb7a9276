"""The record of what is known at the start of each period. A refresh builds today's with the same code."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import polars as pl
import torch
from torch import Tensor

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.snapshot import KnownRecord, Snapshot, snapshot_of
from pipeline.dataset.stand_ins import stand_ins
from pipeline.features.stage import Features, build_features
from pipeline.ingest.numbering import rows_of
from pipeline.ingest.tables import ids_of
from pipeline.scoring.query import Known
from pipeline.scoring.ragged import PADDING
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage

_FILE_NAME = "known"


class Trained(NamedTuple):
    """The users and items that a model was trained on, which users had clicks, and each item's clicks."""

    user_ids: Sequence[str] | pl.Series
    item_ids: Sequence[str] | pl.Series
    modelled: Tensor
    clicks: Tensor
    digest: str


def known_stage(job: Job, today: Snapshot, trained: Trained | None) -> Stage[KnownRecord]:
    """The record of a snapshot, for a model that was `trained` on an earlier one, or without that on this very one."""

    def build(folder: Path) -> KnownRecord:
        known, record = tensors.known_of(today, "cpu"), KnownRecord()
        if trained:
            known, record = _placed(known, today, trained)
        known.save(folder, _FILE_NAME)
        return record

    features = [stage.digest("vectors") for stage in today.features.stages.values()]
    placing = trained and [trained.digest, today.tables.digest("users"), today.tables.record.catalogue, features]
    inputs = [
        today.tables.digest("item_traits", "user_attributes"),
        today.graph.stage.digest(),
        today.graph.stage.record,
        placing,
    ]
    inputs += [today.tables.digest("users"), today.tables.record.attributes, today.tables.record.context]
    return job.workspace.stage("known", KnownRecord, build, version=3, inputs=inputs)


def load_known(stage: Stage[KnownRecord], device: str) -> Known:
    return Known.load(stage.folder, _FILE_NAME, device)


def with_periods(job: Job, dataset: Dataset, features: Features) -> Dataset:
    """The dataset, ready to train on: with the features of its training catalogue, and the record of each period."""
    by_user, by_item = tensors.click_counts(dataset, "cpu")
    digest = [dataset.tables.digest("users"), dataset.tables.record.catalogue, dataset.graph.stage.digest()]
    trained = Trained(*ids_of(dataset.tables), by_user > 0, by_item, str(digest))
    known = {
        period.name: known_stage(job, dataset, None)
        if period.tables == dataset.tables
        else known_stage(job, snapshot_of(job, period.tables), trained)
        for period in chain(*dataset.split.periods.values())
    }
    training = features if dataset.tables == dataset.log else build_features(job, dataset.tables, features.stages)
    return replace(dataset.with_features(features), features=training, known=known)


def _placed(known: Known, today: Snapshot, trained: Trained) -> tuple[Known, KnownRecord]:
    """With each of today's users and items related to the trained ones."""
    users, items = (
        tensors.tensor(rows_of(ids, pl.Series(theirs, dtype=pl.String)).fill_null(PADDING), "cpu")
        for ids, theirs in zip(ids_of(today.tables), (trained.user_ids, trained.item_ids), strict=True)
    )
    users, clicked = users.masked_fill(~trained.modelled[users], PADDING), known.history.distinct.items
    features = [tensors.feature(stage, "cpu").vectors for stage in today.features.stages.values()]
    placed = stand_ins(items, trained.clicks, clicked, torch.cat(features, 1) if features else None)
    new_users, new_items = int(((users == PADDING) & (clicked.sizes > 0)).sum()), int((items == PADDING).sum())
    known = replace(known, trained_users=users, stand_ins=placed, non_clicks=tensors.non_click_counts(today, "cpu"))
    return known, KnownRecord(new_users=new_users, new_items=new_items)
