"""Intervals and paired comparisons over users, and over seeds when there are several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

ALPHA = 0.05


class Sample(NamedTuple):
    """One metric: each user's value averaged over the seeds, and each seed's averaged over the users."""

    users: NDArray[np.float64]
    seeds: NDArray[np.float64]


class Estimate(NamedTuple):
    """A mean with its interval, and the two-sided p-value of its being 0. One user gives no interval."""

    mean: float
    low: float | None
    high: float | None
    p: float


def estimate(sample: Sample, alpha: float = ALPHA) -> Estimate:
    """Student's t. Users and seeds are independent sources of error, joined by Welch and Satterthwaite's rule."""
    mean = float(sample.users.mean())
    if len(sample.users) < 2:
        return Estimate(mean, None, None, 1.0)
    sources = [(float(values.var(ddof=1)) / len(values), len(values) - 1) for values in sample if len(values) > 1]
    variance = sum(part for part, _ in sources)
    if variance < 1e-30:
        # All users agree, so the sign test is all there is.
        return Estimate(mean, mean, mean, 0.5 ** (len(sample.users) - 1) if abs(mean) > 1e-12 else 1.0)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in sources)
    error = math.sqrt(variance)
    reach = float(stdtrit(freedom, 1 - alpha / 2)) * error
    return Estimate(mean, mean - reach, mean + reach, float(2 * stdtr(freedom, -abs(mean) / error)))


def paired_difference(first: Sample, second: Sample, alpha: float = ALPHA) -> Estimate:
    """`first` less `second`, on the same users in the same order. Its interval leaves out 0 only if p < `alpha`."""
    gap = estimate(Sample(first.users - second.users, first.seeds - second.seeds), alpha)
    # A few users who all agree show no spread, and are still too few for the sign test.
    return gap._replace(low=None, high=None) if gap.low == gap.high and gap.mean and gap.p >= alpha else gap


def joint_differences(pairs: Sequence[tuple[Sample, Sample]]) -> list[Estimate]:
    """Paired differences with Holm's adjusted p-values, and intervals that leave out 0 exactly when those are under 5%.

    The intervals are at the level of the step at which Holm's rule stopped.
    """
    adjusted = holm([paired_difference(*pair).p for pair in pairs])
    alpha = ALPHA / max(1, sum(p >= ALPHA for p in adjusted))
    return [paired_difference(*pair, alpha)._replace(p=p) for pair, p in zip(pairs, adjusted, strict=True)]


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, which hold the chance of any false finding among them to the level tested."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
