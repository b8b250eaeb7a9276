"""Choosing the champion: on validation, with one read of test to confirm that a challenger beats the incumbent."""

import math
from dataclasses import dataclass

from data_contracts import Views
from pipeline.config.errors import InputError
from pipeline.config.study import Study
from pipeline.config.wording import figure
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.results import TestResults
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.recipe import Incumbent
from pipeline.metrics.statistics import ALPHA, paired_difference
from pipeline.selection.guard import Guard
from pipeline.selection.leaderboard import Leaderboard
from pipeline.selection.reads import TestReads, sampled_rows
from pipeline.storage.digests import digest_of


@dataclass(frozen=True)
class Pick:
    """`best` is the choice on validation. `barred` would have led without the guard.

    `unproven` leads with more components than `best`, but not by more than luck could give.
    """

    best: str
    unproven: str | None
    barred: str | None
    incumbent_keeps_guard: bool


@dataclass(frozen=True)
class Choice:
    """`winner` is refitted and registered. With a `hold`, which says why, the alias does not move to it.

    `reads` counts the reads of the test rows, with this run's if it took one.
    """

    pick: Pick
    winner: str
    reason: str
    hold: str | None
    reads: TestReads


def pick_on_validation(dataset: Dataset, leaderboard: Leaderboard) -> Pick:
    """The model with fewest components that the best on validation does not clearly beat.

    An incumbent that leads stays. Ties go to it, and then to the method listed first.
    """
    everyone = list(leaderboard.validation.values())
    eligible = [each for each in everyone if each.model.eligible] or everyone
    if dataset.objective.view == Views.OFF_POLICY:
        eligible = [each for each in eligible if each.find(Views.OFF_POLICY, dataset.objective.metric)]
        if not eligible:
            raise InputError(
                f"The log cannot tell what any model would get on {dataset.objective}: too little was explored, or for "
                "too short a time. Set another `objective`, and the report will say how much exploration it takes."
            )
    ordered = sorted(eligible, key=lambda each: (-each.objective(dataset), each.model.name != leaderboard.incumbent))
    guarded = {each.model.name for each in filter(Guard.among(dataset, eligible).passes, everyone)}
    passing = [each for each in ordered if each.model.name in guarded]
    leader, measure = passing[0], (dataset.objective.view, dataset.objective.metric)

    def is_as_good(rival: Evaluation) -> bool:
        return paired_difference(leader.sample(*measure), rival.sample(*measure)).p >= ALPHA

    sizes = sorted({each.model.size for each in passing if each.model.size < leader.model.size})
    simpler = (next(each for each in passing if each.model.size == size) for size in sizes)
    best = leader if leader.model.name == leaderboard.incumbent else next(filter(is_as_good, simpler), leader)
    unproven = None if best is leader else leader.model.name
    barred = None if leader is ordered[0] else ordered[0].model.name
    return Pick(best.model.name, unproven, barred, leaderboard.incumbent in guarded)


def decide(
    study: Study, results: TestResults, leaderboard: Leaderboard, incumbent: Incumbent | None, reads: TestReads
) -> Choice:
    """The pick on validation wins, unless it fails to beat the incumbent on test."""
    dataset, pick = results.dataset, pick_on_validation(results.dataset, leaderboard)
    if incumbent is None:
        return Choice(pick, pick.best, "first version", None, reads)
    winner, objective = pick.best, dataset.objective
    measure = objective.view, objective.metric
    if leaderboard.incumbent is None:
        reason = f"the champion's recipe ({incumbent.recipe.name}) cannot be trained any more"
    elif pick.best == leaderboard.incumbent:
        reason = "the champion's recipe is still the best on validation"
    elif dataset.guard and not pick.incumbent_keeps_guard:
        reason = f"the champion's recipe ({leaderboard.incumbent}) no longer keeps the {dataset.guard.on.view} guard"
    elif not all(results.test[name].find(*measure) for name in (pick.best, leaderboard.incumbent)):
        winner = leaderboard.incumbent
        reason = f"the log cannot tell the challenger {pick.best} from the champion's recipe on {objective}"
    else:
        both = results.test[pick.best], results.test[leaderboard.incumbent]
        reads = reads.after(digest_of([[each.stage.digest() for each in both], str(objective)]), sampled_rows(dataset))
        gap = paired_difference(both[0].sample(*measure), both[1].sample(*measure))
        clearly = gap.mean > 0 and gap.p < reads.alpha
        winner = pick.best if clearly else leaderboard.incumbent
        reason = (
            f"the challenger {pick.best} is {'' if clearly else 'not '}clearly better than the champion's recipe "
            f"({leaderboard.incumbent}) on test: {figure(gap.mean, sign='+')} in {objective}, p = {gap.p:.2g}"
        )
        if reads.number > 1:
            reason += f", where read {reads.number} of these test rows needs p under {reads.alpha:.2g}"
    if leaderboard.incumbent not in (None, winner) and (why := _tests_forbid(study, results, winner, incumbent)):
        winner, reason = str(leaderboard.incumbent), why
    return Choice(pick, winner, reason, _hold(study, dataset, leaderboard, winner, incumbent), reads)


def _tests_forbid(study: Study, results: TestResults, challenger: str, incumbent: Incumbent) -> str | None:
    """Why past A/B tests keep the champion's recipe, if they do. Under mode = "test", a new challenger gets its own."""
    kind, is_testing = results.test[challenger].model.recipe.kind, study.promotion.mode == "test"
    if kind in (incumbent.tested_against if is_testing else incumbent.beat):
        return f"an A/B test has already set {challenger} against the champion's recipe, which stays"
    if incumbent.beat and not is_testing and results.dataset.objective.view != Views.RANDOMISED:
        return (
            f"the champion's recipe won an A/B test, and {challenger} leads it only on logged views. "
            'With mode = "test" under [promotion], it would be tested too'
        )
    return None


def _hold(study: Study, dataset: Dataset, leaderboard: Leaderboard, winner: str, incumbent: Incumbent) -> str | None:
    if dataset.health and dataset.health.hold:
        return dataset.health.hold
    if leaderboard.incumbent_failure:
        failed = f"the champion's recipe ({incumbent.recipe.name}) failed to train"
        return f"{failed}, so nothing could be compared with it: {leaderboard.incumbent_failure}"
    objective, limit = dataset.objective, study.promotion.max_drop
    result = leaderboard.validation[winner].find(objective.view, objective.metric)
    if result is None or incumbent.objective != str(objective):
        return None
    # Chance has an AUC of a half, so a share of the whole figure would let a model fall all the way to it.
    floor = 0.5 if objective.metric == "auc" else 0.0
    drop = incumbent.value - result["value"]
    noise = math.sqrt(2) * ((result["high"] or result["value"]) - result["value"])
    if drop > max(limit * (incumbent.value - floor), noise):
        dropped = f"{objective} on validation dropped from {figure(incumbent.value)} to {figure(result['value'])}"
        return f"{dropped}, by more than max_drop = {limit}"
    return None
