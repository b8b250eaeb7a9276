"""Every model of a leaderboard on the test part, and the one metric by which each view is shown."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_contracts import Parts, Views, schemas, store
from pipeline.config.errors import InputError
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.objectives import usual_objective
from pipeline.evaluation.stage import Evaluation, Measurement, Result, cutoffs, measure
from pipeline.evaluation.untrained import CHANCE, measure_baskets, measure_fallback, measure_floors
from pipeline.fitting.trained import TrainedModel
from pipeline.storage.job import Executor, Job, in_turn
from pipeline.storage.workspace import Record


@dataclass(frozen=True)
class TestResults:
    """`test` has every model by name, and `floors` chance and popularity. `headlines` has each view's metric.

    `cold` has the fallback's metrics for the users whom it has to serve, and `baskets` those of `bought-together`.
    """

    dataset: Dataset
    test: dict[str, Evaluation]
    floors: dict[str, Measurement]
    headlines: dict[str, str]
    cold: list[Result]
    baskets: list[Result]
    per_user: Path


def measure_all(job: Job, dataset: Dataset, models: list[TrainedModel], executor: Executor = in_turn) -> TestResults:
    tested = executor({f"test {model.name}": partial(measure, job, dataset, model, Parts.TEST) for model in models})
    test = {each.model.name: each for each in tested.values()}

    def join_tables(folder: Path) -> Record:
        store.write_pieces(schemas.PER_USER, (each.per_user() for each in test.values()), folder / "per_user.parquet")
        return Record()

    inputs = [(name, each.stage.digest()) for name, each in test.items()]
    joined = job.workspace.stage("per_user", Record, join_tables, version=1, inputs=inputs)
    floors = measure_floors(job, dataset, test.values())
    # Past, old and unavailable items are left out of a view, which can leave no user with a value.
    every = _headlines(job, dataset).items()
    headlines = {view: each for view, each in every if view == Views.OFF_POLICY or floors[CHANCE].find(view, each)}
    if dataset.objective.view not in headlines:
        raise InputError(
            f"No test user has a value for {dataset.objective}. Set another `objective` under [evaluation]."
        )
    cold, baskets = measure_fallback(job, dataset), measure_baskets(job, dataset)
    return TestResults(dataset, test, floors, headlines, cold, baskets, joined.table("per_user"))


def _headlines(job: Job, dataset: Dataset) -> dict[str, str]:
    """The objective's view comes first. Only some models have a figure on `off_policy`, so it is here only as that."""
    objective, (ks, main_k) = dataset.for_fitting.objective, cutoffs(job, dataset)

    def metric(view: str) -> str:
        if view == Views.TRUTH:
            return f"true_like@{max(ks)}"
        if view in Views.WITH_CANDIDATES:
            usual = usual_objective(dataset.split.record, view)
            return usual.metric if usual.k in (None, *ks) else f"ndcg@{main_k}"
        return f"ndcg@{max(job.study.evaluation.k)}" if objective.view in Views.WITH_CANDIDATES else objective.metric

    chosen = {each.view: each.metric for each in (dataset.objective, objective)}
    others = (view for view in dataset.views(Parts.TEST) if view not in (*chosen, Views.OFF_POLICY))
    return chosen | {view: metric(view) for view in others}
