"""The validation and test stages: one model on every view, as a `per_user` table and metrics with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import torch
from typing_extensions import TypedDict

from data_contracts import schemas, store
from data_contracts.names import Col, Parts, Views
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.trained import TrainedModel
from pipeline.metrics.evaluator import Evaluator, ViewMetrics
from pipeline.metrics.statistics import Sample, estimate
from pipeline.scoring.linear import ItemScores
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage

FALLBACK = "fallback"


class Result(TypedDict):
    """A mean over `users` users, with its 95% interval if it has one."""

    method: str
    view: str
    metric: str
    users: int
    value: float
    low: float | None
    high: float | None


class EvaluationRecord(Record):
    """`seeds` has each seed's mean of a metric, under `view/metric`."""

    results: list[Result]
    seeds: dict[str, list[float]]


@dataclass(frozen=True)
class Evaluation:
    """A trained model with its metrics on one held-out part."""

    model: TrainedModel
    stage: Stage[EvaluationRecord]

    @property
    def results(self) -> list[Result]:
        return self.stage.record.results

    def find(self, view: str, metric: str) -> Result | None:
        return next((row for row in self.results if row["view"] == view and row["metric"] == metric), None)

    def value(self, view: str, metric: str) -> float:
        row = self.find(view, metric)
        return row["value"] if row else 0.0

    def objective(self, dataset: Dataset) -> float:
        return self.value(dataset.objective.view, dataset.objective.metric)

    def per_user(self) -> pl.DataFrame:
        return store.read(schemas.PER_USER, self.stage.table("per_user"))

    def sample(self, view: str, metric: str) -> Sample:
        values = self.per_user().filter(pl.col(Col.VIEW) == view)[metric].drop_nulls()
        return Sample(values.to_numpy(), np.array(self.stage.record.seeds[f"{view}/{metric}"]))


def cutoffs(job: Job, dataset: Dataset) -> tuple[list[int], int]:
    """Every k that is measured, and the one that headline metrics use."""
    main = dataset.objective.k or max(job.study.evaluation.k)
    return sorted({*job.study.evaluation.k, main}), main


def measure(job: Job, dataset: Dataset, model: TrainedModel, part: str) -> Evaluation:
    """Every metric of a model on every view of a held-out part."""

    def build(folder: Path) -> EvaluationRecord:
        views = tensors.load_views(dataset, part, job.device)
        views.pop(Views.COLD, None)
        evaluator = _evaluator(job, dataset, Views.TRUTH in views)
        by_seed = [evaluator.measure(model.scorer(dataset, job.device, seed), views) for seed in range(model.seeds)]
        return _store(folder, dataset, model.name, by_seed)

    inputs = [model.name, model.inputs(dataset), _inputs(job, dataset, part)]
    return Evaluation(
        model, job.workspace.stage(f"{part}:{model.name}", EvaluationRecord, build, version=1, inputs=inputs)
    )


def measure_fallback(job: Job, dataset: Dataset) -> list[Result]:
    """Test metrics of the users with no training clicks, who get the most clicked items whatever the method."""
    if Views.COLD not in dataset.split.record.test.views:
        return []

    def build(folder: Path) -> EvaluationRecord:
        evaluator = _evaluator(job, dataset, with_truth=False)
        cold = {Views.COLD: tensors.load_views(dataset, Parts.TEST, job.device)[Views.COLD]}
        return _store(folder, dataset, FALLBACK, [evaluator.measure(ItemScores(evaluator.popularity.float()), cold)])

    inputs = [dataset.graph.stage.digest(), _inputs(job, dataset, Parts.TEST)]
    return job.workspace.stage(f"test:{FALLBACK}", EvaluationRecord, build, version=1, inputs=inputs).record.results


def _inputs(job: Job, dataset: Dataset, part: str) -> object:
    return [tensors.view_inputs(dataset, part), dataset.tables.digest("users", "truth"), cutoffs(job, dataset)]


def _evaluator(job: Job, dataset: Dataset, with_truth: bool) -> Evaluator:
    truth = tensors.true_probabilities(dataset, job.device) if with_truth else None
    return Evaluator(*cutoffs(job, dataset), tensors.click_counts(dataset, job.device)[1], truth)


def _store(folder: Path, dataset: Dataset, name: str, by_seed: Sequence[dict[str, ViewMetrics]]) -> EvaluationRecord:
    user_ids = store.read(schemas.USERS, dataset.tables.table("users"))[Col.USER_ID]
    results: list[Result] = []
    seeds, tables = {}, []
    for view, first in by_seed[0].items():
        columns = {}
        for metric in first.per_user:
            values = torch.stack([each[view].per_user[metric] for each in by_seed]).cpu().numpy()
            columns[metric] = pl.Series(values.mean(0), nan_to_null=True)
            if (values := values[:, ~np.isnan(values).any(0)]).size:
                seeds[f"{view}/{metric}"] = values.mean(1).tolist()
                mean, low, high, _ = estimate(Sample(values.mean(0), values.mean(1)))
                most = np.inf if metric.startswith("popularity") else 1.0
                low, high = (None, None) if low is None or high is None else (max(low, 0.0), min(high, most))
                results.append(
                    Result(method=name, view=view, metric=metric, users=values.shape[1], value=mean, low=low, high=high)
                )
        for metric in first.overall:
            mean = float(np.mean([each[view].overall[metric] for each in by_seed]))
            results.append(
                Result(method=name, view=view, metric=metric, users=len(first.users), value=mean, low=None, high=None)
            )
        rows = pl.DataFrame({Col.USER_ID: user_ids.gather(first.users.cpu().numpy()), **columns})
        labels = pl.lit(name).alias(Col.METHOD), pl.lit(view, schemas.ViewName).alias(Col.VIEW)
        tables.append(rows.select(*labels, pl.all()))
    store.write(schemas.PER_USER, pl.concat(tables, how="diagonal"), folder / "per_user.parquet")
    return EvaluationRecord(results=results, seeds=seeds)
