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


def measurable_days(
    days: Sequence[Day], since: date, limits: HealthLimits
) -> Iterator[tuple[Day, list[Day], list[Day]]]:
    """Each day from `since` on that can be judged, the days before it, and those of them with enough users."""
    for number, day in enumerate(days):
        earlier = list(days[max(0, number - limits.days) : number])
        busy = [each for each in earlier if each.users >= limits.min_users]
        if day.day >= since and len(busy) >= max(_FEWEST_DAYS, len(earlier) / 2):
            yield day, earlier, busy


def daily_findings(days: Sequence[Day], since: date, limits: HealthLimits) -> Iterator[tuple[date, Finding]]:
    """What is odd about each day from `since` on."""
    for day, earlier, busy in measurable_days(days, since, limits):
        where = f"on {day.day}", "on the days before"
        found = [*_volume(day, earlier, day is days[-1], limits), *_missing_before(day, earlier)]
        found += fault_rises(day, median(each.rows for each in busy), busy, where, limits)
        if day.users >= limits.min_users:
            found += _rates(day, busy, where, limits)
        yield from ((day.day, each) for each in found)


def _rates(day: Day, earlier: list[Day], where: tuple[str, str], limits: HealthLimits) -> Iterator[Finding]:
    for name, rate in rates_of(day).items():
        before = [rates_of(each)[name] for each in earlier]
        yield from rate_change(
            name, rate, before, where, limits, max(1, min(_dispersion(before), rate.whole / day.users))
        )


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
