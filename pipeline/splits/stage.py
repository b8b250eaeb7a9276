"""The split stage: `train` (events), `pairs`, and each held-out part's views and past items."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from data_contracts import schemas, store
from data_contracts.names import Col, Parts
from pipeline.config.errors import InputError
from pipeline.config.study import Holdout, Study
from pipeline.ingest.tables import Tables
from pipeline.splits.hash_sampler import HashSampler, hash_ids
from pipeline.splits.holdout import assign_parts
from pipeline.splits.pairs import collapse, past_items
from pipeline.splits.views import PartRecord, ViewBuilder
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage


class SplitRecord(Record):
    cuts: list[datetime] | None = None
    validation: PartRecord
    test: PartRecord
    holdout: Holdout

    def part(self, name: str) -> PartRecord:
        return self.test if name == Parts.TEST else self.validation


@dataclass(frozen=True)
class Split:
    """The split stage, and the tables whose row numbers it uses."""

    tables: Tables
    stage: Stage[SplitRecord]

    @property
    def record(self) -> SplitRecord:
        return self.stage.record


def split_events(job: Job, tables: Tables) -> Split:
    study = job.study
    inputs = [
        tables.digest("events", "users", "slates", "randomised", "truth"),
        tables.record.catalogue,
        study.split.but(holdout=study.holdout),
        study.seed,
        study.evaluation.exclude,
        study.evaluation.mask_validation,
    ]
    stage = job.workspace.stage(
        "split", SplitRecord, lambda folder: _build(folder, study, tables), version=1, inputs=inputs
    )
    return Split(tables, stage)


def _build(folder: Path, study: Study, tables: Tables) -> SplitRecord:
    sizes, part_of = tables.record.sizes, pl.col(Col.PART)
    named = [
        (Col.USER, Col.USER_ID, schemas.USERS),
        (Col.ITEM, Col.ITEM_ID, schemas.ITEMS),
        (Col.SLATE, Col.SLATE_ID, schemas.SLATES),
    ]
    hashes = {key: hash_ids(store.read(schema, tables.table(schema.name))[ids]) for key, ids, schema in named}
    sampler = HashSampler(study.seed, hashes)
    events, cuts = assign_parts(store.read(schemas.EVENTS, tables.table("events")), study.holdout, study.split, sampler)
    store.write(schemas.EVENTS, events.filter(part_of == Parts.TRAIN), folder / "train.parquet", sizes)
    # Repeats are collapsed within a part, so that no later like reaches training.
    pairs = collapse(events, Col.PART)
    store.write(schemas.PAIRS, pairs, folder / "pairs.parquet", sizes)

    train = pairs.filter(part_of == Parts.TRAIN)
    clicks = train.filter(Col.CLICK)
    if clicks.is_empty():
        raise InputError(
            f"The {study.holdout} hold-out leaves no clicks to train on. Check [split], or bring more rows."
        )
    randomised, truth = (
        store.read(schema, tables.table(schema.name)) if tables.table(schema.name).exists() else None
        for schema in (schemas.RANDOMISED, schemas.TRUTH)
    )
    popularity = np.bincount(clicks[Col.ITEM], minlength=sizes.item)
    warm = np.bincount(clicks[Col.USER], minlength=sizes.user) > 0
    builder = ViewBuilder(
        train, popularity, warm, sampler, study.split.balanced_share, study.holdout == "intervened", randomised, truth
    )
    records = {}
    for part in Parts.HELD_OUT:
        masks_validation = part == Parts.TEST and study.evaluation.mask_validation
        past = past_items(pairs.filter(part_of != part) if masks_validation else train, study.evaluation.exclude)
        views, records[part] = builder.build(part, events.filter(part_of == part), pairs.filter(part_of == part), past)
        store.write(schemas.VIEW_ROWS, views, folder / f"{part}.parquet", sizes)
        store.write(schemas.PAST, past, folder / f"{part}_past.parquet", sizes)
    return SplitRecord(cuts=cuts, validation=records[Parts.VALIDATION], test=records[Parts.TEST], holdout=study.holdout)
