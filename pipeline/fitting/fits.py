"""The train stage: one method, one seed, and a frozen scorer for each of its readings."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from data_contracts.store import ContractError
from pipeline.config.errors import FitError
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.plan import MethodSpec
from pipeline.scoring.scorer import Scorer
from pipeline.scoring.variants import Readings
from pipeline.storage.job import Job, T
from pipeline.storage.workspace import CHECKPOINTS, Facts, Stage
from pipeline.training.context import MAIN, Fit, FitContext

_FILE_NAME = "readings"

log = logging.getLogger("recause")


@dataclass(frozen=True)
class Failure:
    reason: str


def fit_inputs(dataset: Dataset, entry: MethodSpec, seed: int) -> object:
    """All that a fit depends on. The label and the penalty are not in it, so `mf` and `mf-penalised` share one."""
    method = entry.method
    judged = None if dataset.whole else [tensors.view_inputs(dataset, "validation"), str(dataset.objective)]
    return [
        [method.fit.__module__, method.fit.__qualname__, method.version],
        entry.settings.model_dump(exclude={"popularity_penalty"}),
        seed if method.seeded else None,
        tensors.training_inputs(dataset, entry.features(dataset.profile)),
        judged,
    ]


def run_fit(
    job: Job,
    dataset: Dataset,
    entry: MethodSpec,
    seed: int,
    folder: Path,
    prune: Callable[[int, float], bool] | None = None,
) -> Fit:
    data = tensors.training_data(dataset, entry.features(dataset.profile), job.device)
    judge = None if dataset.whole else tensors.objective_validator(dataset, job.device)
    context = FitContext(seed, judge, dataset.objective.view == "randomised", entry.label, folder / CHECKPOINTS, prune)
    fit = entry.method.fit(data, entry.settings, context)
    if missing := {MAIN, *(reading.suffix for reading in entry.readings(dataset.profile))} - fit.readings.keys():
        raise FitError(f"its fit gave no reading '{min(missing)}'")
    if not all(scorer.is_finite() for scorer in fit.readings.values()):
        raise FitError("its weights are not finite; try a lower learning_rate")
    return fit


def train_stage(job: Job, dataset: Dataset, entry: MethodSpec, seed: int) -> Stage:
    def build(folder: Path) -> Facts:
        fit = run_fit(job, dataset, entry, seed, folder)
        Readings(tuple(fit.readings), tuple(fit.readings.values())).save(folder, _FILE_NAME)
        return {"chosen": fit.chosen, "curves": fit.curves, "diagnostics": fit.diagnostics}

    name = f"{'refit' if dataset.whole else 'train'}:{entry.label}"
    return job.workspace.stage(name, build, version=1, inputs=fit_inputs(dataset, entry, seed))


def load_reading(stage: Stage, suffix: str, device: str) -> Scorer:
    readings = Readings.load(stage.folder, _FILE_NAME, device)
    return readings.scorers[readings.suffixes.index(suffix)]


def alone(label: str, work: Callable[[], T]) -> T | Failure:
    """Do one method's work so that its failure is its own. A fault of the disk is everyone's, and is raised."""
    try:
        return work()
    except (OSError, ContractError):
        raise
    except Exception as error:
        expected = isinstance(error, FitError | FloatingPointError)
        reason = str(error) if expected else f"{type(error).__name__}: {error}"
        log.warning("%s failed: %s", label, reason)
        log.debug("The failure's traceback:", exc_info=True)
        return Failure(reason)
