"""`FitContext`, through which a fit reaches validation, its seed and its limits, and `Fit`, which it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pipeline.config.settings import Settings
from pipeline.metrics.views import View
from pipeline.scoring.model.scorer import Scorer
from pipeline.scoring.model.snapshot import InteractionSnapshot
from pipeline.training.stopping import NO_LIMITS, Race, StoppingRule

# The key of a method's own scorer among a fit's readings. The other keys are the suffixes of its variants.
MAIN = ""
# The key of the scorer that ignores the declared causes, in a fit whose own scorer reads them.
WITHOUT_CAUSES = "without-causes"

Choice = TypeVar("Choice")


class Replay(NamedTuple):
    """The training span cut into periods, so that a method can learn from each period given the clicks before it.

    Attributes:
        snapshot: All that is known of users and items at the end of the span.
        views: Called as `views(period, periods, users)`. It yields up to `periods` periods of the length `period`, the
            newest first. Each is a mapping from a view's name to that view, for at most `users` users.
        period: The length of a period that suits the hold-out, such as "1d".
        half_life_microseconds: The half-life of the log's clicks.
        by_value: Whether the objective weighs clicks by their value.
    """

    snapshot: InteractionSnapshot
    views: Callable[[str, int, int], Iterable[Mapping[str, View]]]
    period: str
    half_life_microseconds: int
    by_value: bool


@dataclass(frozen=True)
class FitContext:
    """What a fit is given besides its data and settings.

    A method that is trained by gradient passes it on to `train`. To choose a setting on validation, a method calls
    `best` or `sweep`.

    Attributes:
        seed: The seed of every random choice.
        validator: Returns a scorer's validation metric, where higher is better. It raises `FitStopped` once the fit's
            deadline has passed. It is None in the refit, which trains on the whole log with the chosen settings.
        label: The method's name in progress messages.
        checkpoints: A folder that survives a crash, or None to keep no checkpoints.
        prune: The tuner's callback. `train` calls it with the number of epochs done and the best validation metric so
            far, and raises `Pruned` if it returns true.
        by_time: Whether validation comes after training in time. Only then can it say how much recency matters.
        fair: Whether the validation view is free of the bias that this method corrects. Only then may the strength of
            the correction be tuned, since a biased view would reward leaving the bias in.
        rewards_clicks: Whether the validation view gives credit for finding what is clicked. `post_click` and
            `randomised` ask only what is then liked.
        stop_on: The suffix of the variant that early stopping measures, which is the uncorrected one if no view is
            fair. With `MAIN`, it measures the best of `Model.scorers_to_validate`.
        replay: The training span period by period. Only a method that learns from a replay is given one.
        stopping: The limits at which the fit is abandoned.
        race: The race on the hurdles of `stopping`, whose rounds `train` holds. It is None without any hurdle.
    """

    seed: int = 0
    validator: Callable[[Scorer], float] | None = None
    label: str = "fit"
    checkpoints: Path | None = None
    prune: Callable[[int, float], bool] | None = None
    by_time: bool = False
    fair: bool = False
    rewards_clicks: bool = True
    stop_on: str = MAIN
    replay: Replay | None = None
    stopping: StoppingRule = NO_LIMITS
    race: Race | None = None

    def best(self, options: Iterable[tuple[Choice, Scorer]]) -> tuple[Choice, Scorer]:
        """Return the option whose scorer does best on validation. The first wins a tie.

        Args:
            options: Pairs of a choice, such as the value of a setting, and the scorer that it gives. Pass a generator
                if scorers are large or slow to make: only the best so far stays in memory. Without a validator, the
                first option is returned and no other is made.
        """
        validator = self.validator
        if validator is None:
            return next(iter(options))
        return max(options, key=lambda option: validator(option[1]))

    def sweep(
        self, options: Mapping[str, Sequence[Any]], given: Settings | None, scorer_of: Callable[..., Scorer]
    ) -> tuple[dict[str, Any], Scorer]:
        """Choose several settings on validation, one after another.

        Each setting starts at its first value. Its other values are then tried in turn, with the rest held at their
        best so far. Without a validator the first values stand.

        Args:
            options: The values to try, by the setting's name.
            given: The method's settings, or None. A setting that is not None in them is fixed, and is not searched.
            scorer_of: Makes a scorer. It is called with a value of each setting in `options`, as keywords.

        Returns:
            The chosen value of each setting in `options`, and the scorer that they give.
        """
        values_to_try = _fix_given_settings(given, options)
        chosen = {name: values[0] for name, values in values_to_try.items()}
        best_scorer = scorer_of(**chosen)
        has_alternatives = any(len(values) > 1 for values in values_to_try.values())
        if self.validator is None or not has_alternatives:
            return chosen, best_scorer

        best_figure = self.validator(best_scorer)
        for name, values in values_to_try.items():
            for value in values[1:]:
                trial = chosen | {name: value}
                scorer = scorer_of(**trial)
                figure = self.validator(scorer)
                if figure > best_figure:
                    chosen = trial
                    best_scorer = scorer
                    best_figure = figure
        return chosen, best_scorer


def _fix_given_settings(given: Settings | None, options: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Return the values to try, where a setting that is not None in `given` has only its given value."""
    narrowed = dict(options)
    if given is None:
        return narrowed
    for name, value in given:
        if name in options and value is not None:
            narrowed[name] = [value]
    return narrowed


@dataclass(frozen=True)
class Fit:
    """What a method's `fit` returns. The simplest is `Fit({MAIN: scorer})`.

    Args:
        readings: The method's scorer under `MAIN`, and any variants of it under their suffixes.
        chosen: The settings that were decided while fitting. The refit is given these.
        curves: Lists with a value for each epoch, by name.
        diagnostics: Numbers about the main scorer, for the report and MLflow.
        reads_causes: Whether the main scorer reads the study's declared causes.
    """

    readings: dict[str, Scorer]
    chosen: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)
    reads_causes: bool = False
