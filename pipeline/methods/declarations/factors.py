"""Matrix factorisation and LightGCN, and DICE, which is built on them."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from pipeline.config.method_settings import Draws, TrainingSettings
from pipeline.config.profile import Profile
from pipeline.methods.method import GRADIENT_SPACE, LogRange, Method, Need, Space, Variant, embedding_bytes, fit_in


class BackboneSettings(TrainingSettings):
    """`layers` and `self_loops` shape LightGCN's propagation."""

    backbone: Literal["mf", "lightgcn"] = "mf"
    layers: Annotated[int, Field(ge=1, le=8)] = 2
    self_loops: bool = False

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        defaults = super().defaults_for(profile)
        if self.backbone == "lightgcn":
            # Averaging over neighbours already regularises.
            defaults["row_penalty"] = round(defaults["row_penalty"] / (10 if profile.large else 20), 5)
            if profile.large:
                # A step propagates over the whole graph whatever the batch, so few large steps are best.
                defaults |= {"batch_size": profile.clicks // 16, "patience": 8}
        return defaults


def backbone_bytes(profile: Profile, settings: BackboneSettings) -> int:
    graph = (profile.users + profile.items) * settings.dim * 4 * 5 + profile.clicks * 150
    return embedding_bytes(profile, settings) + (graph if settings.backbone == "lightgcn" else 0)


class MfSettings(BackboneSettings):
    """`ips_cap` turns the weights on, and is the quantile over items at which they are capped.

    With logged `propensities` each click has a weight of its own, and the quantile is over those.
    """

    item_bias: bool = True
    ips_cap: Annotated[float, Field(gt=0, le=1)] | None = None
    propensities: Literal["popularity", "logged"] = "popularity"

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        defaults = super().defaults_for(profile)
        if self.backbone == "mf" and profile.large:
            # Against uniform negatives, the usual penalty leaves little but popularity in the vectors.
            defaults["row_penalty"] /= 4
        return defaults


_PROPENSITIES = Need(
    "training clicks with a logged propensity",
    lambda profile, settings: settings.propensities != "logged" or profile.has_propensities,
)


def _baseline(name: str, about: str, space: Space, **preset: object) -> Method[MfSettings]:
    return Method(
        name,
        MfSettings,
        fit_in("mf"),
        preset,
        "baseline",
        [_PROPENSITIES],
        space={**GRADIENT_SPACE, **space},
        memory=backbone_bytes,
        about=about,
    )


Discrepancy = Literal["dcor", "l1", "l2"]


class DiceSettings(BackboneSettings):
    """`dim` is shared between the two embeddings. `down` says what is less popular: under p/2, or under p − margin."""

    negatives: Draws = 4
    alpha: NonNegativeFloat = 0.1
    beta: NonNegativeFloat = 0.01
    discrepancy: Discrepancy = "dcor"
    margin: NonNegativeFloat | None = None
    pool: PositiveInt | None = None
    down: Literal["half", "margin"] = "margin"
    decay: Annotated[float, Field(gt=0, le=1)] = 0.9

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        # The paper has 40 for both, on 4,819 items with about 200 training clicks each.
        margin, pool = 40 * profile.clicks / profile.items / 200, 40 * profile.items // 4819
        defaults = super().defaults_for(profile) | {"margin": round(margin, 2), "pool": min(40, max(1, pool))}
        if self.backbone == "mf" and profile.large:
            # The usual rate takes twice the epochs for about 3% more recall.
            defaults["learning_rate"] = 7e-3
        return defaults


METHODS = [
    _baseline("mf", "matrix factorisation, the usual personal model of clicks", {}),
    _baseline("mf-penalised", "matrix factorisation, with popular items held back", {}, popularity_penalty="auto"),
    _baseline(
        "lightgcn",
        "matrix factorisation, smoothed over the graph of clicks",
        {"row_penalty": LogRange(1e-5, 1e-2), "layers": [1, 2, 3]},
        backbone="lightgcn",
        item_bias=False,
    ),
    _baseline(
        "ips",
        "matrix factorisation, in which clicks on popular items weigh less",
        {"ips_cap": [0.1, 0.25, 0.5, 0.75, 0.9]},
        ips_cap=0.5,
    ),
    Method(
        "dice",
        DiceSettings,
        fit_in("dice"),
        role="causal",
        bias="clicks that follow the crowd",
        controls=lambda settings: (settings.backbone, "mf-pnsm"),
        readings=[Variant("interest", "variant", about="ranking by interest alone")],
        space={**GRADIENT_SPACE, "alpha": LogRange(0.01, 1), "beta": LogRange(1e-3, 0.1)},
        memory=backbone_bytes,
        about="a causal model that tells a user's interest from following the crowd",
    ),
    Method(
        "mf-pnsm",
        DiceSettings,
        fit_in("dice"),
        {"alpha": 0.0, "beta": 0.0},
        space=GRADIENT_SPACE,
        memory=backbone_bytes,
        about="matrix factorisation with the sampler of DICE, and none of its causal model",
    ),
]
