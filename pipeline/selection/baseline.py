"""What an A/B test calls `baseline`: the plain baseline that best predicted clicks on validation."""

from data_contracts import Views
from pipeline.dataset.assembly import Dataset, prepare_data
from pipeline.dataset.periods import with_periods
from pipeline.evaluation.stage import Evaluation
from pipeline.features.stage import build_features
from pipeline.fitting.recipe import Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.health.check import check_health
from pipeline.health.history import DataHistory
from pipeline.methods.registry import BUILT_IN, Methods
from pipeline.selection.leaderboard import ready_features, require_a_model, train_method
from pipeline.selection.outcome import Outcome
from pipeline.storage.job import Job


def baseline_recipe(outcome: Outcome) -> Recipe:
    """`popularity` stands in if the run had no plain baseline that learns from clicks."""
    objective = outcome.dataset.for_fitting.objective.view
    views = (*[objective] * (objective == Views.NEXT), Views.NATURAL, Views.NEXT, Views.BALANCED, objective)
    view = next(each for each in views if each in outcome.headlines)
    plain = [each for each in outcome.leaderboard.validation.values() if each.model.role == "baseline"]
    if best := max(plain, key=lambda each: each.value(view, outcome.headlines[view]), default=None):
        return best.model.recipe
    return Recipe.of_method("popularity", BUILT_IN["popularity"].settings().model_dump(mode="json"))


def dataset_for(job: Job, recipe: Recipe, objective: str, past: DataHistory | None) -> Dataset:
    """A run's dataset, outside any run. While the files are as they were, its stages are all there."""
    dataset = prepare_data(job, objective)
    names = set(dataset.profile.features) if dataset.split.refreshes else ready_features(dataset)
    features = build_features(job, dataset.log, names.union(_spec_of(recipe).features(dataset.profile)))
    return with_periods(job, dataset.with_health(check_health(job, dataset.log, features, past)), features)


def trained_baseline(job: Job, dataset: Dataset, recipe: Recipe) -> Evaluation:
    require_a_model([run := train_method(job, dataset, _spec_of(recipe))])
    return run.evaluations[0]


def _spec_of(recipe: Recipe) -> MethodSpec:
    (only,) = recipe.ingredients
    return MethodSpec.of(only.label, Methods().find(only.method), only.settings)
