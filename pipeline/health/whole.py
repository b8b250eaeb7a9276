"""The whole log and its catalogue, against what recent champions saw."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from statistics import median

from pipeline.config.findings import Finding
from pipeline.config.study import HealthLimits, Study
from pipeline.config.wording import per_cent
from pipeline.health.history import DataHistory, Vitals
from pipeline.health.rates import Share, fault_rises, graded, log_ratio, rate_change, rates_of
from pipeline.health.rolling import still_covered

_WHERE = "in the log", "for recent champions"
_STALE = timedelta(days=3)
# The added rows may all be a few users', and it is not known whose.
_ROWS_AS_ONE = 3
_MAY_BE_MISSING = {
    "missing": ("feature", "items"),
    "users_lacking": ("attribute", "users"),
    "clicks_lacking": ("context column", "newest clicks"),
}


def size_findings(study: Study, now: Vitals, recent: Sequence[Vitals]) -> Iterator[Finding]:
    """Clicks count against the most that any recent champion had, so that small losses cannot add up unseen."""
    limits, shrink = study.health, study.promotion.max_shrink
    most = max(recent, key=lambda then: then.clicks * still_covered(then, now, "clicks"))
    loss = 1 - now.clicks / max(most.clicks * still_covered(most, now, "clicks"), 1)
    clause = f"the data shrank from {most.clicks:,} clicks to {now.clicks:,}"
    yield from graded("clicks", clause + f", by more than max_shrink = {shrink}" * (loss > shrink), loss, shrink)
    if still_covered(recent[-1], now) < 1:
        clause = f"the data shrank from {recent[-1].clicks:,} clicks to {now.clicks:,}"
        # The last champions may have had a surge that has now left the window.
        yield from _fall("clicks", clause, min(then.clicks for then in recent), now.clicks, limits)

    available = median(then.available * (1 if then.has_item_file else still_covered(then, now)) for then in recent)
    clause = f"{now.available:,} items are available, and recent champions had about {available:,.0f}"
    yield from graded("items", clause, log_ratio(available, now.available), log_ratio(1, 1 - limits.max_item_loss))
    servable = min(then.servable for then in recent)
    clause = f"{now.servable:,} items can be served, and recent champions had at least {servable:,}"
    yield from _fall("items", clause, servable, now.servable, limits)

    for field, (what, whose) in _MAY_BE_MISSING.items():
        for name, share in getattr(now, field).items():
            before = min(getattr(then, field).get(name, share) for then in recent)
            clause = f"the {what} '{name}' is missing for {per_cent(share)} of the {whose}, up from {per_cent(before)}"
            found = graded(f"{what} {name}", clause, share - before, limits.max_share_rise)
            is_crowd = whose == "users" and _rise_without_newcomers(name, now, recent) <= limits.max_share_rise
            yield from (each._replace(severe=each.severe and not is_crowd) for each in found)


def _rise_without_newcomers(attribute: str, now: Vitals, recent: Sequence[Vitals]) -> float:
    """Of the share of users who lack an attribute. More users who lack it take nothing from those who have it."""
    share = now.users_lacking[attribute]
    having = ((1 - share) * now.users / min(now.users, then.users or now.users) for then in recent)
    return max(1 - has - then.users_lacking.get(attribute, share) for has, then in zip(having, recent, strict=True))


def row_findings(now: Vitals, recent: Sequence[Vitals], limits: HealthLimits) -> Iterator[Finding]:
    """Only for champions whose study gave clicks and likes the same meaning."""
    counts, earlier = now.counts, [then.counts for then in recent if then.counts]
    if counts is None or not earlier:
        return
    for name, rate in rates_of(counts).items():
        before = [rates_of(each)[name] for each in earlier]
        yield from rate_change(name, rate, before, _WHERE, limits)
        # Without days to tell them by, the newest rows are those that the champion did not have.
        added = Share(rate.part - before[-1].part, rate.whole - before[-1].whole)
        if (not now.span or now.span == recent[-1].span) and 0 <= added.part <= added.whole:
            where = "in the rows added since the champion", "before"
            changes = rate_change(name, added, before, where, limits, _ROWS_AS_ONE)
            yield from (each._replace(severe=False) for each in changes)
    if now.has_item_file != recent[-1].has_item_file:
        counts = counts.model_copy(update={"unlisted": 0})
    yield from fault_rises(counts, counts.rows, earlier, _WHERE, limits)


def time_findings(now: Vitals, champion: Vitals) -> Iterator[Finding]:
    if not (now.span and now.checked and champion.span and champion.checked):
        return
    last, champions_last = now.span[1].date(), champion.span[1].date()
    clause = f"the log ends on {last}, and the champion's went on to {champions_last}"
    if last < champions_last:
        yield Finding.of("last day", clause, (champions_last - last).days > 1)
    elif now.checked.date() - last > _STALE >= champion.checked.date() - champions_last:
        yield Finding.of("last day", f"the log has had no new rows since {last}")


def id_findings(
    hashes: Mapping[str, set[int]], past: DataHistory, now: Vitals, limits: HealthLimits
) -> Iterator[Finding]:
    """Whether the champion's users and items are still there, as they are not when ids come to be spelled anew."""
    for kind, sample in past.samples.items():
        kept = len(hashes[kind].intersection(sample)) / len(sample)
        clause = f"about {per_cent(1 - kept)} of the champion's {kind} are no longer in the data"
        expected = still_covered(past.recent[-1], now, kind)
        if expected * len(sample) >= limits.min_users:
            yield from _fall(f"ids of {kind}", clause, expected, kept, limits)


def _fall(kind: str, clause: str, before: float, now: float, limits: HealthLimits) -> Iterator[Finding]:
    """For what swings widely in a sound log: nothing up to `max_change`, and severe beyond it."""
    if before > limits.max_change * now:
        yield Finding.of(kind, clause, severe=True)
