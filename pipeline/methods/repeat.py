"""A user's own most clicked items of late, and then what is trending. Where people buy again, it is the one to beat.

count_i = Σ weight · 2^(−age / half_life), over the user's own clicks on i
"""

from typing import Any

from pipeline.methods.declarations.counts import RepeatSettings
from pipeline.methods.trending import best_half_life, in_microseconds
from pipeline.scoring.rules.counts import filler
from pipeline.scoring.rules.recent import Repeat
from pipeline.training import MAIN, Fit, FitContext, TrainingData

_IN_TIME = ("none", "365d", "90d", "30d", "7d", "1d", "1h")
_IN_STEPS = ("none", 30.0, 10.0, 3.0, 1.0)


def fit(data: TrainingData, settings: RepeatSettings, context: FitContext) -> Fit:
    timed, of_fill = data.history.timed, settings.fill_half_life or best_half_life(data, context)
    fill_half_life = in_microseconds(of_fill) if timed else None
    fill = filler(data.history, data.items, fill_half_life)

    def scorer_of(half_life: str | float, like_weight: float) -> Repeat:
        if not isinstance(half_life, str):
            return Repeat(fill, half_life, False, like_weight, fill_half_life)
        return Repeat(fill, in_microseconds(half_life) if timed else None, True, like_weight, fill_half_life)

    options: dict[str, Any] = {"like_weight": [1.0, *[4.0, 16.0] * bool(data.profile.likes)]}
    options["half_life"] = _IN_TIME if timed else _IN_STEPS
    chosen, scorer = context.sweep(options, settings, scorer_of)
    return Fit({MAIN: scorer}, chosen | {"fill_half_life": of_fill})
