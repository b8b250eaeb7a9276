"""The blend: a weighted sum of a few methods' standardised scores, less a popularity penalty, chosen on validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.plan import BlendSettings
from pipeline.fitting.trained import Component, TrainedModel
from pipeline.metrics.validator import Validator
from pipeline.scoring.wrappers import log_popularity
from pipeline.selection.guard import guard_metric, natural_floor
from pipeline.storage.job import Job
from pipeline.storage.workspace import Facts

SHORTLIST = 5
WEIGHTS = (0.25, 0.5, 1.0, 2.0)
PENALTIES = (0.0, 0.2, 0.4, 0.7, 1.0, 1.5)

Weights = tuple[float, ...]


def choose_blend(
    job: Job, dataset: Dataset, label: str, settings: BlendSettings, measured: Sequence[Evaluation]
) -> TrainedModel:
    eligible = [each for each in measured if each.model.eligible]
    metric = guard_metric(dataset)
    floor = natural_floor(job.study, dataset, eligible)
    leader = max(eligible, key=lambda each: each.value("natural", metric)) if metric else None
    members = _shortlist(dataset, eligible, leader)

    def build(_: Path) -> Facts:
        device = job.device
        scorers = [
            *(member.scorer(0, device) for member in members),
            log_popularity(tensors.click_counts(dataset, device)[1]),
        ]
        seen, objective = tensors.seen_items(dataset, device), tensors.objective_validator(dataset, device)
        guard = Validator(tensors.load_views(dataset, "validation", device)["natural"], metric) if metric else None
        # A judge may see a sample of the users, so the floor is restated on that sample.
        sample_floor = (
            job.study.evaluation.min_natural_share * guard(leader.model.scorer(dataset, device))
            if guard and leader
            else 0
        )

        def merits(options: list[Weights]) -> list[tuple[float, float]]:
            naturals = guard.blends(scorers, seen, options) if guard else [0.0] * len(options)
            values = objective.blends(scorers, seen, options)
            return [(min(0.0, natural - sample_floor), value) for natural, value in zip(naturals, values, strict=True)]

        return {"weights": _search(len(members), settings.members, merits)}

    inputs = [
        [TrainedModel("", "blend", tuple(members)).inputs(dataset), leader and leader.model.inputs(dataset)],
        [tensors.view_inputs(dataset, "validation"), str(dataset.objective), floor, settings],
    ]
    *weights, penalty = job.workspace.stage(f"blend:{label}", build, version=1, inputs=inputs).facts["weights"]
    chosen = tuple(replace(member, weight=weight) for member, weight in zip(members, weights, strict=True) if weight)
    return TrainedModel(label, "blend", chosen, abs(penalty))


def _shortlist(dataset: Dataset, eligible: Sequence[Evaluation], natural_leader: Evaluation | None) -> list[Component]:
    """The best on the objective, and under the guard also the best on `natural`, who can hold a blend above it."""
    ordered = sorted(eligible, key=lambda each: -each.objective(dataset))[:SHORTLIST]
    if natural_leader:
        ordered.append(natural_leader)

    # A member brings its fit without its own penalty, so it goes by the name of a contender that has none.
    def fit_of(each: Evaluation) -> tuple[str, str]:
        return each.model.members[0].fits[0].digest(), each.model.members[0].reading

    by_penalty = sorted(eligible, key=lambda each: each.model.members[0].entry.settings.popularity_penalty == 0)
    plainest = {fit_of(each): each.model.members[0] for each in by_penalty}
    return [plainest[fit] for fit in dict.fromkeys(map(fit_of, ordered))]


def _search(count: int, most: int, merits: Callable[[list[Weights]], list[tuple[float, float]]]) -> Weights:
    """Add one member at a time while that helps. A merit is the shortfall under the guard, then the objective."""
    best: Weights = (0.0,) * (count + 1)
    best_merit = (-float("inf"), 0.0)
    for size in range(min(most, count)):
        options = [
            (*best[:place], weight, *best[place + 1 : -1], -penalty)
            for place in range(count)
            if not best[place]
            for weight in (WEIGHTS if size else (1.0,))
            for penalty in PENALTIES
        ]
        merit, option = max(zip(merits(options), options, strict=True), key=lambda pair: pair[0])
        if merit <= best_merit:
            break
        best, best_merit = option, merit
    return best
