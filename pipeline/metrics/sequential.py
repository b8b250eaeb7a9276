"""An A/B test that may be read at any time.

The estimate is the logarithm of the ratio of the arms' means per user, after regressing out what was known of each
user beforehand (CUPED; Deng et al., 2013). Its interval is a normal-mixture confidence sequence (Robbins, 1970;
Waudby-Smith et al., 2024): with standard error s, a prior spread τ of the effect and r = τ² / s², it reaches

    s · √((1 + 1 / r) · (log(1 + r) − 2 log α))

to each side. One τ is blunt for effects far from it, so α is shared between a small τ and a large one, and the
narrower interval counts. It never reaches less than 3.2 s. Users' sums keep growing while a test runs, which
the proofs do not cover, so the error rate is shown by simulation.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import chdtrc

from pipeline.metrics.statistics import ALPHA

Floats = NDArray[np.float64]

# With fewer in an arm, its mean is too far from normal.
FEWEST_USERS, FEWEST_ACTIVE = 100, 25
SIZES_ALPHA = 0.001
_EFFECT_SPREADS = (0.05, 0.4)
_POWERFUL = 0.841621


class Lift(NamedTuple):
    """Each arm's adjusted mean, and the relative `change` with its interval. `error` is that of the log ratio."""

    control: float
    challenger: float
    change: float | None = None
    low: float | None = None
    high: float | None = None
    error: float | None = None


def lift(outcomes: Floats, is_challenger: NDArray[np.bool_], covariates: Floats) -> Lift:
    """From a row for each user. The `covariates` must not depend on the arm."""
    arms = ~is_challenger, is_challenger
    plain = [float(outcomes[arm].mean()) if arm.any() else 0.0 for arm in arms]
    if any(arm.sum() < FEWEST_USERS or np.count_nonzero(outcomes[arm]) < FEWEST_ACTIVE for arm in arms):
        return Lift(plain[0], plain[1])
    centred = covariates - covariates.mean(0)
    slopes = np.linalg.lstsq(np.column_stack([centred, *arms]), outcomes)[0][:-2]
    adjusted = outcomes - centred @ slopes
    adjusted = adjusted if all(adjusted[arm].mean() > 0 for arm in arms) else outcomes
    control, challenger = (float(adjusted[arm].mean()) for arm in arms)
    # The part that was regressed out still moves both means alike, which their ratio feels only if they differ.
    weights = np.where(is_challenger, 1 / (challenger * is_challenger.sum()), -1 / (control * arms[0].sum()))
    own = sum(float(adjusted[arm].var(ddof=1) * (weights[arm] ** 2).sum()) for arm in arms)
    own += float((outcomes - adjusted).var()) / len(outcomes) * (1 / challenger - 1 / control) ** 2
    # A small arm that has missed the few heavy users looks both low and steady. The pooled variance does not.
    within = adjusted - np.where(is_challenger, challenger, control)
    pooled = float(within.var(ddof=2) / outcomes.mean() ** 2) * sum(1 / int(arm.sum()) for arm in arms)
    error, ratio = math.sqrt(max(own, pooled, 1e-12)), challenger / control
    spread = math.exp(min(reach(error), 50))
    return Lift(control, challenger, ratio - 1, ratio / spread - 1, ratio * spread - 1, error)


def reach(error: float) -> float:
    """How far the interval runs to each side of an estimate with this standard error."""
    ratios, alpha = ((spread / error) ** 2 for spread in _EFFECT_SPREADS), ALPHA / len(_EFFECT_SPREADS)
    return error * min(math.sqrt((1 + 1 / ratio) * (math.log1p(ratio) - 2 * math.log(alpha))) for ratio in ratios)


def error_to_find(change: float) -> float:
    """The standard error at which a true change of this share is found four times in five."""
    effect = max(abs(math.log1p(max(change, -0.99))), 1e-6)
    return float(brentq(lambda error: reach(error) + _POWERFUL * error - effect, effect * 1e-3, effect))


def sizes_p(control: int, challenger: int, share: float) -> float:
    """The chance of arms at least this far from the challenger's `share`, by a χ² test."""
    users = control + challenger
    return float(chdtrc(1, (challenger - share * users) ** 2 / (users * share * (1 - share)))) if users else 1.0
