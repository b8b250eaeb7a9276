"""Tuning with Optuna: the same number of trials for each method, judged on validation.

Each trial is a stage, and the sampler is seeded. So an interrupted search replays its finished trials from disk,
and any number of workers gives the same result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from pipeline.dataset.assembly import Dataset
from pipeline.fitting.fits import Failure, alone, fit_inputs, run_fit
from pipeline.fitting.penalty import best_penalty
from pipeline.fitting.plan import MethodSpec
from pipeline.methods.method import LogRange
from pipeline.storage.job import Executor, Job
from pipeline.storage.workspace import Facts
from pipeline.training.context import MAIN
from pipeline.training.loop import Pruned

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Trial:
    """`curve` is the objective after each epoch. The first trial has no `params`: it is the study's own settings."""

    params: dict[str, Any]
    state: Literal["complete", "pruned", "failed"]
    value: float | None
    curve: list[float]


def tune(job: Job, dataset: Dataset, entries: Sequence[MethodSpec], spread: Executor) -> dict[str, list[Trial]]:
    """The trials of each entry that has anything to search."""
    budget, parallel = job.study.tuning.trials, job.study.tuning.parallel
    searched = {entry.label: entry for entry in entries if budget and _space(entry)}
    searches = {
        label: optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=job.study.seed, n_startup_trials=5)
        )
        for label in searched
    }
    trials: dict[str, list[Trial]] = {label: [] for label in searched}
    for first in range(0, budget if searched else 0, parallel):
        asked = {
            f"{label} trial {number + 1}": (entry, searches[label].ask(_space(entry) if number else None))
            for label, entry in searched.items()
            for number in range(first, min(budget, first + parallel))
        }
        results = spread(
            {
                name: partial(_trial, job, dataset, entry, ask.params, list(trials[entry.label]))
                for name, (entry, ask) in asked.items()
            }
        )
        for name, (entry, ask) in asked.items():
            _tell(searches[entry.label], ask, results[name])
            trials[entry.label].append(results[name])
    return trials


def tuned(entry: MethodSpec, trials: Sequence[Trial]) -> MethodSpec:
    """The entry with the settings of its best trial."""
    complete = [trial for trial in trials if trial.state == "complete"]
    best = max(complete, key=lambda trial: trial.value or 0.0).params if complete else {}
    return replace(entry, settings=entry.settings.but(**best))


def _space(entry: MethodSpec) -> dict[str, BaseDistribution]:
    return {
        key: FloatDistribution(*values, log=True) if isinstance(values, LogRange) else CategoricalDistribution(values)
        for key, values in entry.method.space.items()
        if key not in entry.fixed
    }


def _tell(search: optuna.Study, asked: optuna.Trial, trial: Trial) -> None:
    for epoch, value in enumerate(trial.curve, 1):
        asked.report(value, epoch)
    if trial.state == "complete":
        search.tell(asked, trial.value)
    else:
        search.tell(asked, state=TrialState.PRUNED if trial.state == "pruned" else TrialState.FAIL)


def _trial(job: Job, dataset: Dataset, entry: MethodSpec, params: dict[str, Any], earlier: list[Trial]) -> Trial:
    entry = replace(entry, settings=entry.settings.but(**params))

    def build(folder: Path) -> Facts:
        # A worker cannot reach the search itself, so its pruner is shown the earlier trials.
        rivals = optuna.create_study(
            direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=6)
        )
        for trial in earlier:
            _tell(rivals, rivals.ask(), trial)
        watched = rivals.ask()

        def prune(epoch: int, best: float) -> bool:
            watched.report(best, epoch)
            return watched.should_prune()

        def attempt() -> Facts:
            try:
                fit = run_fit(job, dataset, entry, job.study.seed, folder, prune)
            except Pruned as pruned:
                return {"state": "pruned", "value": max(pruned.values), "curve": pruned.values}
            value = best_penalty(dataset, fit.readings[MAIN], entry.settings, job.device)[1]
            return {"state": "complete", "value": value, "curve": fit.curves.get("validation", [])}

        outcome = alone(f"A trial of {entry.label}", attempt)
        return {"state": "failed", "value": None, "curve": []} if isinstance(outcome, Failure) else outcome

    inputs = [fit_inputs(dataset, entry, job.study.seed), entry.settings.popularity_penalty, earlier]
    return Trial(params, **job.workspace.stage(f"trial:{entry.label}", build, version=1, inputs=inputs).facts)
