"""The methods that read an item's image: VBPR and its relatives, and CausalRec."""

from typing import Literal

from pydantic import NonNegativeFloat

from pipeline.config.method_settings import TrainingSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.method import FAIR_TO_CLICK_BIAS, GRADIENT_SPACE, LogRange, Method, Need, Space, Variant, fit_in


class ImageSettings(TrainingSettings):
    """`feature` names what an item looks like. By default: the first image, video or exposure vector."""

    dim: Width = 64
    feature: str | None = None


def image_feature(profile: Profile, settings: ImageSettings) -> list[str]:
    if settings.feature:
        return [settings.feature]
    pictures = profile.named(kind="image") + profile.named(kind="video")
    return (pictures + profile.named(kind="vector", role="exposure"))[:1]


AN_IMAGE = Need("an image feature", image_feature)


class VisualSettings(ImageSettings):
    """`image_penalty` weighs ½‖E‖². `adversary` is AMR's λ and `epsilon` its ε."""

    form: Literal["vbpr", "deepstyle", "amr", "dvbpr"] = "vbpr"
    image_penalty: NonNegativeFloat = 1e-4
    adversary: NonNegativeFloat = 1.0
    epsilon: NonNegativeFloat = 0.05


def _visual_features(profile: Profile, settings: VisualSettings) -> list[str]:
    wants_tags = settings.form == "deepstyle" and not profile.has_categories
    return image_feature(profile, settings) + (profile.named(kind="tags")[:1] if wants_tags else [])


A_CATEGORY = Need(
    "[items] category or a tags feature",
    lambda profile, settings: settings.form != "deepstyle" or profile.has_categories or profile.named(kind="tags"),
)


AN_ID_TERM = Need("a term besides the image", lambda _, settings: settings.form != "dvbpr")


def _visual_preset(form: str, about: str, space: Space) -> Method[VisualSettings]:
    return Method(
        form,
        VisualSettings,
        fit_in("visual"),
        {"form": form},
        needs=[AN_IMAGE, A_CATEGORY],
        readings=[]
        if form == "dvbpr"
        else [Variant("debiased", "corrected", [AN_ID_TERM], "ranking without the image")],
        features=_visual_features,
        space={**GRADIENT_SPACE, "image_penalty": LogRange(1e-6, 1e-2), **space},
        fair_views=FAIR_TO_CLICK_BIAS,
        about=about,
    )


class CausalRecSettings(ImageSettings):
    """`strength` is λ2: when None it is 0.8, or chosen on validation if there is a view that is fair to it.

    BPR on products of probabilities is bounded; `loss = "log"` takes it on their logarithms.
    """

    strength: NonNegativeFloat | None = None
    loss: Literal["paper", "log"] = "paper"


METHODS = [
    _visual_preset("vbpr", "matrix factorisation that also reads the image", {}),
    _visual_preset("deepstyle", "a model of the style of an image, apart from its category", {}),
    _visual_preset(
        "amr",
        "a model of images that is trained to withstand small changes to them",
        {"epsilon": LogRange(0.01, 0.5), "adversary": LogRange(0.1, 2)},
    ),
    _visual_preset("dvbpr", "a model that goes by the image alone", {}),
    Method(
        "causalrec",
        CausalRecSettings,
        fit_in("causalrec"),
        role="causal",
        needs=[AN_IMAGE],
        controls=lambda _: ["vbpr"],
        readings=[
            Variant("te", "uncorrected", about="with the pull of the image left in"),
            Variant("nie", "variant", about="ranking as if all images drew the eye alike"),
        ],
        features=image_feature,
        space={**GRADIENT_SPACE, "row_penalty": LogRange(1e-4, 1e-1), "loss": ["paper", "log"]},
        bias="clicks drawn by a pretty picture",
        fair_views=FAIR_TO_CLICK_BIAS,
        version=2,
        about="a causal model that takes out the pull of a pretty image",
    ),
]
