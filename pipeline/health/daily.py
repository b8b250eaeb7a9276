"""The newest days of a log, each against the days before it."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from statistics import fmean, median

from pipeline.config.findings import Finding
from pipeline.config.study import HealthLimits
from pipeline.health.counts import Day
from pipeline.health.rates import Share, fault_rises, rate_change, rates_of

_DAY, _WEEK = timedelta(days=1), timedelta(days=7)
_FEWEST_DAYS = 2
_SATURDAY = 5


def split_off_future(days: Sequence[Day], today: date) -> tuple[list[Day], list[Finding]]:
    """The days that are believed, and what to say of those in the future. Tomorrow may be today in the log's zone.

    A stray time is severe, since windows, ages and trends count back from the newest event. A log that runs on into
    the future without a break has only a wrong clock.
    """
    future = [day for day in days if day.day > today + _DAY]
    if not future:
        return list(days), []
    clause = f"{sum(day.rows for day in future):,} of the rows are dated in the future, up to {future[-1].day}"
    dates = {day.day for day in days}
    stray = next((day.day for day in future if day.day - _DAY not in dates and day is not days[0]), None)
    if stray is None:
        return list(days), [Finding.of("future", clause)]
    findings = [Finding.of("future", clause, True, f"future {day.day}") for day in future if day.day >= stray]
    return [day for day in days if day.day < stray], findings


def daily_findings(days: Sequence[Day], since: date, limits: HealthLimits) -> Iterator[tuple[date, Finding]]:
    """What is odd about each day from `since` on. A day with few users is no measure for the others."""
    for number, day in enumerate(days):
        earlier = days[max(0, number - limits.days) : number]
        busy = [each for each in earlier if each.users >= limits.min_users]
        if day.day < since or len(busy) < max(_FEWEST_DAYS, len(earlier) / 2):
            continue
        where = f"on {day.day}", "on the days before"
        found = [*_volume(day, earlier, day is days[-1], limits), *_missing_before(day, earlier)]
        found += fault_rises(day, median(each.rows for each in busy), busy, where, limits)
        if day.users >= limits.min_users:
            found += _rates(day, busy, days[0], where, limits)
        yield from ((day.day, each._replace(key=f"{each.kind} {day.day}")) for each in found)


def _rates(day: Day, earlier: list[Day], first: Day, where: tuple[str, str], limits: HealthLimits) -> Iterator[Finding]:
    rows_per_user = day.rows / day.users
    for name, rate in rates_of(day).items():
        before = [rates_of(each)[name] for each in earlier]
        yield from rate_change(
            name, rate, before, where, limits, max(1, min(_dispersion(before), rate.whole / day.users))
        )
    for kind in ("users", "items"):
        # Nobody is known on a log's first day, and a rise in those known is no fault.
        later = (each for each in (day, *earlier) if each is not first)
        now, *before = (Share(getattr(each, f"of_known_{kind}"), each.rows) for each in later)
        if before and now.value < min(each.value for each in before):
            yield from rate_change(f"the share of rows with known {kind}", now, before, where, limits, rows_per_user)


def _dispersion(shares: Sequence[Share]) -> float:
    """How many times more a rate varies from day to day than it would if rows were independent."""
    pooled = Share(*map(sum, zip(*shares, strict=True))).value
    spread = fmean(each.whole * (each.value - pooled) ** 2 for each in shares)
    return spread / (pooled * (1 - pooled)) if 0 < pooled < 1 else 1


def _volume(day: Day, earlier: Sequence[Day], is_newest: bool, limits: HealthLimits) -> Iterator[Finding]:
    """Never severe: a day that was lost cannot be brought back, and the days after it are no worse for that."""
    rows, *before = (each.rows_by_then if is_newest else each.rows for each in (day, *earlier))
    said = f"{day.day} has {rows:,} rows, and the days before had {min(before):,} to {max(before):,}"
    clause = said + (" by the same time of day" if is_newest else "")
    is_low = min(before) > max(limits.max_change * rows, limits.min_users) and not _may_be_quiet(day.day, earlier)
    if is_low or day.rows > limits.max_change * max(each.rows for each in earlier):
        yield Finding.of("rows", clause)


def _missing_before(day: Day, earlier: Sequence[Day]) -> Iterator[Finding]:
    dates, last = {each.day for each in earlier}, earlier[-1].day
    gap = [last + number * _DAY for number in range(1, (day.day - last).days)]
    closed = (
        _may_be_quiet(each, earlier) or (each - _WEEK > earlier[0].day and each - _WEEK not in dates) for each in gap
    )
    if not all(closed):
        when = f"on {gap[0]}" if len(gap) == 1 else f"from {gap[0]} to {gap[-1]}"
        yield Finding.of("missing days", f"the log has no rows {when}")


def _may_be_quiet(day: date, earlier: Sequence[Day]) -> bool:
    """Whether it is a weekend of which the log has not shown one yet."""
    return day.weekday() >= _SATURDAY and day - _WEEK < earlier[0].day
