"""The ranker: boosted trees on counted features, which a few of the trained methods then join as in a blend.

A trained method's score is a fair feature only after its training rows, so the trees cannot learn from it.
"""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation
from pipeline.fitting.plan import WITHOUT_CAUSAL, RankerSettings
from pipeline.fitting.trained import Component, Role, TrainedModel, fit_component
from pipeline.selection.blend import combinable, search_weights
from pipeline.selection.guard import Guard
from pipeline.storage.job import Job

_SHORTLIST = 3


def learn_rankers(
    job: Job, dataset: Dataset, label: str, settings: RankerSettings, eligible: Sequence[Evaluation]
) -> list[TrainedModel]:
    """The ranker, and if it had causal methods to choose from, the same without them."""
    trees, guard = fit_component(job, dataset, settings.of_trees(label)), Guard.among(dataset.for_fitting, eligible)
    ordered = sorted(eligible, key=lambda each: -each.objective(guard.dataset))
    causal = [each for each in ordered if each.model.components[0].spec.method.role == "causal"]
    others = [each for each in ordered if each not in causal]

    def ranker(name: str, role: Role, shortlist: Sequence[Evaluation]) -> TrainedModel:
        models = [each.model for each in shortlist]
        joining = combinable([each.model for each in eligible], models) if models and settings.members else []
        return weigh_ranker(job, name, role, [trees, *joining], settings.members, guard)

    for_guard = [guard.leader] if guard.leader else []
    whole = ranker(label, "ranker", [*others[:_SHORTLIST], *causal[:2], *for_guard])
    if not causal:
        return [whole]
    name = f"{label}-{WITHOUT_CAUSAL}"
    if not any(each.spec.method.role == "causal" for each in whole.ever_weighted):
        return [whole, replace(whole, name=name, role="ablation")]
    return [whole, ranker(name, "ablation", [*others[:_SHORTLIST], *(each for each in for_guard if each in others)])]


def weigh_ranker(
    job: Job, name: str, role: Role, components: Sequence[Component], most: int, guard: Guard
) -> TrainedModel:
    """The first of the components is the trees, and at `most` so many of the others join them."""
    plain = [replace(each, weight=1.0) for each in components]
    return search_weights(job, name, plain, most + 1, guard, around_trees=True).model(name, role, plain)
