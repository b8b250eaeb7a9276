"""The funnel, and its control."""

import math
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pipeline.config.method_settings import TrainingSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.method import LogRange, Method, Need, fit_in, named_or_all

# The features are reduced to this many principal components.
COMPONENTS = 24
# Every step moves every row, so a large log takes larger batches, and not more of them.
_STEPS, BATCH, _MOST_BATCHES = 60, 2**17, 12


class FunnelSettings(TrainingSettings):
    """`click_weight` is λ and `ridge` a factor for every ridge. Each is chosen when it is None.

    Without logged non-clicks, each click gets `negatives` drawn ones. `features` is all of them when it is None.
    """

    dim: Width = 24
    negatives: Annotated[int, Field(ge=1, le=1024)] = 8
    epochs: PositiveInt | None = None  # type: ignore[assignment]
    click_weight: NonNegativeFloat | None = None
    ridge: PositiveFloat | None = None
    clicks: bool = True
    features: tuple[str, ...] | None = None

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        pairs = profile.clicks + profile.non_clicks * self.clicks
        size = self.batch_size or max(BATCH, math.ceil(pairs / _MOST_BATCHES))
        epochs = math.ceil(_STEPS / max(1, math.ceil(pairs / size)))
        return {"batch_size": size, "learning_rate": 0.1, "epochs": epochs, "patience": 1}


def _bytes(profile: Profile, settings: FunnelSettings) -> int:
    tables = (profile.users + profile.items) * (settings.dim + COMPONENTS) * 4 * 8
    return tables + 150 * profile.clicks + 60 * profile.non_clicks * settings.clicks


A_SECOND_STEP = Need(
    "clicks both with and without `engaged` or `like`",
    lambda profile, _: 0 < (profile.likes if profile.deepest == "like" else profile.engaged) < profile.clicks,
)


_SHARED: dict[str, Any] = {"needs": [A_SECOND_STEP], "features": named_or_all, "memory": _bytes}
_SHARED["space"] = {"ridge": LogRange(0.5, 16), "dim": [8, 12, 24, 48]}
METHODS = [
    Method(
        "funnel",
        FunnelSettings,
        fit_in("funnel"),
        role="causal",
        controls=lambda _: ["funnel-deep-only"],
        bias="clicks drawn by anything but taste",
        about="a causal model of what each user would like, and not only click",
        **_SHARED,
    ),
    Method(
        "funnel-deep-only",
        FunnelSettings,
        fit_in("funnel"),
        {"clicks": False},
        about="the funnel, learnt only from what follows a click",
        **_SHARED,
    ),
]
