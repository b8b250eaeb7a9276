"""What a new model would have got per impression, from a log with propensities (Li et al., KDD 2018).

A logged row has an item a, shown at its position with propensity μ, and a reward r. With w = 1 / μ where the new
model would have put a there, and 0 elsewhere:

    IPS = mean w·r        SNIPS = Σ w·r / Σ w        DR = mean [ r̂(model's own item) + w·(r − r̂(a)) ]

Each is a ratio of sums over users. It is returned as one value per user, whose mean is the estimate and whose spread
gives its error by the delta method, so the usual intervals and paired comparisons apply.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Rows = NDArray[np.int64]

# With fewer, an estimate is too skewed for its interval to hold.
FEWEST_REWARDS = 20
FEWEST_USERS = 30
MOST_UNSUPPORTED = 0.05
_FOLDS = 5
_PRIOR_REWARDS = 2.0


class Support(NamedTuple):
    """How far a log covers a model's lists.

    `effective_rows` is (Σ w)² / Σ w². `missing` is 1 − mean w, which estimates the share of the model's impressions
    that the log could not have shown, with the standard `error`. Far below 0, the propensities are too small.
    """

    effective_rows: float
    missing: float
    error: float
    users: int

    def can_tell(self, rate: float) -> bool:
        """Whether a reward can be estimated, if the log has it at this rate. The model's own rewards play no part."""
        is_covered = abs(self.missing) <= MOST_UNSUPPORTED + 2.5 * self.error
        return is_covered and self.users >= FEWEST_USERS and self.effective_rows * min(rate, 1 - rate) >= FEWEST_REWARDS


class Estimates(NamedTuple):
    """A value per user for each estimator, for the logged policy, and for the relative `change` from that to `dr`."""

    dr: Floats
    ips: Floats
    snips: Floats
    logged: Floats
    change: Floats


def support(users: Rows, weights: Floats) -> Support:
    """`users` numbers each row's user from 0. Without user ids, each row is a user."""
    mean = _ratio(np.bincount(users, weights), np.bincount(users))
    effective = weights.sum() ** 2 / (weights**2).sum() if weights.any() else 0.0
    return Support(float(effective), 1 - float(mean.mean()), float(mean.std() / np.sqrt(len(mean))), len(mean))


def estimates(users: Rows, weights: Floats, rewards: Floats, guess_shown: Floats, guess_own: Floats) -> Estimates:
    """The guesses are r̂ of each row's item, and of the item that the model would have put there."""
    impressions, gained = np.bincount(users), np.bincount(users, weights * rewards)
    dr = _ratio(np.bincount(users, guess_own + weights * (rewards - guess_shown)), impressions)
    logged, snips = _ratio(np.bincount(users, rewards), impressions), _ratio(gained, np.bincount(users, weights))
    return Estimates(dr, _ratio(gained, impressions), snips, logged, _ratio(dr, logged) - 1)


def guessed_rewards(users: Rows, positions: Rows, rewards: Floats, shown: Rows, own: Rows) -> tuple[Floats, Floats]:
    """r̂ of the shown items and of the model's own: a rate for the position times a factor for the item.

    It is fitted on other users' rows. An item below 0 is unknown if it was shown, and an empty position if it is the
    model's own.
    """
    guess_shown, guess_own = np.zeros(len(users)), np.zeros(len(users))
    items = int(max(shown.max(), own.max())) + 2
    for fold in range(_FOLDS):
        asked = users % _FOLDS == fold
        fitted = (~asked).astype(float)
        rates = np.bincount(positions, fitted * rewards) / np.bincount(positions, fitted).clip(min=1)
        got, due = (np.bincount(shown + 1, fitted * each, items) for each in (rewards, rates[positions]))
        factors = (got + _PRIOR_REWARDS) / (due + _PRIOR_REWARDS)
        for guess, item in ((guess_shown, shown), (guess_own, own)):
            guess[asked] = (rates[positions[asked]] * factors[item[asked] + 1]).clip(max=1)
    return guess_shown, guess_own * (own >= 0)


def _ratio(above: NDArray[np.number], below: NDArray[np.number]) -> Floats:
    """Σ above / Σ below, linearised over users. NaN if there is nothing to divide by."""
    if not below.any():
        return np.full(len(below), np.nan)
    ratio = above.sum() / below.sum()
    return ratio + (above - ratio * below) / below.mean()
