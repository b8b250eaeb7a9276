"""The winner, trained again on the whole log with all its choices frozen, and packed to answer in the original ids."""

from dataclasses import replace
from pathlib import Path

from data_contracts import schemas, store
from data_contracts.names import Col
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset, with_whole_log
from pipeline.fitting.fits import train_stage
from pipeline.fitting.trained import Component, TrainedModel
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage


def refit_winner(job: Job, dataset: Dataset, winner: TrainedModel) -> Stage[Record]:
    """The stage whose folder holds the `Recommender`."""
    whole = with_whole_log(job, dataset)

    def again(component: Component) -> Component:
        frozen = replace(component.spec, settings=component.spec.settings.but(**component.fits[0].record.chosen))
        return replace(component, fits=(train_stage(job, whole, frozen, job.study.seed),))

    refitted = replace(winner, components=tuple(map(again, winner.components)))

    def build(folder: Path) -> Record:
        recommender_of(whole, refitted).save(folder, FILE_NAME)
        return Record()

    inputs = [
        refitted.inputs(whole),
        [component.name for component in refitted.components],
        dataset.tables.digest("users", "items"),
    ]
    return job.workspace.stage("model", Record, build, version=1, inputs=inputs)


def recommender_of(dataset: Dataset, model: TrainedModel) -> Recommender:
    users, items = (store.read(schema, dataset.tables.table(schema.name)) for schema in (schemas.USERS, schemas.ITEMS))
    by_user, by_item = tensors.click_counts(dataset, "cpu")
    return Recommender(
        user_ids=tuple(users[Col.USER_ID]),
        item_ids=tuple(items[Col.ITEM_ID]),
        scorer=model.scorer(dataset, "cpu"),
        clicks=by_item,
        seen=tensors.seen_items(dataset, "cpu"),
        modelled=by_user > 0,
        available=tensors.tensor(items[Col.AVAILABLE], "cpu"),
    )
