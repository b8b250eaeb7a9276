"""The split stage: `train` (events), `pairs`, and each held-out part's views and past items."""

from pathlib import Path

import numpy as np
import polars as pl

from data_contracts import schemas, store
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.ingest.tables import sizes_of
from pipeline.splits.hash_sampler import HashSampler, hash_ids
from pipeline.splits.holdout import assign_parts
from pipeline.splits.pairs import collapse, past_items
from pipeline.splits.views import ViewBuilder
from pipeline.storage.job import Job
from pipeline.storage.workspace import Facts, Stage


def split_events(job: Job, tables: Stage) -> Stage:
    study = job.study
    inputs = [
        tables.digest("events", "users", "slates", "randomised", "truth"),
        tables.facts["catalogue"],
        study.split.but(holdout=study.holdout),
        study.seed,
        study.evaluation.exclude,
        study.evaluation.mask_validation,
    ]
    return job.workspace.stage("split", lambda folder: _build(folder, study, tables), version=1, inputs=inputs)


def _build(folder: Path, study: Study, tables: Stage) -> Facts:
    sizes = sizes_of(tables)
    named = {"user": schemas.USERS, "item": schemas.ITEMS, "slate": schemas.SLATES}
    hashes = {
        key: hash_ids(store.read(schema, tables.table(schema.name))[f"{key}_id"]) for key, schema in named.items()
    }
    sampler = HashSampler(study.seed, hashes)
    events, facts = assign_parts(
        store.read(schemas.EVENTS, tables.table("events")), study.holdout, study.split, sampler
    )
    store.write(schemas.EVENTS, events.filter(part="train"), folder / "train.parquet", sizes)
    # Repeats are collapsed within a part, so that no later like reaches training.
    pairs = collapse(events, "part")
    store.write(schemas.PAIRS, pairs, folder / "pairs.parquet", sizes)

    train = pairs.filter(part="train")
    clicks = train.filter("click")
    if clicks.is_empty():
        raise InputError(
            f"The {study.holdout} hold-out leaves no clicks to train on. Check [split], or bring more rows."
        )
    randomised, truth = (
        store.read(schema, tables.table(schema.name)) if tables.table(schema.name).exists() else None
        for schema in (schemas.RANDOMISED, schemas.TRUTH)
    )
    popularity = np.bincount(clicks["item"], minlength=sizes.item)
    warm = np.bincount(clicks["user"], minlength=sizes.user) > 0
    builder = ViewBuilder(
        train, popularity, warm, sampler, study.split.balanced_share, study.holdout == "intervened", randomised, truth
    )
    for part in ("validation", "test"):
        earlier = (
            pairs.filter(pl.col("part") != "test") if part == "test" and study.evaluation.mask_validation else train
        )
        past = past_items(earlier, study.evaluation.exclude)
        views, facts[part] = builder.build(part, events.filter(part=part), pairs.filter(part=part), past)
        store.write(schemas.VIEW_ROWS, views, folder / f"{part}.parquet", sizes)
        store.write(schemas.PAST, past, folder / f"{part}_past.parquet", sizes)
    return facts | {"holdout": study.holdout}
