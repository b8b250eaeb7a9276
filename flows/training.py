"""The order in which a run trains its methods, and how much effort each gets."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from flows import tasks
from flows.task_graph import has_cluster, side_by_side
from pipeline.config import progress
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.budget import Budget, cheapest_first
from pipeline.fitting.hopeless import SHARE_OF_THE_LEADER, can_be_hopeless, owed_equal_effort
from pipeline.fitting.plan import Plan, suit_threads
from pipeline.fitting.recipe import Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.tuning import Tuning
from pipeline.selection.leaderboard import MethodRun, left_out
from pipeline.storage.job import Job
from pipeline.training import TrainingSettings


def trained(
    job: Job, dataset: Dataset, plan: Plan, tuning: Tuning, recipe: Recipe | None, budget: Budget | None
) -> Iterator[MethodRun]:
    """Each method's run, as it ends. `recipe` is the incumbent's."""
    required = {each.method for each in recipe.ingredients} if recipe else set()
    if budget:
        runs = _in_time(job, dataset, plan, required, budget)
    elif plan.is_default and dataset.profile.large and not (tuning.trials or has_cluster()):
        runs = _without_the_hopeless(job, dataset, plan, required)
    else:
        runs = _train_each(dataset, [(job, spec) for spec in plan.specs], tuning)
    for number, run in enumerate(runs, 1):
        progress.show("methods", number, len(plan.specs))
        yield run


def combined(
    job: Job, dataset: Dataset, plan: Plan, runs: Sequence[MethodRun], budget: Budget | None
) -> Iterator[MethodRun]:
    """Each blend, stack and ranker of the trained methods, in the plan's order."""
    calls = {label: (job, dataset, label, settings, runs) for label, settings in plan.combiners.items()}
    if budget:
        for label, call in calls.items():
            yield tasks.combine.named(label)(*call) if budget.allows(plan.combiners[label]) else left_out(label)
    else:
        yield from sorted(tasks.combine.each(calls), key=lambda run: list(calls).index(run.label))


def _train(job: Job, dataset: Dataset, spec: MethodSpec) -> MethodRun:
    return tasks.train.named(f"train {spec.label}")(job, dataset, spec, Tuning())


def _train_each(dataset: Dataset, fits: Sequence[tuple[Job, MethodSpec]], tuning: Tuning) -> Iterator[MethodRun]:
    """A penalised method goes last. It shares its plain form's fit, and would only wait beside that."""
    ordered = sorted(fits, key=lambda fit: fit[1].settings.popularity_penalty != 0)
    return tasks.train.each({f"train {spec.label}": (job, dataset, spec, tuning) for job, spec in ordered})


def _in_time(job: Job, dataset: Dataset, plan: Plan, required: set[str], budget: Budget) -> Iterator[MethodRun]:
    """The incumbent's methods are trained whatever they cost, and so is the first that could be champion."""
    has_model = bool(required)
    for spec in cheapest_first(plan.specs, required):
        allowed = budget.longest_fit(spec) if has_model and spec.method.name not in required else math.inf
        if allowed <= 0:
            yield left_out(spec.label)
            continue
        run = _train(replace(job, fit_until=time.time() + allowed), dataset, spec)
        if run.evaluations:
            fitting = sum(fit.record.seconds for fit in run.evaluations[0].model.components[0].fits)
            budget.note(spec, fitting, max(0.0, run.times[-1] - run.times[0] - fitting))
            has_model |= run.evaluations[0].model.eligible
        yield run


def _without_the_hopeless(job: Job, dataset: Dataset, plan: Plan, required: set[str]) -> Iterator[MethodRun]:
    """The methods that only count or solve go first, so a leader is known before any fit by gradient starts."""
    by_gradient = [spec for spec in plan.specs if isinstance(spec.settings, TrainingSettings)]
    leader, given_up = 0.0, {}
    for run in _train_each(dataset, [(job, spec) for spec in plan.specs if spec not in by_gradient], Tuning()):
        leader = max([leader, *(each.objective(dataset) for each in run.evaluations if each.model.eligible)])
        yield run
    stoppable = replace(job, hopeless_under=SHARE_OF_THE_LEADER * leader)
    fits = [
        (stoppable if spec.method.name not in required and can_be_hopeless(dataset, spec) else job, spec)
        for spec in by_gradient
    ]
    with side_by_side(job.device, wanted=suit_threads(dataset, by_gradient)):
        for run in _train_each(dataset, fits, Tuning()):
            if run.hopeless:
                given_up[run.label] = run
            else:
                yield run
    for spec in owed_equal_effort(plan.specs, set(given_up)):
        del given_up[spec.label]
        yield _train(job, dataset, spec)
    yield from given_up.values()
