"""Tuning with Optuna: the same number of trials for each method, measured on validation.

Each trial is a stage, and the sampler is seeded. So an interrupted search replays its finished trials from disk,
and any number of workers gives the same result.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState
from pydantic import Field

from data_contracts import Views
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.criterion import best_penalty, criterion_of
from pipeline.fitting.failures import EXPECTED, Failure, isolate_failure
from pipeline.fitting.fits import data_for, fit_inputs, run_fit
from pipeline.fitting.spec import MethodSpec
from pipeline.methods.method import LogRange
from pipeline.storage.job import Executor, Job, in_turn
from pipeline.storage.workspace import Record
from pipeline.training.fold_in import rough_fold_in
from pipeline.training.loop import Pruned

optuna.logging.set_verbosity(optuna.logging.WARNING)
log = logging.getLogger("recause")


class Trial(Record):
    """`curve` is the objective after each epoch. The first trial has no `params`: it is the study's own settings.

    `span` is when this run started and ended its work on the trial, in seconds since 1970. It is not stored.
    """

    params: dict[str, Any]
    state: Literal["complete", "pruned", "failed"]
    value: float | None
    curve: list[float]
    span: tuple[float, float] = Field((0.0, 0.0), exclude=True)


@dataclass(frozen=True)
class Tuning:
    """The trials of each method that has settings to search, by label."""

    trials: dict[str, list[Trial]] = field(default_factory=dict)

    def tuned(self, spec: MethodSpec) -> MethodSpec:
        """The method with the settings of its best trial."""
        complete = [trial for trial in self.trials.get(spec.label, []) if trial.state == "complete"]
        best = max(complete, key=lambda trial: trial.value or 0.0).params if complete else {}
        return replace(spec, settings=spec.settings.but(**best))


def tune_methods(job: Job, dataset: Dataset, specs: Sequence[MethodSpec], executor: Executor = in_turn) -> Tuning:
    budget, parallel = job.study.tuning.trials, job.study.tuning.parallel
    searched = {spec.label: spec for spec in specs if budget and _space(spec)}
    searches = {label: _search(job.study.seed) for label in searched}
    trials: dict[str, list[Trial]] = {label: [] for label in searched}
    for first in range(0, budget if searched else 0, parallel):
        # The first trial stays outside the search, which samples together only the settings that all its trials have.
        asked = {
            f"{label} trial {number + 1}": (spec, searches[label].ask(_space(spec)) if number else None)
            for label, spec in searched.items()
            for number in range(first, min(budget, first + parallel))
        }
        work = {
            name: partial(_trial, job, dataset, spec, ask.params if ask else {}, list(trials[spec.label]))
            for name, (spec, ask) in asked.items()
        }
        results = executor(work)
        for name, (spec, ask) in asked.items():
            if ask:
                _tell(searches[spec.label], ask, results[name])
            trials[spec.label].append(results[name])
    return Tuning(trials)


def _search(seed: int) -> optuna.Study:
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4, multivariate=True)
    return optuna.create_study(direction="maximize", sampler=sampler)


def _space(spec: MethodSpec) -> dict[str, BaseDistribution]:
    return {
        key: FloatDistribution(*values, log=True) if isinstance(values, LogRange) else CategoricalDistribution(values)
        for key, values in spec.method.space.items()
        if key not in spec.fixed
    }


def _tell(search: optuna.Study, asked: optuna.Trial, trial: Trial) -> None:
    for epoch, value in enumerate(trial.curve, 1):
        asked.report(value, epoch)
    if trial.state == "complete":
        search.tell(asked, trial.value)
    else:
        search.tell(asked, state=TrialState.PRUNED if trial.state == "pruned" else TrialState.FAIL)


def _trial(job: Job, dataset: Dataset, spec: MethodSpec, params: dict[str, Any], earlier: list[Trial]) -> Trial:
    spec = replace(spec, settings=spec.settings.but(**params))
    failed = Trial(params=params, state="failed", value=None, curve=[])

    def build(folder: Path) -> Trial:
        # A worker cannot reach the search itself, so its pruner is shown the earlier trials.
        pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=6)
        rivals = optuna.create_study(direction="maximize", pruner=pruner)
        for trial in earlier:
            _tell(rivals, rivals.ask(), trial)
        watched = rivals.ask()

        def prune(epoch: int, best: float) -> bool:
            watched.report(best, epoch)
            return watched.should_prune()

        data = data_for(job, dataset, spec)
        try:
            fit = run_fit(job, dataset, data, spec, job.study.seed, folder, prune)
        except Pruned as pruned:
            return Trial(params=params, state="pruned", value=max(pruned.values), curve=pruned.values)
        except EXPECTED as error:
            log.warning("A trial of %s failed: %s", spec.label, error)
            return failed
        scorer = fit.readings[(criterion := criterion_of(dataset, spec)).variant]
        scorer = rough_fold_in(data)(scorer) if criterion.objective.view in Views.WITH_HISTORIES else scorer
        value = best_penalty(dataset, scorer, spec, job.device)[1]
        return Trial(params=params, state="complete", value=value, curve=fit.curves.get("validation", []))

    inputs = [fit_inputs(job, dataset, spec, job.study.seed), spec.settings.popularity_penalty, params, earlier]
    stage = partial(job.workspace.stage, f"trial:{spec.label}", Trial, build, version=4, inputs=inputs)
    started = time.time()
    outcome = isolate_failure(f"A trial of {spec.label}", stage)
    trial = failed if isinstance(outcome, Failure) else outcome.record
    return trial.model_copy(update={"span": (started, time.time())})
