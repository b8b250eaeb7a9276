"""The order in which a run trains its methods, and how much effort each gets."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pipeline.config import progress
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.budget import Budget, cheapest_first
from pipeline.fitting.hopeless import SHARE_OF_THE_LEADER, can_be_hopeless, owed_equal_effort
from pipeline.fitting.plan import Plan, suit_threads
from pipeline.fitting.recipe import Recipe
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.tuning import Tuning
from pipeline.running import steps
from pipeline.running.runner import Runner
from pipeline.selection.leaderboard import MethodRun, left_out
from pipeline.storage.job import Job
from pipeline.training import TrainingSettings


def train_methods(
    runner: Runner,
    job: Job,
    dataset: Dataset,
    plan: Plan,
    tuning: Tuning,
    incumbent: Recipe | None,
    budget: Budget | None,
) -> Iterator[MethodRun]:
    """Train the plan's methods, and yield each one's run as it ends. Those in the incumbent are always finished."""
    required = {ingredient.method for ingredient in incumbent.ingredients} if incumbent else set()
    if budget:
        runs = _train_in_time(runner, job, dataset, plan, required, budget)
    elif plan.is_default and dataset.profile.large and not tuning.trials and not runner.has_cluster:
        runs = _train_all_but_the_hopeless(runner, job, dataset, plan, required)
    else:
        runs = _train_each(runner, dataset, [(job, spec) for spec in plan.specs], tuning)
    for number, run in enumerate(runs, 1):
        progress.show("methods", number, len(plan.specs))
        yield run


def combine_methods(
    runner: Runner, job: Job, dataset: Dataset, plan: Plan, runs: Sequence[MethodRun], budget: Budget | None
) -> Iterator[MethodRun]:
    """Yield each blend, stack and ranker of the trained methods, in the plan's order."""
    if budget is None:
        calls = {label: (job, dataset, label, settings, runs) for label, settings in plan.combiners.items()}
        combined = {run.label: run for run in runner.run_each(steps.combine, calls)}
        yield from (combined[label] for label in plan.combiners)
        return
    for label, settings in plan.combiners.items():
        if budget.allows(settings):
            yield runner.run(steps.combine.named(label), job, dataset, label, settings, runs)
        else:
            yield left_out(label)


def _train(runner: Runner, job: Job, dataset: Dataset, spec: MethodSpec) -> MethodRun:
    return runner.run(steps.train.named(f"train {spec.label}"), job, dataset, spec, Tuning())


def _train_each(
    runner: Runner, dataset: Dataset, fits: Sequence[tuple[Job, MethodSpec]], tuning: Tuning
) -> Iterator[MethodRun]:
    """A penalised method goes last. It shares its plain form's fit, and would only wait beside that."""
    ordered = sorted(fits, key=lambda fit: fit[1].settings.popularity_penalty != 0)
    calls = {f"train {spec.label}": (job, dataset, spec, tuning) for job, spec in ordered}
    return runner.run_each(steps.train, calls)


def _train_in_time(
    runner: Runner, job: Job, dataset: Dataset, plan: Plan, required: set[str], budget: Budget
) -> Iterator[MethodRun]:
    """The incumbent's methods are trained whatever they cost, and so is the first that could be champion."""
    has_model = bool(required)
    for spec in cheapest_first(plan.specs, required):
        seconds_allowed = math.inf
        if has_model and spec.method.name not in required:
            seconds_allowed = budget.longest_fit(spec)
        if seconds_allowed <= 0:
            yield left_out(spec.label)
            continue

        run = _train(runner, replace(job, fit_until=time.time() + seconds_allowed), dataset, spec)
        if run.evaluations:
            model = run.evaluations[0].model
            fitting = sum(fit.record.seconds for fit in model.components[0].fits)
            measuring = max(0.0, run.times[-1] - run.times[0] - fitting)
            budget.note(spec, fitting, measuring)
            has_model = has_model or model.eligible
        yield run


def _train_all_but_the_hopeless(
    runner: Runner, job: Job, dataset: Dataset, plan: Plan, required: set[str]
) -> Iterator[MethodRun]:
    """The methods that only count or solve go first, so a leader is known before any fit by gradient starts."""
    by_gradient = [spec for spec in plan.specs if isinstance(spec.settings, TrainingSettings)]
    closed_form = [(job, spec) for spec in plan.specs if spec not in by_gradient]
    leading_figure = 0.0
    for run in _train_each(runner, dataset, closed_form, Tuning()):
        for validated in run.evaluations:
            if validated.model.eligible:
                leading_figure = max(leading_figure, validated.objective(dataset))
        yield run

    stoppable = replace(job, hopeless_under=SHARE_OF_THE_LEADER * leading_figure)
    fits = []
    for spec in by_gradient:
        may_be_stopped = spec.method.name not in required and can_be_hopeless(dataset, spec)
        fits.append((stoppable if may_be_stopped else job, spec))
    given_up = {}
    with runner.side_by_side(job.device, wanted=suit_threads(dataset, by_gradient)):
        for run in _train_each(runner, dataset, fits, Tuning()):
            if run.hopeless:
                given_up[run.label] = run
            else:
                yield run

    for spec in owed_equal_effort(plan.specs, set(given_up)):
        del given_up[spec.label]
        yield _train(runner, job, dataset, spec)
    yield from given_up.values()
