"""The baselines that train nothing: they count clicks, or compare features."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from pipeline.config.durations import Duration
from pipeline.config.method_settings import MethodSettings
from pipeline.config.profile import Profile
from pipeline.methods.method import A_FEATURE, AN_ORDER, DEEPEST, TIMES, Method, Need, fit_in
from pipeline.scoring.names import KEPT


class TrendingSettings(MethodSettings):
    """`half_life` is chosen on validation when it is not set."""

    half_life: Duration = ""


class CtrSettings(MethodSettings):
    """`prior` is m. It is chosen on validation when it is None."""

    prior: PositiveFloat | None = None


IMPRESSIONS = Need(
    "rows that were shown and not clicked", lambda profile, settings: settings.signal != "click" or profile.non_clicks
)


def _ctr_bytes(profile: Profile, settings: CtrSettings) -> int:
    return 100 * profile.clicks + 20 * profile.non_clicks * (settings.signal_in(profile) is None)


class RepeatSettings(MethodSettings):
    """Each is chosen on validation when it is None.

    A `half_life` that is a number counts sessions, or without them clicks. `fill_half_life` is that of `trending`.
    """

    half_life: Literal["none"] | PositiveFloat | Duration | None = None
    like_weight: PositiveFloat | None = None
    fill_half_life: Literal["none"] | Duration | None = None


Share = Annotated[float, Field(ge=0, le=1)]


class CovisitSettings(MethodSettings):
    """Each is chosen on validation when it is None. A `window` of 0 is the whole of a user's or a session's clicks."""

    window: Annotated[int, Field(ge=0, le=100)] | None = None
    within: Literal["session", "user"] | None = None
    backward: Share | None = None
    half_life: Literal["none"] | Duration | None = None
    shrinkage: PositiveFloat | None = None
    decay: Share | None = None
    second_hop: NonNegativeFloat | None = None


def _covisit_bytes(profile: Profile, _: CovisitSettings) -> int:
    """The counts of a few periods at once, and the clicks."""
    return 12 * 12 * min(profile.items * KEPT, 20 * profile.clicks) + 200 * (profile.clicks + profile.repeats)


class ContentSettings(MethodSettings):
    """Without `features`, validation chooses between all of them together and each alone."""

    features: tuple[str, ...] = ()


def content_features(profile: Profile, settings: ContentSettings) -> list[str]:
    return list(settings.features) or profile.named()


_baseline = partial(Method, role="baseline", seeded=False)
_ctr = partial(_baseline, settings=CtrSettings, fit=fit_in("ctr"), needs=[IMPRESSIONS], memory=_ctr_bytes)
_content = partial(
    _baseline, settings=ContentSettings, fit=fit_in("content"), needs=[A_FEATURE], features=content_features
)
METHODS = [
    Method("random", MethodSettings, fit_in("chance"), role="chance", seeded=False, about="items in random order"),
    _baseline("popularity", MethodSettings, fit_in("popularity"), about="the most popular items, for everyone"),
    _baseline("trending", TrendingSettings, fit_in("trending"), needs=[TIMES], about="what has been popular lately"),
    _ctr("ctr", about="the items that are most often clicked when shown"),
    _ctr("ctr-deep", preset=DEEPEST, about="the items whose clicks most often go on to a like or an engagement"),
    _baseline("repeat", RepeatSettings, fit_in("repeat"), needs=[AN_ORDER], about="what the user has had before"),
    _baseline(
        "covisit",
        CovisitSettings,
        fit_in("covisit"),
        needs=[AN_ORDER],
        memory=_covisit_bytes,
        about="what others chose along with the user's latest items",
    ),
    _content("content", about="items whose features are like those of the user's items"),
    _content("content-deep", preset=DEEPEST, about="items whose features are like those of what the user liked"),
]
