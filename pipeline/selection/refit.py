"""The winner, trained again on the whole log with all its choices frozen, and packed to answer in the original ids."""

from dataclasses import replace
from pathlib import Path

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset, with_whole_log
from pipeline.dataset.packing import pack, served_data
from pipeline.fitting.baskets import Baskets, choose_baskets
from pipeline.fitting.fallback import Fallback, choose_fallback
from pipeline.fitting.fits import train_stage
from pipeline.fitting.trained import Component, TrainedModel
from pipeline.scoring.recommender import FILE_NAME, Recommender
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage


class ModelRecord(Record):
    """The record of a stage whose folder holds a `Recommender`. `data` is the digest of the data that it serves."""

    data: str


def refit_winner(job: Job, dataset: Dataset, winner: TrainedModel) -> Stage[ModelRecord]:
    whole, fallback = with_whole_log(job, dataset), choose_fallback(job, dataset)
    baskets = choose_baskets(job, dataset)

    def again(component: Component) -> Component:
        frozen = replace(component.spec, settings=component.spec.settings.but(**component.fits[0].record.chosen))
        return replace(component, fits=(train_stage(job, whole, frozen, job.study.seed),))

    refitted = replace(winner, components=tuple(map(again, winner.components)))

    def build(folder: Path) -> ModelRecord:
        recommender_of(whole, refitted, fallback, baskets).save(folder, FILE_NAME)
        return ModelRecord(data=served_data(whole))

    inputs = [refitted.inputs(whole), [each.name for each in refitted.components], served_data(whole), fallback]
    inputs.append(baskets)
    return job.workspace.stage("model", ModelRecord, build, version=4, inputs=inputs)


def recommender_of(
    dataset: Dataset, model: TrainedModel, fallback: Fallback | None = None, baskets: Baskets | None = None
) -> Recommender:
    known = tensors.known_of(dataset, "cpu")
    for_strangers, together = (fallback or Fallback()).scorer(known), baskets.scorer(known) if baskets else None
    return pack(dataset.tables, known, model.scorer(dataset, "cpu"), for_strangers, together)
