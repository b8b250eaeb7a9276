"""How much of an earlier log a rolling one should still hold."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

from data_contracts import Col
from pipeline.health.history import Vitals

# Stored histories go by these. Each is 1.3 times the last, so no estimate is further off, even beside a surge.
_SHARES = [1.3**-step for step in range(16, 0, -1)]
_SECOND = timedelta(seconds=1)


def ages_of(hours: pl.DataFrame, span: tuple[datetime, datetime] | None) -> dict[str, list[float]]:
    """For the users and for the clicked pairs, how much of the span's end holds each of `_SHARES` of them."""
    if span is None or span[1] - span[0] < _SECOND:
        return {}
    hours = hours.filter(pl.col(Col.TIME) <= span[1]).reverse()
    starts = (span[1] - hours[Col.TIME]).dt.total_seconds().to_numpy()
    edges = (np.stack([starts - 3600, starts], axis=1).ravel() / (span[1] - span[0]).total_seconds()).clip(0, 1)
    ages = {}
    for kind, column in (("users", "last_of_user"), ("clicks", "last_of_pair")):
        if total := hours[column].sum():
            held = np.repeat([0, *hours[column].cum_sum()], 2)[1:-1] / total
            ages[kind] = np.interp(_SHARES, held, edges).round(4).tolist()
    return ages


def still_covered(then: Vitals, now: Vitals, kind: str = "days") -> float:
    """The share of an earlier log's days, users or clicks that should remain. It drops no more days than it gains.

    Whatever has no `ages` is taken to be spread evenly over the days.
    """
    if not (then.span and now.span):
        return 1.0
    moved = min(time - before for time, before in zip(now.span, then.span, strict=True))
    left = min(1.0, max(0.0, 1 - moved / max(then.span[1] - then.span[0], _SECOND)))
    if kind not in then.ages or left in (0, 1):
        return left
    return float(np.interp(left, [0, *then.ages[kind], 1], [0, *_SHARES, 1]))
