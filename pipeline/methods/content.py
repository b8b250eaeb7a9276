"""Items that are like the user's own, by their features. Nothing is trained.

    score_i = Σ over the history's items h and the features f of cos(x_fh − mean x_f, x_fi − mean x_f)

An encoder's vectors all point much the same way, and centring them leaves what tells items apart.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pipeline.config.profile import Profile
from pipeline.methods.method import A_FEATURE, Method
from pipeline.scoring.rules.linear import Dot
from pipeline.scoring.user_vectors import SumOfClicks
from pipeline.training import MAIN, Fit, FitContext, MethodSettings
from pipeline.training.data import Feature, TrainingData


class ContentSettings(MethodSettings):
    """Without `features`, validation chooses between all of them together and each alone."""

    features: tuple[str, ...] = ()


def _features(profile: Profile, settings: ContentSettings) -> list[str]:
    return list(settings.features) or profile.named()


def _centred(feature: Feature) -> Tensor:
    present = feature.present[:, None]
    mean = feature.vectors.sum(0) / present.sum().clamp(min=1)
    # The floor keeps the rounding error of a feature that is the same for every item from growing to length 1.
    return normalize((feature.vectors - mean) * present, eps=1e-3)


def fit(data: TrainingData, settings: ContentSettings, context: FitContext) -> Fit:
    centred = {name: _centred(data.features[name]) for name in _features(data.profile, settings)}

    def scorer(names: tuple[str, ...]) -> Dot:
        vectors = torch.cat([centred[name] for name in names], 1)
        parts = tuple((name, centred[name].shape[1]) for name in names)
        return Dot(SumOfClicks(vectors, normalised=False), vectors, parts)

    options = dict.fromkeys([tuple(centred), *(() if settings.features else ((name,) for name in centred))])
    features, best = context.best((names, scorer(names)) for names in options)
    return Fit({MAIN: best}, {"features": features})


METHODS = [
    Method(name, ContentSettings, fit, preset, role="baseline", needs=[A_FEATURE], features=_features, seeded=False)
    for name, preset in (("content", {}), ("content-deep", {"signal": "deepest"}))
]
