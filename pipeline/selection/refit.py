"""The winner, trained again on the whole log with all its choices frozen, and packed to answer in the original ids."""

from dataclasses import replace
from pathlib import Path

from data_contracts import schemas, store
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset, with_whole_log
from pipeline.fitting.fits import train_stage
from pipeline.fitting.trained import Component, TrainedModel
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.storage.job import Job
from pipeline.storage.workspace import Stage


def refit(job: Job, dataset: Dataset, winner: TrainedModel) -> Stage:
    """The stage whose folder holds the `Recommender`."""
    whole = with_whole_log(job, dataset)

    def again(member: Component) -> Component:
        frozen = replace(member.entry, settings=member.entry.settings.but(**member.fits[0].facts["chosen"]))
        return replace(member, fits=(train_stage(job, whole, frozen, job.study.seed),))

    refitted = replace(winner, members=tuple(map(again, winner.members)))

    def build(folder: Path) -> None:
        recommender_of(whole, refitted).save(folder, FILE_NAME)

    inputs = [
        refitted.inputs(whole),
        [member.name for member in refitted.members],
        dataset.tables.digest("users", "items"),
    ]
    return job.workspace.stage("model", build, version=1, inputs=inputs)


def recommender_of(dataset: Dataset, contender: TrainedModel) -> Recommender:
    users, items = (store.read(schema, dataset.tables.table(schema.name)) for schema in (schemas.USERS, schemas.ITEMS))
    by_user, by_item = tensors.click_counts(dataset, "cpu")
    return Recommender(
        user_ids=tuple(users["user_id"]),
        item_ids=tuple(items["item_id"]),
        scorer=contender.scorer(dataset, "cpu"),
        clicks=by_item,
        seen=tensors.seen_items(dataset, "cpu"),
        modelled=by_user > 0,
        available=tensors.tensor(items["available"], "cpu"),
    )
