"""CWMI, and its controls."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from pipeline.config.method_settings import Draws, TrainingSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.method import LogRange, Method, Need, Space, fit_in
from pipeline.scoring.names import Effect


class CwmiSettings(TrainingSettings):
    """`features` are joined into the frozen vector. By default: the text features, else the tags, else the vectors.

    `effect` is e_kj: "scaled" for (r_kj − r*_j)·s*_j + ε, and "rank" for r*_j − r_kj. A batch counts slates, and
    training splits a slate wider than `widest_slate` into narrower ones.
    """

    dim: Width = 64
    negatives: Draws = 8
    epochs: PositiveInt = 60
    features: tuple[str, ...] = ()
    interests: Annotated[int, Field(ge=1, le=64)] = 5
    history: Annotated[int, Field(ge=1, le=1000)] = 50
    heads: PositiveInt = 4
    attention: bool = True
    counterfactual_weight: bool = True
    time_weight: bool = True
    effect: Effect = "scaled"
    ids: bool = False
    item_bias: bool = True
    widest_slate: Annotated[int, Field(ge=2)] = 64

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.dim % self.heads:
            raise ValueError(f"dim ({self.dim}) must be a multiple of heads ({self.heads})")
        return self

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        batch_size = min(256, max(32, profile.clicks // 100))
        return {"patience": 4, "batch_size": batch_size, "learning_rate": 5e-3, "row_penalty": 0.0}


def cwmi_features(profile: Profile, settings: CwmiSettings) -> list[str]:
    named = list(settings.features)
    return named or profile.named(kind="text") or profile.named(kind="tags") or profile.named(kind="vector")


def _bytes(profile: Profile, settings: CwmiSettings) -> int:
    """The slates, and the timeline, which holds the non-clicks too."""
    return profile.clicks * 1000 + profile.non_clicks * 150


def _preset(name: str, about: str, space: Space, **preset: object) -> Method[CwmiSettings]:
    return Method(
        name,
        CwmiSettings,
        fit_in("cwmi"),
        preset,
        role="other" if preset else "causal",
        bias="" if preset else "past clicks that no longer show an interest",
        needs=[Need("a text, tags or vector feature", cwmi_features)],
        controls=lambda _: ["multi-interest"],
        features=cwmi_features,
        space={"learning_rate": LogRange(5e-4, 2e-2), "row_penalty": LogRange(1e-4, 1), **space},
        version=3,
        memory=_bytes,
        about=about,
    )


METHODS = [
    _preset(
        "cwmi",
        "a causal model that weighs which of a user's interests are still alive",
        {"interests": [3, 5, 8, 12], "effect": ["scaled", "rank"]},
    ),
    _preset(
        "multi-interest",
        "a model of several interests for each user, all weighed alike",
        {"interests": [3, 5, 8, 12]},
        counterfactual_weight=False,
        time_weight=False,
    ),
    _preset(
        "mean-history",
        "a model of the mean of a user's items",
        {},
        interests=1,
        attention=False,
        counterfactual_weight=False,
        time_weight=False,
    ),
]
