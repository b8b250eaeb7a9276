"""Fitting one method under one seed, and storing a frozen scorer for it and for each of its variants."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from data_contracts import Views
from pipeline.config.errors import FitError
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.held_out import Validation
from pipeline.dataset.interactions import Interactions
from pipeline.dataset.replay import TrainingReplay
from pipeline.dataset.training_set import TrainingSet
from pipeline.fitting.criterion import Criterion, choose_criterion, criterion_value
from pipeline.fitting.half_life import choose_half_life
from pipeline.fitting.spec import MethodSpec
from pipeline.scoring.model.scorer import Scorer, Variants
from pipeline.scoring.names import Mark
from pipeline.scoring.rules.on_signal import OnSignal
from pipeline.storage.stage import Record, Stage, StageResult
from pipeline.storage.workspace import CHECKPOINTS, Workspace
from pipeline.training import MAIN, Fit, FitContext, TrainingData
from pipeline.training.fold_in import make_rough_fold_in, with_fold_in
from pipeline.training.stopping import NO_LIMITS, Race, StoppingRule

_FILE_NAME = "variants"

# Called with the epoch and the best validation figure so far. Returns whether tuning should end the fit.
Pruner = Callable[[int, float], bool]
# What a fit is for. Only one that is to "train" reads validation, and the others repeat its choices on other rows.
Purpose = Literal["train", "run-off", "refit"]


@dataclass(frozen=True)
class FitTask:
    """One fit, with all that it depends on. Training, the refit and each trial of tuning all `run` such a task.

    Attributes:
        criterion: The measure by which the fit is stopped early and chooses its settings.
        validations: One for each term of the criterion. It is empty where nothing is left to choose, as in the refit,
            and for a method that has a `replay`.
        by_time: Whether validation comes after training in time.
        replay: A backtest inside the training rows, for a method that learns from one (the ranker's trees), or None.
    """

    spec: MethodSpec
    seed: int
    training_set: TrainingSet
    criterion: Criterion
    validations: tuple[Validation, ...]
    by_time: bool
    replay: TrainingReplay | None

    def cache_key(self) -> object:
        """Return the fields. The seed is left out if the method ignores it, so that all seeds share one stored fit."""
        if self.spec.method.seeded:
            return vars(self)
        return vars(self) | {"seed": None}

    @property
    def signal(self) -> Mark | None:
        """The mark (`engaged` or `like`) that a click needs for the method to learn from it, or None if all count."""
        return self.spec.settings.signal_in(self.training_set.profile)

    def load_data(self, device: str) -> TrainingData:
        """Return what the method may know: its features, and the clicks that have its signal."""
        return self.training_set.load(device).on(self.signal)

    def run(
        self, data: TrainingData, folder: Path, stopping: StoppingRule = NO_LIMITS, prune: Pruner | None = None
    ) -> Fit:
        """Fit the method to the result of `load_data`, and return the fit. Its checkpoints are kept in `folder`.

        Raises:
            FitError: The fit lacks a scorer that the method promises, or its weights are not finite.
            FitStopped: It met a limit of the stopping rule.
        """
        device = str(data.device)
        race = None
        if stopping.hurdles:
            # Its rivals are measured with the clicks that came after training, and so it must be able to use them too.
            prepare = self._make_preparer(data, folds_in=self.by_time or self.criterion.needs_fold_in)
            race = Race(stopping.hurdles, device, prepare)
        context = FitContext(
            seed=self.seed,
            validator=self._load_validator(data, stopping, race) if self.validations else None,
            label=self.spec.label,
            checkpoints=folder / CHECKPOINTS,
            prune=prune,
            by_time=self.by_time,
            fair=self.criterion.fair,
            rewards_clicks=self.criterion.objective.view not in (Views.POST_CLICK, Views.RANDOMISED),
            stop_on=self.criterion.variant,
            replay=self.replay.load(device) if self.replay else None,
            stopping=stopping,
            race=race,
        )
        fit = self.spec.method.fit(data, self.spec.settings, context)
        self._check(fit)
        if self.signal is None:
            return fit
        scorers = {suffix: self._as_served(scorer) for suffix, scorer in fit.readings.items()}
        return replace(fit, readings=scorers, chosen=fit.chosen | {"signal": self.signal})

    def _load_validator(
        self, data: TrainingData, stopping: StoppingRule, race: Race | None
    ) -> Callable[[Scorer], float]:
        validators = [validation.load(str(data.device)) for validation in self.validations]
        prepare = self._make_preparer(data, folds_in=self.criterion.needs_fold_in)
        # A fit by gradient has its rounds in the training loop.
        pending_race = None if self.spec.is_by_gradient else race

        def validate(scorer: Scorer) -> float:
            nonlocal pending_race
            # The limits are checked here, since every slow method validates often: after each epoch or setting.
            stopping.check_time()
            if pending_race:
                pending_race.check_first_setting(scorer)
                pending_race = None
            scorer = prepare(scorer)
            return criterion_value([validator(scorer) for validator in validators])

        return validate

    def _make_preparer(self, data: TrainingData, *, folds_in: bool) -> Callable[[Scorer], Scorer]:
        """Return a function that makes a scorer of this fit ready to be measured on validation."""
        if not folds_in:
            return self._as_served
        add_fold_in = make_rough_fold_in(data)
        return lambda scorer: self._as_served(add_fold_in(scorer))

    def _as_served(self, scorer: Scorer) -> Scorer:
        """Return the scorer, made to ignore a query's clicks that lack the signal, as they were ignored in training."""
        if self.signal is None:
            return scorer
        return OnSignal(scorer, self.signal)

    def _check(self, fit: Fit) -> None:
        variants = self.spec.variants(self.training_set.profile)
        promised = {MAIN, *(variant.suffix for variant in variants)}
        missing = promised - fit.readings.keys()
        if missing:
            raise FitError(f"its fit gave no scorer under '{min(missing)}'")
        if not all(scorer.is_finite() for scorer in fit.readings.values()):
            raise FitError("its weights are not finite; try a lower learning_rate")


def plan_fit(
    workspace: Workspace, dataset: Dataset, spec: MethodSpec, seed: int, purpose: Purpose = "train"
) -> FitTask:
    """Return the task of fitting a method to this dataset. The task holds only the data that the method reads."""
    criterion = choose_criterion(dataset, spec)
    validations: tuple[Validation, ...] = ()
    replay = None
    if spec.method.learns_from_replay:
        replay = TrainingReplay.from_dataset(dataset, choose_half_life(workspace, dataset))
    elif purpose == "train":
        validations = criterion.validations(dataset)
    training_set = dataset.training_set(
        spec.features(dataset.profile),
        with_attributes=spec.method.reads_attributes,
        with_random_rows=spec.method.learns_from_random_rows,
    )
    return FitTask(
        spec=spec,
        seed=seed,
        training_set=training_set,
        criterion=criterion,
        validations=validations,
        by_time=dataset.split.record.cuts is not None,
        replay=replay,
    )


class FitRecord(Record):
    """A `Fit` without its scorers, and the `seconds` that it took."""

    chosen: dict[str, Any]
    curves: dict[str, list[float]]
    diagnostics: dict[str, float]
    reads_causes: bool = False
    seconds: float = 0.0


@dataclass(frozen=True)
class TrainStage(Stage[FitRecord]):
    """Runs a fit and stores its scorers, with fold-in added so that they can also score a request's history."""

    version = 1
    record_type = FitRecord
    not_in_key = ("purpose", "device", "stopping")

    task: FitTask
    purpose: Purpose
    device: str
    stopping: StoppingRule

    @property
    def name(self) -> str:
        return f"{self.purpose}:{self.task.spec.label}"

    def build(self, folder: Path) -> FitRecord:
        started = time.perf_counter()
        data = self.task.load_data(self.device)
        fit = self.task.run(data, folder, self.stopping)
        scorers = with_fold_in(fit.readings, data)
        Variants(tuple(scorers), tuple(scorers.values())).save(folder, _FILE_NAME)
        seconds = time.perf_counter() - started
        return FitRecord(
            chosen=fit.chosen,
            curves=fit.curves,
            diagnostics=fit.diagnostics,
            reads_causes=fit.reads_causes,
            seconds=seconds,
        )


def fit_method(
    workspace: Workspace,
    dataset: Dataset,
    spec: MethodSpec,
    seed: int,
    stopping: StoppingRule = NO_LIMITS,
    purpose: Purpose = "train",
) -> StageResult[FitRecord]:
    """Fit a method to the dataset under one seed, unless the workspace has that fit already."""
    task = plan_fit(workspace, dataset, spec, seed, purpose)
    return workspace.result_of(TrainStage(task, purpose, dataset.device, stopping))


@dataclass(frozen=True)
class RecountStage(Stage[FitRecord]):
    """Stores a fit's main scorer with all that it learnt, and with what it counts taken from other interactions."""

    version = 1
    record_type = FitRecord
    not_in_key = ("label", "device")

    fit: StageResult[FitRecord]
    interactions: Interactions
    label: str
    device: str

    @property
    def name(self) -> str:
        return f"refit:{self.label}"

    def build(self, folder: Path) -> FitRecord:
        scorer = load_variant(self.fit, MAIN, self.device).recounted(self.interactions.load(self.device))
        Variants((MAIN,), (scorer,)).save(folder, _FILE_NAME)
        return self.fit.record


def load_variant(fit: StageResult[FitRecord], suffix: str, device: str) -> Scorer:
    """Load the stored scorer of the variant with this suffix, or with `MAIN` the method's main scorer."""
    stored = Variants.load(fit.folder, _FILE_NAME, device)
    return stored.scorers[stored.suffixes.index(suffix)]
