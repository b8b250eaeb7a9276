"""Choosing the champion: on validation, with one look at test to confirm that a challenger beats a sitting one."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.config.study import Study
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.recipe import Incumbent
from pipeline.metrics.statistics import ALPHA, paired_difference
from pipeline.selection.guard import guard_metric, natural_floor
from pipeline.selection.leaderboard import Field


@dataclass(frozen=True)
class Pick:
    """`best` leads on validation under the guard. `barred` would have led without it."""

    best: str
    barred: str | None
    sitting_keeps_guard: bool


@dataclass(frozen=True)
class Choice:
    """`winner` is refitted and registered. With a `hold`, which says why, the alias does not move to it."""

    pick: Pick
    winner: str
    reason: str
    hold: str | None


def pick_on_validation(study: Study, dataset: Dataset, field: Field) -> Pick:
    """Ties go to the sitting champion, and then to the method listed first."""
    eligible = [each for each in field.validation.values() if each.model.eligible]
    floor, metric = natural_floor(study, dataset, eligible), guard_metric(dataset)
    ordered = sorted(eligible, key=lambda each: (-each.objective(dataset), each.model.name != field.sitting))
    guarded = [each.model.name for each in ordered if not metric or each.value("natural", metric) >= floor]
    leader = ordered[0].model.name
    return Pick(guarded[0], None if leader == guarded[0] else leader, field.sitting in guarded)


def decide(
    study: Study, dataset: Dataset, field: Field, pick: Pick, test: Mapping[str, Evaluation], sitting: Incumbent | None
) -> Choice:
    if sitting is None:
        return Choice(pick, pick.best, "first version", None)
    winner, objective = pick.best, dataset.objective
    if field.sitting is None:
        reason = f"the champion's recipe ({sitting.recipe.name}) cannot be trained any more"
    elif pick.best == field.sitting:
        reason = "the champion's recipe is still the best on validation"
    elif not pick.sitting_keeps_guard:
        reason = f"the champion's recipe ({field.sitting}) no longer keeps the natural guard"
    else:
        gap = paired_difference(
            *(test[name].sample(objective.view, objective.metric) for name in (pick.best, field.sitting))
        )
        clearly = gap.mean > 0 and gap.p < ALPHA
        winner = pick.best if clearly else field.sitting
        reason = (
            f"the challenger {pick.best} is {'' if clearly else 'not '}clearly better than the champion's recipe "
            f"({field.sitting}) on test: {gap.mean:+.4f} in {objective}, p = {gap.p:.2g}"
        )
    return Choice(pick, winner, reason, _hold(study, dataset, field.validation[winner], sitting))


def _hold(study: Study, dataset: Dataset, winner: Evaluation, sitting: Incumbent) -> str | None:
    clicks, value, limits = dataset.tables.facts["data"]["clicks"], winner.objective(dataset), study.promotion
    if clicks < (1 - limits.max_shrink) * sitting.clicks:
        return (
            f"the data shrank from {sitting.clicks:,} clicks to {clicks:,}, "
            f"by more than max_shrink = {limits.max_shrink}"
        )
    if sitting.objective == str(dataset.objective) and value < (1 - limits.max_drop) * sitting.value:
        return (
            f"{dataset.objective} on validation dropped from {sitting.value:.4f} to {value:.4f}, "
            f"by more than max_drop = {limits.max_drop}"
        )
    return None
