"""The one training loop: build a model, run epochs until validation stops improving, and freeze the best."""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from pipeline.config.errors import FitError
from pipeline.training.checkpoint import FitProgress
from pipeline.training.context import Fit, FitContext
from pipeline.training.data import TrainingData
from pipeline.training.device import can_compile
from pipeline.training.model import Model, SettingsT, Step
from pipeline.training.optimiser import RowAdam
from pipeline.training.stopping import SHARE_BY_EPOCHS, FitStopped, Race

# The least time between two checkpoints.
CHECKPOINT_SECONDS = 5.0
# A checkpoint that is larger than this is slow to write, and is written less often in proportion.
_SMALL_CHECKPOINT_BYTES = 50_000_000
# After a checkpoint, training goes on for at least this many times as long as it took to write.
_TRAINING_TIME_PER_WRITE = 20
# With fewer examples, a whole fit in torch takes less time than compiling the step.
_MIN_EXAMPLES_TO_COMPILE = 30_000
# Nor is the step compiled before a fit has gone through this many, since on a small log the race may stop it first.
_EXAMPLES_BEFORE_COMPILING = 400_000
# An epoch's generator is seeded with seed × this + epoch, so that fits with different seeds share no epoch's draws.
_SEED_STRIDE = 100_003

# A logger of its own, since not even --verbose prints a line for each epoch.
epoch_log = logging.getLogger("recause.epochs")

# torch initialises layers from its global random state, which fits in other threads also use.
_global_random_lock = threading.Lock()


class Pruned(Exception):
    """The tuner ended this fit early.

    Attributes:
        values: The validation metric after each epoch that was run.
    """

    def __init__(self, values: list[float]) -> None:
        super().__init__("pruned by the tuner")
        self.values = values


def train(
    model_class: Callable[[TrainingData, SettingsT], Model[SettingsT, Any]],
    data: TrainingData,
    settings: SettingsT,
    context: FitContext,
) -> Fit:
    """Train a model by gradient until validation stops improving, and freeze its best epoch.

    If the context has a checkpoint of an interrupted fit, training goes on from there.

    Args:
        model_class: The model's class, such as a subclass of `PairModel`.
        data: The training data that `fit` was given.
        settings: The settings that `fit` was given. Those that are None get values that suit the size of the log.
        context: The context that `fit` was given. If it has no validator, as in the refit, every epoch is run.

    Returns:
        The model's scorers, the settings and the number of epochs that were chosen, and the curves "loss" and
        "validation".

    Raises:
        FitError: The loss is not finite.
        FitStopped: The fit met a limit of `context.stopping`.
        Pruned: `context.prune` returned true.
    """
    model = build(model_class, data, settings, context.seed)
    progress = _run_epochs(model, context)

    # This frees Adam's moments. They are twice the model's size, and freezing the scorer needs the memory.
    progress.live.clear()
    if progress.best:
        model.load_state_dict(progress.best)
    with torch.no_grad():
        readings = model.freeze()

    sized_names = model.settings.defaults_for(data.profile)
    chosen = {name: getattr(model.settings, name) for name in sized_names}
    chosen["epochs"] = progress.best_epoch
    curves = {"loss": progress.losses, "validation": progress.figures}
    return Fit(readings=readings, chosen=chosen, curves=curves)


def build(
    model_class: Callable[[TrainingData, SettingsT], Model[SettingsT, Any]],
    data: TrainingData,
    settings: SettingsT,
    seed: int,
) -> Model[SettingsT, Any]:
    """Return an untrained, seeded model on the data's device, with defaults for the settings that are None."""
    gpus = [data.device] if data.device.type == "cuda" else []
    with _global_random_lock, torch.random.fork_rng(gpus), data.device:
        torch.manual_seed(seed)
        return model_class(data, settings.sized(data.profile))


def fastest_step(model: Model[Any, Any], optimiser: RowAdam) -> Step:
    """Return the model's compiled step if it has one that can run here, and otherwise the plain torch `Step`."""
    if can_compile(model.data.device):
        compiled_step = model.compiled_step(optimiser)
        if compiled_step is not None:
            return compiled_step
    return Step(model, optimiser)


def run_epoch(model: Model[Any, Any], step: Step, seed: int, epoch: int) -> float:
    """Make one pass over the examples, and return its mean loss.

    Its randomness depends on `seed` and `epoch` alone, so a resumed fit ends as an uninterrupted one would.
    """
    device = model.data.device
    generator = torch.Generator(device).manual_seed(seed * _SEED_STRIDE + epoch)
    model.start_epoch(epoch)
    # The total stays on the device, so that no step has to synchronise with a GPU.
    total_loss = torch.zeros((), device=device)
    for example_count, batch in step.batches(generator):
        total_loss += step(batch) * example_count
    return float(total_loss) / len(model.examples)


def _run_epochs(model: Model[Any, Any], context: FitContext) -> FitProgress:
    """Train the model, from its checkpoint if it has one, until its epochs or its patience run out."""
    settings = model.settings
    assert settings.learning_rate is not None
    assert settings.patience is not None
    optimiser = RowAdam(model.named_parameters(), settings.learning_rate)
    progress = _start_or_resume(model, optimiser, context.checkpoints)
    torch_step = Step(model, optimiser)
    make_fastest_step = cache(partial(fastest_step, model, optimiser))
    checkpoints = _CheckpointSchedule(progress, context.checkpoints)

    while progress.epochs_done < settings.epochs and not progress.is_out_of_patience(settings.patience):
        epoch = progress.epochs_done
        if context.race and context.validator and epoch in SHARE_BY_EPOCHS:
            try:
                _end_round(model, progress, context.race)
            except FitStopped:
                checkpoints.save_if_small()
                raise
        step = make_fastest_step() if _is_worth_compiling(model, epoch) else torch_step
        loss = run_epoch(model, step, context.seed, epoch)
        if not math.isfinite(loss):
            raise FitError(f"the loss is not finite in epoch {epoch + 1}; try a lower learning_rate")
        progress.losses.append(loss)
        _validate_epoch(model, progress, context)
        _log_epoch(progress, context.label)
        checkpoints.save_if_due()
    return progress


def _is_worth_compiling(model: Model[Any, Any], epoch: int) -> bool:
    examples = len(model.examples)
    return examples >= _MIN_EXAMPLES_TO_COMPILE and examples * (epoch + 1) >= _EXAMPLES_BEFORE_COMPILING


@torch.no_grad()
def _end_round(model: Model[Any, Any], progress: FitProgress, race: Race) -> None:
    """Measure the model for the race, unless its checkpoint has that, and raise `FitStopped` if it is far behind."""
    epochs = progress.epochs_done
    if progress.warm_up == epochs:
        return
    if epochs not in progress.race_figures:
        variants = model.freeze()
        scorers = dict.fromkeys([*model.scorers_to_validate(variants), *variants.values()])
        progress.race_figures[epochs] = race.measure(list(scorers))
    race.check_epochs(progress.race_figures, epochs)


def _start_or_resume(model: Model[Any, Any], optimiser: RowAdam, checkpoints: Path | None) -> FitProgress:
    """Return the fit's progress. Any checkpoint is loaded into the model and the optimiser."""
    model_tensors = {f"model.{name}": array for name, array in model.state_dict().items()}
    progress = FitProgress(live=model_tensors | optimiser.state)
    if checkpoints is not None:
        progress.restore(checkpoints, model.data.device)
    return progress


@torch.no_grad()
def _validate_epoch(model: Model[Any, Any], progress: FitProgress, context: FitContext) -> None:
    """Validate the epoch that has just ended, record its metric, and copy the model if it is the best so far.

    Raises:
        Pruned: `context.prune` returned true.
    """
    if context.validator is None:
        progress.best_epoch = progress.epochs_done
        return

    scorers = model.freeze()
    candidates = [scorers[context.stop_on]] if context.stop_on else model.scorers_to_validate(scorers)
    figure = max(context.validator(scorer) for scorer in candidates)

    was_warming_up = progress.warm_up == len(progress.figures)
    if was_warming_up and model.is_warming_up(progress.epochs_done):
        progress.warm_up += 1
    # The warm-up epochs set no bar, so each replaces the one before, and so does the first epoch after them.
    figure_to_beat = max(progress.figures[progress.warm_up :], default=-math.inf)
    if figure > figure_to_beat:
        progress.best_epoch = progress.epochs_done
        progress.best = {name: array.clone() for name, array in model.state_dict().items()}
    progress.figures.append(figure)

    if context.prune is not None and context.prune(progress.epochs_done, max(progress.figures)):
        raise Pruned(progress.figures)


def _log_epoch(progress: FitProgress, label: str) -> None:
    validation = ""
    if progress.figures:
        validation = f", validation {progress.figures[-1]:.4f}"
    epoch_log.info("%s, epoch %d: loss %.4f%s", label, progress.epochs_done, progress.losses[-1], validation)


class _CheckpointSchedule:
    """Saves checkpoints at intervals that keep their cost a small share of the fit. With no folder it saves nothing."""

    def __init__(self, progress: FitProgress, folder: Path | None) -> None:
        self._progress = progress
        self._folder = folder
        size = sum(array.nbytes for array in progress.live.values())
        self._is_small = size <= _SMALL_CHECKPOINT_BYTES
        self._min_pause = CHECKPOINT_SECONDS * max(1.0, size / _SMALL_CHECKPOINT_BYTES)
        self._next_due = time.monotonic() + self._min_pause

    def save_if_small(self) -> None:
        """Write a checkpoint now, unless that would take long."""
        if self._folder is not None and self._is_small:
            self._progress.save(self._folder)

    def save_if_due(self) -> None:
        """Write a checkpoint, if enough time has passed since the last."""
        started = time.monotonic()
        if self._folder is None or started < self._next_due:
            return
        self._progress.save(self._folder)
        finished = time.monotonic()
        pause = max(self._min_pause, _TRAINING_TIME_PER_WRITE * (finished - started))
        self._next_due = finished + pause
