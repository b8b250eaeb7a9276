"""Each item's rate of success, for everyone. Unlike popularity, it does not reward an item for being shown often.

    score_i = (positives_i + m·mean rate) / (trials_i + m)

Under the click the trials are impressions, and under a deeper signal they are clicks. A user counts once for an item.
"""

from pipeline.methods.declarations.counts import CtrSettings
from pipeline.scoring.rules.counts import ClickRate
from pipeline.training import MAIN, Fit, FitContext, TrainingData

PRIORS = (10.0, 1.0, 3.0, 30.0, 100.0)


def fit(data: TrainingData, settings: CtrSettings, context: FitContext) -> Fit:
    non_clicks = data.non_clicks.values.bincount(minlength=data.items)
    priors = [settings.prior] if settings.prior else PRIORS
    prior, scorer = context.best((m, ClickRate.of(data.popularity, non_clicks, m)) for m in priors)
    return Fit({MAIN: scorer}, {"prior": prior})
