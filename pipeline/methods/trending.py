"""The most clicked items of late, for everyone. On a live feed this is the list to beat.

score_i = log(1 + Σ 2^(−age / half_life)), over the users who clicked i, by the age of their latest click
"""

from pipeline.config.durations import microseconds
from pipeline.methods.declarations.counts import TrendingSettings
from pipeline.scoring.rules.counts import Trending
from pipeline.training import MAIN, Fit, FitContext, TrainingData

# The longest come first, so that they win a tie.
HALF_LIVES = ("3650d", "365d", "90d", "30d", "10d", "3d", "1d", "8h", "3h", "1h", "30m", "15m", "5m")


def trending(data: TrainingData, half_life: str) -> Trending:
    assert data.time is not None
    return Trending.of(data.item, data.time, data.items, microseconds(half_life))


def best_half_life(data: TrainingData, context: FitContext) -> str:
    """That of `trending`, for a method that leans on it. It is "none" if validation cannot say."""
    if data.time is None or not context.by_time:
        return "none"
    return context.best((each, trending(data, each)) for each in HALF_LIVES)[0]


def in_microseconds(half_life: str) -> int | None:
    return None if half_life in ("none", "") else microseconds(half_life)


def fit(data: TrainingData, settings: TrendingSettings, context: FitContext) -> Fit:
    options = [settings.half_life] if settings.half_life else HALF_LIVES
    half_life, scorer = context.best((each, trending(data, each)) for each in options)
    return Fit({MAIN: scorer}, {"half_life": half_life})
