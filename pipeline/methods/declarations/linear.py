"""The baselines that solve least squares: the forms of EASE, and iALS."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from pipeline.config.durations import Duration
from pipeline.config.method_settings import MethodSettings, Width
from pipeline.config.profile import Profile
from pipeline.methods.method import DEEPEST, LogRange, Method, Need, Substitute, fit_in


class EaseSettings(MethodSettings):
    """`ridge` is λ and `rescale` is a. Each is chosen on validation when it is None.

    `half_life` weighs the training clicks by their age. "auto" chooses it on validation under a hold-out by time.
    """

    ridge: PositiveFloat | None = None
    rescale: NonNegativeFloat | None = None
    half_life: Literal["auto", "none"] | Duration = "auto"


def ease_bytes(items: int) -> int:
    """The Gram matrix, its factor and inverse, and the best and the latest weights."""
    return 5 * 4 * items**2


TIMES_FOR_A_HALF_LIFE = Need(
    "`time` under [log] for its `half_life`",
    lambda profile, settings: profile.timed or settings.half_life in ("auto", "none", ""),
)


class SparseEaseSettings(EaseSettings):
    """Each item is regressed on this many `neighbours`."""

    neighbours: Annotated[int, Field(ge=1, le=2048)] = 128


def sparse_ease_bytes(profile: Profile, settings: SparseEaseSettings) -> int:
    return 128 * profile.items * settings.neighbours + 100 * profile.clicks


class IalsSettings(MethodSettings):
    """`unobserved_weight` is α0. `ridge` is λ, and is chosen on validation when it is None."""

    dim: Width = 128
    epochs: PositiveInt = 12
    unobserved_weight: PositiveFloat = 0.1
    ridge: PositiveFloat | None = None


def _ials_bytes(profile: Profile, settings: IalsSettings) -> int:
    """The tables, the best ridge's, and the fold-in's copies of them; and the clicks."""
    return 4 * 5 * (profile.users + profile.items) * settings.dim + 100 * profile.clicks


def _ease(form: str, preset: Mapping[str, Any], about: str) -> list[Method[Any]]:
    """A form of EASE, and the sparse one that takes its place in a large catalogue."""
    method = partial(Method, preset=preset, role="baseline", needs=[TIMES_FOR_A_HALF_LIFE], seeded=False)
    sparse = f"ease-sparse{form}"
    return [
        method(
            f"ease{form}",
            EaseSettings,
            fit_in("ease"),
            memory=lambda profile, _: ease_bytes(profile.items),
            # Its time grows with the cube of the items.
            substitute=Substitute(sparse, above_items=20_000),
            about=about,
        ),
        method(
            sparse,
            SparseEaseSettings,
            fit_in("ease_sparse"),
            memory=sparse_ease_bytes,
            version=2,
            about=f"{about}, for a large catalogue",
        ),
    ]


METHODS = [
    *_ease("", {"rescale": 0.0}, "a linear model of which items go with the user's"),
    *_ease("-rescaled", {}, "a linear model of which items go with the user's, with popular ones held back"),
    *_ease("-deep", DEEPEST, "a linear model of which items go with those that the user liked"),
    Method(
        "ials",
        IalsSettings,
        fit_in("ials"),
        role="baseline",
        space={"unobserved_weight": LogRange(0.01, 1)},
        memory=_ials_bytes,
        about="matrix factorisation by least squares",
    ),
]
