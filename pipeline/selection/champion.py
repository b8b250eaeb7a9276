"""Choosing the champion: on validation, with one look at test to confirm that a challenger beats the incumbent."""

from collections.abc import Mapping
from dataclasses import dataclass

from data_contracts.names import Views
from pipeline.config.study import Study
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.recipe import Incumbent
from pipeline.metrics.statistics import ALPHA, paired_difference
from pipeline.selection.guard import guard_metric, natural_floor
from pipeline.selection.leaderboard import Leaderboard


@dataclass(frozen=True)
class Pick:
    """`best` leads on validation under the guard. `barred` would have led without it."""

    best: str
    barred: str | None
    incumbent_keeps_guard: bool


@dataclass(frozen=True)
class Choice:
    """`winner` is refitted and registered. With a `hold`, which says why, the alias does not move to it."""

    pick: Pick
    winner: str
    reason: str
    hold: str | None


def pick_on_validation(study: Study, dataset: Dataset, leaderboard: Leaderboard) -> Pick:
    """The best model on validation. Ties go to the incumbent, and then to the method listed first."""
    eligible = [each for each in leaderboard.validation.values() if each.model.eligible]
    floor, metric = natural_floor(study, dataset, eligible), guard_metric(dataset)
    ordered = sorted(eligible, key=lambda each: (-each.objective(dataset), each.model.name != leaderboard.incumbent))
    guarded = [each.model.name for each in ordered if not metric or each.value(Views.NATURAL, metric) >= floor]
    leader = ordered[0].model.name
    return Pick(guarded[0], None if leader == guarded[0] else leader, leaderboard.incumbent in guarded)


def decide(
    study: Study,
    dataset: Dataset,
    leaderboard: Leaderboard,
    pick: Pick,
    test: Mapping[str, Evaluation],
    incumbent: Incumbent | None,
) -> Choice:
    if incumbent is None:
        return Choice(pick, pick.best, "first version", None)
    winner, objective = pick.best, dataset.objective
    if leaderboard.incumbent is None:
        reason = f"the champion's recipe ({incumbent.recipe.name}) cannot be trained any more"
    elif pick.best == leaderboard.incumbent:
        reason = "the champion's recipe is still the best on validation"
    elif not pick.incumbent_keeps_guard:
        reason = f"the champion's recipe ({leaderboard.incumbent}) no longer keeps the natural guard"
    else:
        gap = paired_difference(
            *(test[name].sample(objective.view, objective.metric) for name in (pick.best, leaderboard.incumbent))
        )
        clearly = gap.mean > 0 and gap.p < ALPHA
        winner = pick.best if clearly else leaderboard.incumbent
        reason = (
            f"the challenger {pick.best} is {'' if clearly else 'not '}clearly better than the champion's recipe "
            f"({leaderboard.incumbent}) on test: {gap.mean:+.4f} in {objective}, p = {gap.p:.2g}"
        )
    return Choice(pick, winner, reason, _hold(study, dataset, leaderboard.validation[winner], incumbent))


def shrinkage(study: Study, clicks: int, incumbent: Incumbent) -> str | None:
    """Why a model of this many clicks must not take the champion's place, if it must not."""
    limit = study.promotion.max_shrink
    if clicks >= (1 - limit) * incumbent.clicks:
        return None
    return f"the data shrank from {incumbent.clicks:,} clicks to {clicks:,}, by more than max_shrink = {limit}"


def _hold(study: Study, dataset: Dataset, winner: Evaluation, incumbent: Incumbent) -> str | None:
    value, limits = winner.objective(dataset), study.promotion
    if reason := shrinkage(study, dataset.log.record.data.clicks, incumbent):
        return reason
    if incumbent.objective == str(dataset.objective) and value < (1 - limits.max_drop) * incumbent.value:
        return (
            f"{dataset.objective} on validation dropped from {incumbent.value:.4f} to {value:.4f}, "
            f"by more than max_drop = {limits.max_drop}"
        )
    return None
