"""The results of tuning. They stand apart from the search in `tuning.py`, so a study without trials loads no Optuna."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from pipeline.fitting.spec import MethodSpec
from pipeline.storage.stage import Record


class Trial(Record):
    """The result of fitting a method with one choice of settings.

    Attributes:
        params: The settings that it changed. The first trial changes none.
        value: The method's criterion on validation, or None if it failed.
        curve: That value after each epoch.
        span: When this run started and ended its work on the trial, in seconds since 1970. It is not stored.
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
        """Return the method with the settings of its best complete trial, or unchanged if no trial is complete."""
        complete = [trial for trial in self.trials.get(spec.label, []) if trial.state == "complete"]
        if not complete:
            return spec
        best = max(complete, key=lambda trial: trial.value or 0.0)
        return spec.with_settings(best.params)
