"""What a fit is given besides its data and settings, and what it gives back."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pipeline.scoring.scorer import Scorer

MAIN = ""

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class FitContext:
    """`judge` gives a scorer's objective on validation. The refit has none: its settings leave nothing to choose.

    `randomised` says that the objective comes from a randomised log, the only kind that a correction's strength
    may be tuned on. `prune(epoch, best value)` lets a tuner end a hopeless fit.
    """

    seed: int = 0
    validator: Callable[[Scorer], float] | None = None
    randomised: bool = False
    label: str = "fit"
    checkpoints: Path | None = None
    prune: Callable[[int, float], bool] | None = None

    def best(self, options: Iterable[tuple[Choice, Scorer]]) -> tuple[Choice, Scorer]:
        """The option whose scorer does best on validation. The first wins a tie, and wins if there is no judge."""
        if self.validator is None:
            return next(iter(options))
        return max(((self.validator(option[1]), option) for option in options), key=operator.itemgetter(0))[1]


@dataclass(frozen=True)
class Fit:
    """`readings` holds the method's own scorer under `MAIN`, and any others under their suffixes.

    `chosen` has the settings that were decided while fitting, with which the refit repeats it. `curves` have a
    value per epoch, and `diagnostics` are figures worth logging.
    """

    readings: dict[str, Scorer]
    chosen: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)
