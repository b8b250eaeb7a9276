"""Each item's rate of success, for everyone. Unlike popularity, it does not reward an item for being shown often.

    score_i = (positives_i + m·mean rate) / (trials_i + m)

Under the click the trials are impressions, and under a deeper signal they are clicks. A user counts once for an item.
"""

from pydantic import PositiveFloat

from pipeline.config.profile import Profile
from pipeline.methods.method import Method, Need
from pipeline.scoring.rules.counts import ClickRate
from pipeline.training import MAIN, Fit, FitContext, MethodSettings, TrainingData

PRIORS = (10.0, 1.0, 3.0, 30.0, 100.0)


class CtrSettings(MethodSettings):
    """`prior` is m. It is chosen on validation when it is None."""

    prior: PositiveFloat | None = None


def fit(data: TrainingData, settings: CtrSettings, context: FitContext) -> Fit:
    non_clicks = data.non_clicks.values.bincount(minlength=data.items)
    priors = [settings.prior] if settings.prior else PRIORS
    prior, scorer = context.best((m, ClickRate.of(data.popularity, non_clicks, m)) for m in priors)
    return Fit({MAIN: scorer}, {"prior": prior})


IMPRESSIONS = Need(
    "rows that were shown and not clicked", lambda profile, settings: settings.signal != "click" or profile.non_clicks
)


def _bytes(profile: Profile, settings: CtrSettings) -> int:
    return 100 * profile.clicks + 20 * profile.non_clicks * (settings.signal_in(profile) is None)


METHODS = [
    Method(name, CtrSettings, fit, preset, role="baseline", needs=[IMPRESSIONS], seeded=False, memory=_bytes)
    for name, preset in (("ctr", {}), ("ctr-deep", {"signal": "deepest"}))
]
