"""Settings that every method has, and those that every method trained by gradient has."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pipeline.config.profile import VERY_LARGE_LOG, Profile
from pipeline.config.settings import Settings
from pipeline.scoring.names import MARKS, Mark

Width = Annotated[int, Field(ge=2)]
Draws = Annotated[int, Field(ge=1, le=1024)]


class MethodSettings(Settings):
    """`popularity_penalty` is applied after the fit; "auto" chooses it on validation.

    With a `signal`, the method is given only the clicks that have it. "deepest" is the one that the `post_click` view
    judges by.
    """

    popularity_penalty: NonNegativeFloat | Literal["auto"] = 0.0
    signal: Literal["click", "engaged", "like", "deepest"] = "click"

    def signal_in(self, profile: Profile) -> Mark | None:
        """What a click must have to be learnt from in this log, or None if every click counts."""
        if self.signal == "deepest":
            return profile.deepest
        return next((mark for mark in MARKS if mark == self.signal), None)

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        """Values that suit the size of the log, for the settings that are None."""
        return {}

    def sized(self, profile: Profile) -> Self:
        defaults = self.defaults_for(profile)
        return self.but(**{key: value for key, value in defaults.items() if getattr(self, key) is None})


class TrainingSettings(MethodSettings):
    """`epochs` is the most that are run; training stops after `patience` of them without a gain on validation."""

    dim: Width = 128
    negatives: Draws = 1
    epochs: PositiveInt = 200
    patience: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    row_penalty: NonNegativeFloat | None = None

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        size = min(65_536, profile.clicks // 32) if profile.large else min(8192, max(64, profile.clicks // 7))
        penalty = round(min(0.03, max(0.001, 0.02 * (60_000 / max(profile.clicks, 1)) ** 0.5)), 4)
        patience, rate = (5, 5e-3) if profile.large else (10, 1e-2)
        return {
            "patience": 3 if profile.clicks > VERY_LARGE_LOG else patience,
            "batch_size": size,
            "learning_rate": rate,
            "row_penalty": penalty,
        }
