"""What a run found, in plain sentences."""

from collections.abc import Iterator
from typing import NamedTuple

from data_contracts.names import Parts, Views
from pipeline.evaluation.comparisons import Comparison
from pipeline.evaluation.stage import cutoffs
from pipeline.metrics.statistics import Estimate, paired_difference
from pipeline.selection.guard import guard_metric
from pipeline.selection.outcome import Outcome
from pipeline.storage.job import Job

_VERBS = {"better": "is better than", "worse": "is worse than", "no clear difference": "shows no clear difference from"}


class Trade(NamedTuple):
    """The champion against the best plain baseline, on one view."""

    view: str
    metric: str
    champion: float
    baseline: float
    gap: Estimate


def headline_metrics(job: Job, outcome: Outcome) -> dict[str, str]:
    """The one metric by which each test view is shown, the objective's view first."""
    objective = outcome.dataset.objective
    ks, main_k = cutoffs(job, outcome.dataset)
    usual: dict[str, str] = {
        Views.SLATE: f"ndcg@{10 if 10 in ks else main_k}",
        Views.RANDOMISED: f"ndcg@{5 if 5 in ks else main_k}",
        Views.TRUTH: f"true_like@{max(ks)}",
    }
    catalogue = f"ndcg@{max(ks)}" if objective.view in usual else objective.metric
    return {objective.view: objective.metric} | {
        view: usual.get(view, catalogue) for view in outcome.dataset.views(Parts.TEST) if view != objective.view
    }


def trades(job: Job, outcome: Outcome) -> list[Trade]:
    if outcome.baseline in (None, outcome.choice.winner):
        return []
    pair = outcome.test[outcome.choice.winner], outcome.test[str(outcome.baseline)]
    return [
        Trade(
            view,
            metric,
            pair[0].value(view, metric),
            pair[1].value(view, metric),
            paired_difference(*(each.sample(view, metric) for each in pair)),
        )
        for view, metric in headline_metrics(job, outcome).items()
    ]


def verdict(job: Job, outcome: Outcome) -> list[str]:
    return [*_champion(job, outcome), *_methods(outcome), *_limits(job, outcome)]


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) or "none"


def _champion(job: Job, outcome: Outcome) -> Iterator[str]:
    winner, choice, objective = outcome.winner, outcome.choice, outcome.dataset.objective
    made_of = f" ({winner.formula()})" if winner.formula() != winner.name else ""
    value = outcome.test[winner.name].objective(outcome.dataset)
    yield (
        f"The champion is {winner.name}{made_of}, chosen on validation by {objective}. On test it reaches {value:.4f}."
    )
    if outcome.leaderboard.incumbent not in (None, choice.pick.best):
        yield f"{choice.reason[0].upper()}{choice.reason[1:]}."
    if choice.hold:
        yield f"It is not promoted, because {choice.hold}."
    if all(component.spec.method.role == "baseline" for component in winner.components):
        plain = "blend of plain baselines" if len(winner.components) > 1 else "plain baseline"
        yield f"A {plain} wins on this data, so that is what ships."
    if found := trades(job, outcome):
        gains = [trade.view for trade in found if trade.gap.low is not None and trade.gap.low > 0]
        losses = [trade.view for trade in found if trade.gap.high is not None and trade.gap.high < 0]
        overall = next(each for each in outcome.comparisons if (each.method, each.kind) == (winner.name, "baseline"))
        yield (
            f"On the objective it {_VERBS[overall.outcome]} the best plain baseline, {outcome.baseline}. "
            f"Taking each view alone, with no correction for making many comparisons, it gains on {_listed(gains)}. "
            f"It gives up ground on {_listed(losses)}."
        )
    if choice.pick.barred:
        yield (
            f"The natural guard decided this: {choice.pick.barred} leads on {objective}, but keeps under "
            f"{job.study.evaluation.min_natural_share:.0%} of the best model's score on natural."
        )
    elif guard_metric(outcome.dataset):
        yield "The natural guard barred no leader" + (
            ", though the blend's weights were chosen under it." if winner.role == "blend" else "."
        )
    if metric := headline_metrics(job, outcome).get(Views.TRUTH):
        values = {name: each.value(Views.TRUTH, metric) for name, each in outcome.test.items()}
        place = 1 + sum(other > values[winner.name] for other in values.values())
        yield (
            f"On the simulator's truth, which played no part in the choice, it takes place {place} of {len(values)} "
            f"with {values[winner.name]:.3f}."
        )


def _methods(outcome: Outcome) -> Iterator[str]:
    judged: dict[str, list[Comparison]] = {}
    for each in outcome.comparisons:
        if each.p is not None and outcome.test[each.method].model.role in ("causal", "corrected"):
            judged.setdefault(each.method, []).append(each)
    roles = {"control": "its control", "baseline": "the best plain baseline", "uncorrected": "its uncorrected variant"}
    for method, comparisons in judged.items():
        rivals: dict[str, dict[str, list[str]]] = {}
        for each in comparisons:
            rivals.setdefault(_VERBS[each.outcome], {}).setdefault(each.against, []).append(roles[each.kind])
        standings = (
            f"{verb} {_listed([f'{rival} ({_listed(why)})' for rival, why in named.items()])}"
            for verb, named in rivals.items()
        )
        yield f"{method} {'; it '.join(standings)}."


def _limits(job: Job, outcome: Outcome) -> Iterator[str]:
    if blind := [f"{each.method} against {each.against}" for each in outcome.comparisons if each.p is None]:
        yield (
            f"Logged data cannot judge {', '.join(blind)}: the log carries the very bias that these corrections "
            "remove, so it favours the uncorrected variant. A small randomised log can. Show a few hundred users about "
            "ten items each, picked uniformly at random, record what they like, and name that file under "
            "[randomised_log]."
        )
    seeds = job.study.evaluation.seeds
    if seeds == 1:
        yield "With one seed, all this holds for these fits. Set [evaluation] seeds to count the spread between fits."
    else:
        yield f"The intervals and comparisons count the spread between users and between {seeds} seeds."
