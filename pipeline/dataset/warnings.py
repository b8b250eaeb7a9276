"""What a user should know about their data and its split before they trust a result."""

from collections.abc import Iterator

from data_contracts.names import Parts, Views
from pipeline.config.profile import Profile
from pipeline.config.study import Study
from pipeline.splits.showings import replayable
from pipeline.splits.split import Split


def data_warnings(study: Study, split: Split, profile: Profile) -> list[str]:
    tables, test = split.log, split.record.part(Parts.TEST)
    warnings = list(tables.record.warnings)
    if 2 * test.cold_users > test.users:
        warnings.append(
            f"{test.cold_users:,} of the {test.users:,} test users have no training clicks, "
            "so the headline metrics cover a minority of them."
        )
    sources = study.log.all_sources
    for key, count in (("engaged", profile.engaged), ("like", profile.likes)):
        if not count and any(getattr(source, key) for source in sources):
            warnings.append(f"No training row meets the `{key}` condition.")
    asked = {
        Views.SLATE: any(source.slate for source in sources),
        Views.RANDOMISED: study.randomised_log,
        Views.POST_CLICK: study.evaluation.post_click,
    }
    for view in asked:
        if asked[view] and view not in split.record.views:
            warnings.append(f"The `{view}` view is empty in validation or in test, so it cannot be the objective.")
    if study.has_propensities and not replayable(study):
        warnings.append(
            f"The {study.holdout} hold-out parts showings from their clicks, so there is no `off_policy` view. "
            'Set holdout = "time" or "backtest" under [split].'
        )
    if split.record.bought_likes:
        warnings.append(
            "Certain items get many likes from users who did not engage with them, as a campaign would cause. So the "
            '`post_click` view judges by engagement. To judge by likes, set post_click = "like" under [evaluation].'
        )
    return [*warnings, *_of_time(study, split)]


def _of_time(study: Study, split: Split) -> Iterator[str]:
    record, backtest = split.record, 'holdout = "backtest" under [split]'
    if study.holdout == "random" and split.log.record.timed:
        yield (
            "The log has times but is split at random, so models train on clicks later than those they are tested on. "
            f"For a live feed, set {backtest}."
        )
    if 2 * record.test.clicks_on_new_items > record.test.clicks:
        share = f"{record.test.clicks_on_new_items / record.test.clicks:.0%} of the test clicks are on items with no"
        yield (
            f"{share} clicks before their period. Shorten [split] period, and refresh that often."
            if split.refreshes
            else f"{share} training clicks, which a model that is never refreshed cannot learn. Set {backtest}."
        )
    if record.boundaries and record.clicks_after_boundaries:
        yield (
            f"The backtest ends at {record.boundaries[-1]}. The {record.clicks_after_boundaries:,} later clicks are "
            "too few for a period, and only the refit uses them."
        )
