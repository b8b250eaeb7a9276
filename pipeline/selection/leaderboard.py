"""Training everything that a run enters, and measuring it on validation."""

from dataclasses import dataclass, replace
from functools import partial

from pipeline.config.errors import FitError, InputError
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.tensors import view_inputs
from pipeline.evaluation.stage import Evaluation, measure
from pipeline.fitting.fits import Failure, alone, train_stage
from pipeline.fitting.penalty import best_penalty
from pipeline.fitting.plan import MethodSpec, Plan, Status
from pipeline.fitting.recipe import Recipe
from pipeline.fitting.trained import Component, Role, TrainedModel
from pipeline.fitting.tuning import Trial, tune, tuned
from pipeline.selection.blend import choose_blend
from pipeline.storage.job import Executor, Job, in_turn
from pipeline.training.context import MAIN


@dataclass(frozen=True)
class Field:
    """`validation` has every contender, by name. `sitting` names the one that follows the champion's recipe."""

    validation: dict[str, Evaluation]
    statuses: tuple[Status, ...]
    trials: dict[str, list[Trial]]
    sitting: str | None = None


def features_needed(dataset: Dataset, plan: Plan, sitting: Recipe | None) -> set[str]:
    entries = alone("The champion's recipe", lambda: _entries_of(sitting, dataset)) if sitting else []
    everyone = [*plan.entries, *([] if isinstance(entries, Failure) else entries)]
    return {name for entry in everyone for name in entry.features(dataset.profile)}


def train_field(
    job: Job, dataset: Dataset, plan: Plan, sitting: Recipe | None = None, spread: Executor = in_turn
) -> Field:
    """Tune, train and validate the plan's methods, then blend them, then enter the champion's recipe."""
    trials = tune(job, dataset, plan.entries, spread)
    entries = [tuned(entry, trials.get(entry.label, [])) for entry in plan.entries]
    outcomes = spread({entry.label: partial(_enter, job, dataset, entry) for entry in entries})
    singles = [each for outcome in outcomes.values() if not isinstance(outcome, Failure) for each in outcome]
    if not singles:
        reasons = (f"{label}: {outcome.reason}" for label, outcome in outcomes.items() if isinstance(outcome, Failure))
        raise FitError(f"Every method failed. {'; '.join(reasons)}.")
    for label, settings in plan.blends.items():
        blend = partial(choose_blend, job, dataset, label, settings, singles)
        outcomes[label] = alone(label, lambda: [measure(job, dataset, blend(), "validation")])  # noqa: B023 (called at once)

    validation = {
        each.model.name: each for outcome in outcomes.values() if not isinstance(outcome, Failure) for each in outcome
    }
    failed = {label: outcome.reason for label, outcome in outcomes.items() if isinstance(outcome, Failure)}
    statuses = tuple(
        Status(method=row["method"], status="failed", reason=failed[row["method"]]) if row["method"] in failed else row
        for row in plan.statuses
    )
    field = Field(validation, statuses, trials)
    return _with_sitting(job, dataset, field, sitting) if sitting else field


def _enter(job: Job, dataset: Dataset, entry: MethodSpec) -> list[Evaluation] | Failure:
    def work() -> list[Evaluation]:
        member = _trained(job, dataset, entry)
        readings = [MAIN, *(reading.suffix for reading in entry.readings(dataset.profile))]
        return [
            measure(job, dataset, _single(job, dataset, replace(member, reading=suffix)), "validation")
            for suffix in readings
        ]

    return alone(entry.label, work)


def _trained(job: Job, dataset: Dataset, entry: MethodSpec) -> Component:
    seeds = range(job.study.seed, job.study.seed + job.study.evaluation.seeds)
    return Component(entry, MAIN, tuple(train_stage(job, dataset, entry, seed) for seed in seeds))


def _single(job: Job, dataset: Dataset, member: Component) -> TrainedModel:
    method, settings = member.entry.method, member.entry.settings
    roles: dict[str, Role] = {MAIN: method.role} | {reading.suffix: reading.role for reading in method.readings}
    plain = TrainedModel(member.name, roles[member.reading], (member,))
    if settings.popularity_penalty != "auto":
        return replace(plain, penalty=settings.popularity_penalty)
    stage = job.workspace.stage(
        f"penalty:{member.name}",
        lambda _: {"penalty": best_penalty(dataset, member.scorer(0, job.device), settings, job.device)[0]},
        version=1,
        inputs=[plain.inputs(dataset), view_inputs(dataset, "validation"), str(dataset.objective)],
    )
    return replace(plain, penalty=stage.facts["penalty"])


def _entries_of(recipe: Recipe, dataset: Dataset) -> list[MethodSpec]:
    try:
        entries = [MethodSpec.of(each.label, each.method, each.settings) for each in recipe.ingredients]
    except InputError as error:
        raise FitError(str(error)) from None
    for entry in entries:
        if obstacle := entry.obstacle(dataset.profile):
            raise FitError(f"{entry.label} {obstacle}")
    return entries


def _with_sitting(job: Job, dataset: Dataset, field: Field, recipe: Recipe) -> Field:
    """Train the champion's recipe on today's training rows, so that comparing with it leaks nothing."""
    twins = [name for name, each in field.validation.items() if each.model.recipe.substance == recipe.substance]
    if twins:
        return replace(field, sitting=recipe.name if recipe.name in twins else twins[0])
    name = recipe.name
    while name in field.validation or any(row["method"] == name for row in field.statuses):
        name += "-sitting"

    def work() -> Evaluation:
        members = tuple(
            replace(_trained(job, dataset, entry), reading=each.reading, weight=each.weight)
            for entry, each in zip(_entries_of(recipe, dataset), recipe.ingredients, strict=True)
        )
        if recipe.blend_penalty is None:
            return measure(job, dataset, replace(_single(job, dataset, members[0]), name=name), "validation")
        return measure(job, dataset, TrainedModel(name, "blend", members, recipe.blend_penalty), "validation")

    outcome = alone(name, work)
    if isinstance(outcome, Failure):
        return replace(field, statuses=(*field.statuses, Status(method=name, status="failed", reason=outcome.reason)))
    status = Status(method=name, status="ok", reason="entered as the sitting champion's recipe")
    return Field(field.validation | {name: outcome}, (*field.statuses, status), field.trials, name)
