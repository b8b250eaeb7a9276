"""The measures that the checks of a day and of the whole log share."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.config.findings import Finding
from pipeline.config.study import HealthLimits
from pipeline.config.wording import per_cent
from pipeline.health.counts import RowCounts

# A change must be this many standard errors, so that a few rows raise nothing.
STANDARD_ERRORS = 4
_NEARLY_NONE = 0.1


class Share(NamedTuple):
    part: float
    whole: float

    @property
    def value(self) -> float:
        return self.part / self.whole if self.whole else 0.0


def graded(kind: str, clause: str, change: float, limit: float) -> Iterator[Finding]:
    """A warning if the change is over half its limit, and a severe finding if it is over the limit."""
    if change > limit / 2:
        yield Finding.of(kind, clause, change > limit)


def log_ratio(larger: float, smaller: float) -> float:
    return 0.0 if larger <= smaller else math.log(larger / smaller) if smaller > 0 else math.inf


def rates_of(counts: RowCounts) -> dict[str, Share]:
    return {
        "the click rate": Share(counts.clicks, counts.rows),
        "the share of clicks that are engaged": Share(counts.engaged, counts.clicks),
        "the like rate": Share(counts.likes, counts.clicks),
    }


def rate_change(
    name: str, now: Share, earlier: Sequence[Share], where: tuple[str, str], limits: HealthLimits, dispersion: float = 1
) -> Iterator[Finding]:
    """A rate, or its complement, against the nearest earlier one. `where` names the two in a sentence.

    `dispersion` is how many rows vary as one, since a user's rows are not independent.
    """
    values = [each.value for each in earlier if each.whole]
    if not values or not now.whole:
        return
    nearest = min(max(now.value, min(values)), max(values))
    # A rate that has always been near 1 may still miss a few rows by chance.
    error = math.sqrt(dispersion * nearest * max(1 - nearest, _NEARLY_NONE) / now.whole)
    if error and abs(now.value - nearest) > STANDARD_ERRORS * error:
        low, high = sorted((now.value, nearest))
        change = max(log_ratio(high, low), log_ratio(1 - nearest, 1 - now.value) if 1 - nearest > _NEARLY_NONE else 0)
        bound = "at least" if now.value < nearest else "at most"
        clause = f"{name} is {per_cent(now.value)} {where[0]}, and was {bound} {per_cent(nearest)} {where[1]}"
        yield from graded(name, clause, change, math.log(limits.max_change))


def fault_rises(
    now: RowCounts, rows: float, earlier: Sequence[RowCounts], where: tuple[str, str], limits: HealthLimits
) -> Iterator[Finding]:
    """The kinds of row that a sound log has few of. A rise is counted against `rows`, so a short day raises little."""
    kinds = {
        "of_busiest_user": "belong to one user",
        "unlisted": "have an item that is not in the item file",
        "rounded": "have an id spelled as a rounded number, such as 2.38E+18 or 42.0,",
    }
    for kind, words in kinds.items():
        before, share = max(getattr(each, kind) / each.rows for each in earlier), getattr(now, kind) / now.rows
        clause = f"{per_cent(share)} of the rows {where[0]} {words} against at most {per_cent(before)} {where[1]}"
        # Where some ids are always spelled so, their share varies by more than the small limit on it.
        usual, limit = (3 * before, limits.max_rounded_ids) if kind == "rounded" else (before, limits.max_share_rise)
        yield from graded(kind, clause, (share - usual) * now.rows / max(rows, now.rows), limit)
