"""Whether the known users and items have stopped coming, as they seem to from the hour when ids are spelled anew."""

import math
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from statistics import median_low

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts import Col
from pipeline.config.findings import Finding
from pipeline.config.study import HealthLimits
from pipeline.health.counts import Day
from pipeline.health.daily import measurable_days
from pipeline.health.rates import Share, log_ratio, rate_change

# For each day, a row for each of its hours: all rows, the known ones, those by then, and users done for the day.
_Hourly = dict[date, NDArray[np.int64]]
_WEEK = timedelta(days=7)


def known_findings(
    days: Sequence[Day], hours: pl.DataFrame, since: date, limits: HealthLimits
) -> Iterator[tuple[date, Finding]]:
    """For each day from `since` on, the clearest fall that lasts from one of its hours to its end."""
    unchecked = [day.day for day in days if day.day < since][-limits.days :]
    measured = list(measurable_days(days, min(unchecked, default=since), limits))
    if not measured:
        return
    hours = hours.filter(pl.col(Col.TIME).dt.date() >= measured[0][1][0].day)
    for kind in ("users", "items"):
        # Nobody is known on a log's first day, and the day on which ids change is another first day.
        counts, first = _hourly(hours, kind), days[0].day
        for day, _, busy in measured:
            earlier = [each.day for each in busy if each.day > first]
            # Few are known early in a log or a window, so the older days would hide a fall.
            falls = _falls(kind, counts, day, earlier[len(earlier) // 2 :], day is days[-1], limits)
            if worst := max(falls, key=lambda fall: (fall[0].severe, fall[1]), default=None):
                first = day.day if worst[0].severe else first
                if day.day >= since:
                    yield day.day, worst[0]


def _hourly(hours: pl.DataFrame, kind: str) -> _Hourly:
    columns, time = ("rows", f"of_known_{kind}", "rows_by_then", "done_for_the_day"), pl.col(Col.TIME)
    counts: _Hourly = {}
    for day, hour, *row in hours.select(time.dt.date().alias(Col.DAY), time.dt.hour(), *columns).iter_rows():
        counts.setdefault(day, np.zeros((24, len(columns)), np.int64))[hour] = row
    return counts


def _falls(
    kind: str, counts: _Hourly, day: Day, earlier: list[date], is_newest: bool, limits: HealthLimits
) -> Iterator[tuple[Finding, float]]:
    """Each with how clear it is. The known rows must fall as a share and in number, so a surge of newcomers is none."""
    name, limit = f"the share of rows with known {kind}", math.log(limits.max_change)
    end = day.last.hour + 1 if is_newest else 24
    for start in range(end):
        rows, known, _, users = counts[day.day][start:end].sum(axis=0).tolist()
        then = {each: counts[each][start:end].sum(axis=0).tolist() for each in earlier}
        then = {each: sums for each, sums in then.items() if sums[0]}
        if users < limits.min_users or not then:
            return
        # An earlier surge had few known rows among its own, and would hide a fall today.
        most = math.sqrt(limits.max_change) * median_low(sums[0] for sums in then.values())
        now, before = Share(known, rows), [Share(part, whole) for whole, part, *_ in then.values() if whole <= most]
        numbers = {
            each: part * (by_then / whole if is_newest else 1) for each, (whole, part, by_then, _) in then.items()
        }
        usual = min(median_low(numbers.values()), numbers.get(day.day - _WEEK, math.inf))
        drop, fall = min(each.value for each in before) - now.value, log_ratio(usual, known)
        if drop <= 0 or fall <= limit / 2:
            continue
        where = f"on {day.day}" + f" from {start:02}:00" * bool(start), "on the days before"
        for found in rate_change(name, now, before, where, limits, rows / users):
            # Of so many parts of a day, one may well be half way to the limit by chance.
            if (severe := found.severe and fall > limit) or not start:
                yield found._replace(severe=severe), rows * drop**2
