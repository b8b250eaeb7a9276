"""A trained model, brought up to date with today's clicks, users and items. Nothing is trained."""

from pathlib import Path

from pipeline.config.errors import InputError
from pipeline.dataset.snapshot import UPDATE_FILE, Snapshot
from pipeline.dataset.updates import Trained, build_update
from pipeline.scoring.counts import Trending
from pipeline.scoring.query import Update
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.selection.packing import pack, served_data
from pipeline.selection.refit import ModelRecord
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage


class RefreshRecord(ModelRecord):
    """Also says how many of the users and items the model was not trained on."""

    new_users: int
    new_items: int


def refresh_model(job: Job, model: Recommender, digest: str, today: Snapshot) -> Stage[RefreshRecord]:
    """`model` is one that a run made, never an earlier refresh's, so that the result depends on today's data alone."""
    fallback = model.fallback
    assert fallback is not None
    if isinstance(fallback, Trending) and not today.tables.record.timed:
        raise InputError("The champion was trained on a log with times, so a refresh needs `time` under [log].")
    stage = build_update(job, Trained(model.user_ids, model.item_ids, model.modelled, model.clicks, digest), today)

    def build(folder: Path) -> RefreshRecord:
        update = Update.load(stage.folder, UPDATE_FILE)
        pack(today, model.scorer.refreshed(update), fallback.refreshed(update), update).save(folder, FILE_NAME)
        return RefreshRecord(data=served_data(today), **stage.record.model_dump())

    inputs = [digest, stage.digest(), served_data(today)]
    return job.workspace.stage("refreshed", RefreshRecord, build, version=1, inputs=inputs)
