"""Tuning with Optuna: the same number of trials for each method, measured on validation.

Each trial is a stage, and the sampler is seeded. So an interrupted search replays its finished trials from disk,
and any number of workers gives the same result.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState

from pipeline.config.study import TuningSettings
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.failures import REPEATABLE_FAILURES, Failure, isolate_failure
from pipeline.fitting.fits import FitTask, Pruner, plan_fit
from pipeline.fitting.penalty import PenaltySearch
from pipeline.fitting.spec import MethodSpec
from pipeline.fitting.trials import Trial, Tuning
from pipeline.methods.method import LogRange
from pipeline.storage.stage import Executor, Stage, run_serially
from pipeline.storage.workspace import Workspace
from pipeline.training.fold_in import make_rough_fold_in
from pipeline.training.loop import Pruned

optuna.logging.set_verbosity(optuna.logging.WARNING)
log = logging.getLogger("recause")


def tune_methods(
    workspace: Workspace,
    dataset: Dataset,
    specs: Sequence[MethodSpec],
    settings: TuningSettings,
    executor: Executor = run_serially,
) -> Tuning:
    """Run every method's trials in rounds, and return their results.

    A round gives the executor `settings.parallel` trials of each method at once.
    """
    searches = [_Search(spec, dataset.seeds[0]) for spec in specs if settings.trials and _space_of(spec)]
    if not searches:
        return Tuning()
    for first in range(0, settings.trials, settings.parallel):
        numbers = range(first, min(settings.trials, first + settings.parallel))
        work = {}
        for search in searches:
            for number in numbers:
                params = search.propose(number)
                earlier = list(search.trials)
                work[search.name_of(number)] = partial(_run_trial, workspace, dataset, search.spec, params, earlier)
        results = executor(work)
        for search in searches:
            for number in numbers:
                search.record(number, results[search.name_of(number)])
    return Tuning({search.spec.label: search.trials for search in searches})


class _Search:
    """One method's trials so far, and the sampler that proposes the next. Trials are numbered from 0."""

    def __init__(self, spec: MethodSpec, seed: int) -> None:
        self.spec = spec
        self.trials: list[Trial] = []
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4, multivariate=True)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._proposed: dict[int, optuna.Trial] = {}

    def name_of(self, number: int) -> str:
        return f"{self.spec.label} trial {number + 1}"

    def propose(self, number: int) -> dict[str, Any]:
        # The first trial has the study's own settings. Optuna is not told of it, since its multivariate sampler models
        # jointly only the parameters that all its trials have, and this trial has none.
        if number == 0:
            return {}
        self._proposed[number] = self._study.ask(_space_of(self.spec))
        return self._proposed[number].params

    def record(self, number: int, trial: Trial) -> None:
        if number in self._proposed:
            _tell(self._study, self._proposed[number], trial)
        self.trials.append(trial)


def _space_of(spec: MethodSpec) -> dict[str, BaseDistribution]:
    """Return the method's search space, without the settings that the user wrote."""
    space: dict[str, BaseDistribution] = {}
    for key, values in spec.method.space.items():
        if key in spec.fixed:
            continue
        if isinstance(values, LogRange):
            space[key] = FloatDistribution(values.low, values.high, log=True)
        else:
            space[key] = CategoricalDistribution(values)
    return space


def _tell(study: optuna.Study, proposed: optuna.Trial, trial: Trial) -> None:
    for epoch, value in enumerate(trial.curve, 1):
        proposed.report(value, epoch)
    if trial.state == "complete":
        study.tell(proposed, trial.value)
    elif trial.state == "pruned":
        study.tell(proposed, state=TrialState.PRUNED)
    else:
        study.tell(proposed, state=TrialState.FAIL)


@dataclass(frozen=True)
class TrialStage(Stage[Trial]):
    """Runs one trial, and stores its result but not its model. It is pruned if it falls behind the `earlier` trials."""

    version = 1
    record_type = Trial
    not_in_key = ("device",)

    task: FitTask
    params: dict[str, Any]
    penalty_search: PenaltySearch
    earlier: list[Trial]
    device: str

    @property
    def name(self) -> str:
        return f"trial:{self.task.spec.label}"

    def build(self, folder: Path) -> Trial:
        data = self.task.load_data(self.device)
        try:
            fit = self.task.run(data, folder, prune=_median_pruner(self.earlier))
        except Pruned as pruned:
            return Trial(params=self.params, state="pruned", value=max(pruned.values), curve=pruned.values)
        except REPEATABLE_FAILURES as error:
            log.warning("A trial of %s failed: %s", self.task.spec.label, error)
            return _failed_trial(self.params)

        scorer = fit.readings[self.task.criterion.variant]
        if self.task.criterion.needs_fold_in:
            scorer = make_rough_fold_in(data)(scorer)
        _, value = self.penalty_search.best_penalty(scorer, self.device)
        return Trial(params=self.params, state="complete", value=value, curve=fit.curves.get("validation", []))


def _run_trial(
    workspace: Workspace, dataset: Dataset, spec: MethodSpec, params: dict[str, Any], earlier: list[Trial]
) -> Trial:
    started = time.time()
    spec = spec.with_settings(params)
    stage = TrialStage(
        task=plan_fit(workspace, dataset, spec, dataset.seeds[0]),
        params=params,
        penalty_search=PenaltySearch.for_method(dataset, spec),
        earlier=earlier,
        device=dataset.device,
    )
    result = isolate_failure(f"A trial of {spec.label}", partial(workspace.result_of, stage))
    trial = _failed_trial(params) if isinstance(result, Failure) else result.record
    return trial.but(span=(started, time.time()))


def _median_pruner(earlier: Sequence[Trial]) -> Pruner:
    """Return a pruner that ends a trial whose best figure is below the earlier trials' median at the same epoch.

    A worker cannot reach the search's Optuna study, so a new study is made here and told the earlier trials.
    """
    pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=6)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for trial in earlier:
        _tell(study, study.ask(), trial)
    current = study.ask()

    def should_prune(epoch: int, best_value: float) -> bool:
        current.report(best_value, epoch)
        return current.should_prune()

    return should_prune


def _failed_trial(params: dict[str, Any]) -> Trial:
    return Trial(params=params, state="failed", value=None, curve=[])
