"""MMGCN and its presets, and CR and HCR, which are built on it."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pipeline.config.method_settings import Draws, TrainingSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.method import (
    A_FEATURE,
    CONTENT,
    EXPOSURE,
    FAIR_TO_CLICK_BIAS,
    GRADIENT_SPACE,
    LIKES,
    Method,
    Need,
    Variant,
    fit_in,
)
from pipeline.scoring.names import Fusion


class GraphSettings(TrainingSettings):
    """`train_ids` false leaves e_v and p_u at their random start. `row_penalty` falls on the outputs z."""

    dim: Width = 64
    layers: Annotated[int, Field(ge=1, le=8)] = 2
    train_ids: bool = True

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        defaults = super().defaults_for(profile) | {"row_penalty": 0.01 if self.train_ids else 0.0}
        # A step runs the whole graph whatever the batch, so a large log takes few large steps.
        return defaults | ({"batch_size": profile.clicks // 32} if profile.large else {})


def every_feature(profile: Profile, settings: GraphSettings) -> list[str]:
    return profile.named()


def graph_bytes(profile: Profile, settings: GraphSettings) -> int:
    """Each layer of each network keeps about ten arrays of a row per node for the backward pass."""
    arrays = len(profile.features) * (10 * settings.layers + 6) + 6
    return (profile.users + profile.items) * settings.dim * 4 * arrays + profile.clicks * 250


class MmgcnSettings(GraphSettings):
    """`unliked_weight` is the share of the loss that goes to clicked and not liked negatives."""

    content_only: bool = False
    ipw: bool = False
    positives: Literal["clicks", "likes"] = "clicks"
    unliked_weight: Annotated[float, Field(ge=0, le=1)] = 0.0


def mmgcn_features(profile: Profile, settings: MmgcnSettings) -> list[str]:
    return profile.named(role="content" if settings.content_only else None)


def _mmgcn_preset(name: str, about: str, *needs: Need, **preset: object) -> Method[MmgcnSettings]:
    return Method(
        name,
        MmgcnSettings,
        fit_in("mmgcn"),
        preset,
        needs=[A_FEATURE, *needs],
        readings=[] if preset else [Variant("rr", "variant", [LIKES], "reordered by likes per click")],
        features=mmgcn_features,
        space={**GRADIENT_SPACE, **({"unliked_weight": [0.1, 0.25, 0.5]} if "unliked_weight" in preset else {})},
        memory=graph_bytes,
        about=f"a graph network over the items' {about}",
    )


class CrSettings(GraphSettings):
    """Trained id embeddings absorb the bias and leave nothing to subtract, so they stay frozen by default.

    `strength` is λ: when None it is 0.5, or chosen on validation if there is a view that is fair to it.
    `gate_penalty` is κ, which keeps σ(Y_ue) from reaching 1, where the personal effect changes no order.
    """

    train_ids: bool = False
    alpha: NonNegativeFloat = 1.0
    fusion: Fusion = "mul-sigmoid"
    direct_effect: Literal["average", "personal"] = "average"
    strength: NonNegativeFloat | None = None
    gate_penalty: NonNegativeFloat = 0.0

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        defaults = super().defaults_for(profile)
        # Under the penalty, validation stalls for many epochs while the gate takes the bait over from Y_ui.
        return defaults | {"patience": defaults["patience"] * (2 if self.gate_penalty else 1)}


class HcrSettings(GraphSettings):
    """`form` is discrete by default when the log has `engaged`. `shared` false gives the like its own MMGCN.

    `rank` is that of h2's term on the item's features. `logged_share` of the negatives are logged non-clicks. It
    models the click, the engagement and the like together, so it has no other `signal`.
    """

    signal: Literal["click"] = "click"
    negatives: Draws = 8
    form: Literal["discrete", "representation"] | None = None
    beta: PositiveFloat = 1.0
    shared: bool = True
    rank: PositiveInt = 4
    logged_share: Annotated[float, Field(ge=0, le=1)] = 0.25

    def defaults_for(self, profile: Profile) -> dict[str, Any]:
        return super().defaults_for(profile) | {"form": "discrete" if profile.engaged else "representation"}


ENGAGEMENT = Need(
    "`engaged` for its discrete form", lambda profile, settings: settings.form != "discrete" or profile.engaged
)


METHODS = [
    _mmgcn_preset("mmgcn", "features"),
    _mmgcn_preset("mmgcn-frozen", "features, which learns nothing of their ids", train_ids=False),
    _mmgcn_preset("mmgcn-cft", "content, without their titles or covers", CONTENT, content_only=True),
    _mmgcn_preset("mmgcn-ipw", "features, weighted against popularity", ipw=True),
    _mmgcn_preset("mmgcn-ct", "features, trained on likes", LIKES, positives="likes"),
    _mmgcn_preset(
        "mmgcn-nr", "features, trained on likes against unliked clicks", LIKES, positives="likes", unliked_weight=0.25
    ),
    Method(
        "cr",
        CrSettings,
        fit_in("cr"),
        role="causal",
        needs=[EXPOSURE, CONTENT],
        controls=lambda settings: ["mmgcn" if settings.train_ids else "mmgcn-frozen"],
        readings=[Variant("te", "uncorrected", about="with the bait left in")],
        features=every_feature,
        space=GRADIENT_SPACE,
        memory=graph_bytes,
        bias="clicks won by a baiting title or cover",
        about="a causal model that takes out the pull of a baiting title or cover",
        fair_views=FAIR_TO_CLICK_BIAS,
    ),
    Method(
        "hcr",
        HcrSettings,
        fit_in("hcr"),
        role="causal",
        needs=[LIKES, A_FEATURE, ENGAGEMENT],
        controls=lambda _: ["mmgcn", "mmgcn-ct"],
        readings=[
            Variant("t", "uncorrected", about="with the hidden cause left in"),
            Variant("s1", "ablation", about="ranking by the chance of a click"),
            Variant("s2", "variant", about="ranking by the chance of a like once clicked"),
        ],
        features=every_feature,
        space={**GRADIENT_SPACE, "beta": [1.0, 2.0, 3.0, 5.0]},
        memory=lambda profile, settings: graph_bytes(profile, settings) * (1 if settings.shared else 2),
        bias="hidden causes of likes, such as a campaign",
        about="a causal model that takes out hidden causes of likes, such as a campaign",
    ),
]
