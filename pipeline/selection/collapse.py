"""Finding the fits that have collapsed. Such a fit says nothing of its method, and wins only if nothing else ran.

There are two signs, both read on validation:

    near chance   on every view of real rows, it has under a fifth of the leader's gain over chance, and is not
                  clearly well above chance itself
    one list      its method is personal, but its lists spread over hardly more items than popularity's do

A method's fair views do not count towards the first, since taking a bias out of noise can score there. But a strong
correction of a sound fit may be near chance on logged rows by design. So where any form of the same fit has learnt
the logged rows, the randomised view counts too.
"""

from collections.abc import Collection, Iterable, Sequence

from data_contracts import Parts, Views
from pipeline.config.wording import figure
from pipeline.dataset.assembly import Dataset
from pipeline.dataset.objectives import usual_objective
from pipeline.evaluation.measurement import Evaluation, Measurement
from pipeline.evaluation.untrained import CHANCE, POPULARITY, measure_floors
from pipeline.metrics.objective import Objective
from pipeline.scoring.rules.linear import ItemScores
from pipeline.storage.workspace import Workspace

_VIEWS = (Views.NATURAL, Views.NEXT, Views.LIKED, Views.BALANCED, Views.SLATE, Views.POST_CLICK, Views.RANDOMISED)
_SHARE_OF_THE_LEADERS_GAIN = 0.2
# A model is well above chance if its interval begins at this multiple of chance's figure.
_WELL_ABOVE_CHANCE = 1.25
# Lists are one list if their breadth, 1 − Gini, is at most this multiple of popularity's.
_HARDLY_BROADER = 1.25
# In a catalogue so small that popularity's lists are broader than this, lists overlap whatever the model.
_MAX_BREADTH_OF_ONE_LIST = 0.3
_MIN_USERS = 30


def find_collapsed(workspace: Workspace, dataset: Dataset, evaluations: Sequence[Evaluation]) -> dict[str, str]:
    """Return each collapsed model's name, with a clause that says how it collapsed.

    Args:
        evaluations: The models on validation. The combiners among them play no part.
    """
    evaluations = [evaluation for evaluation in evaluations if not evaluation.model.is_combined]
    # A method that only counts, or solves in closed form, gives what its formula says and cannot collapse.
    fits = [evaluation for evaluation in evaluations if _can_collapse(evaluation)]
    if not fits:
        return {}
    floors = measure_floors(workspace, dataset, evaluations, Parts.VALIDATION)
    rivals = [*evaluations, floors[POPULARITY]]
    near_chance = _describe_each_if_near_chance(dataset, fits, floors[CHANCE], rivals)

    collapsed = {}
    for fit in fits:
        sign = near_chance[fit.name]
        if sign is None:
            sign = _describe_if_one_list(dataset, fit, floors[POPULARITY])
        if sign is not None:
            collapsed[fit.name] = sign
    return collapsed


def sound_models(evaluations: Iterable[Evaluation], collapsed: Collection[str]) -> list[Evaluation]:
    """Return the eligible models that have not collapsed, or every eligible model if they all have."""
    eligible = [evaluation for evaluation in evaluations if evaluation.model.eligible]
    sound = [evaluation for evaluation in eligible if evaluation.name not in collapsed]
    return sound or eligible


def _can_collapse(evaluation: Evaluation) -> bool:
    model = evaluation.model
    return model.role != "chance" and model.components[0].spec.method.seeded


def _describe_each_if_near_chance(
    dataset: Dataset, fits: Sequence[Evaluation], chance: Measurement, rivals: Sequence[Measurement]
) -> dict[str, str | None]:
    """Return, by each fit's name, the clause that says it is near chance, or None if it is not."""
    clauses = {}
    labels_that_learnt = set()
    for fit in fits:
        spec = fit.model.components[0].spec
        clauses[fit.name] = _describe_if_near_chance(dataset, fit, spec.method.fair_views, chance, rivals)
        if clauses[fit.name] is None:
            labels_that_learnt.add(spec.label)

    # A correction of a fit that has learnt is judged again, now on the randomised view too.
    for fit in fits:
        spec = fit.model.components[0].spec
        if spec.label in labels_that_learnt and Views.RANDOMISED in spec.method.fair_views:
            ignored_views = set(spec.method.fair_views) - {Views.RANDOMISED}
            clauses[fit.name] = _describe_if_near_chance(dataset, fit, ignored_views, chance, rivals)
    return clauses


def _describe_if_near_chance(
    dataset: Dataset,
    fit: Evaluation,
    ignored_views: Collection[str],
    chance: Measurement,
    rivals: Sequence[Measurement],
) -> str | None:
    """Return the clause for a fit that is near chance, or None. It takes a view on which another model does well."""
    clauses = []
    for view in _VIEWS:
        if view in ignored_views or view not in dataset.views(Parts.VALIDATION):
            continue
        measure = _measure_of(dataset, view)
        by_chance = chance.value(view, measure.metric)
        leader = max(rivals, key=lambda rival: rival.value(view, measure.metric))
        value = fit.value(view, measure.metric)
        leaders_value = leader.value(view, measure.metric)

        has_a_fair_share = value - by_chance > _SHARE_OF_THE_LEADERS_GAIN * (leaders_value - by_chance)
        if has_a_fair_share or _is_well_above(fit, measure, by_chance):
            return None
        if _is_well_above(leader, measure, by_chance):
            clauses.append(
                f"it is near chance on {measure}, with {figure(value, 3)} where chance has {figure(by_chance, 3)} and "
                f"{leader.name} {figure(leaders_value, 3)}"
            )
    return clauses[0] if clauses else None


def _measure_of(dataset: Dataset, view: str) -> Objective:
    if view in (Views.SLATE, Views.POST_CLICK):
        return Objective(view, "auc")
    if view == Views.RANDOMISED:
        return usual_objective(dataset.split.record, view)
    return Objective(view, f"ndcg@{max(dataset.measured_ks)}")


def _is_well_above(model: Measurement, measure: Objective, by_chance: float) -> bool:
    result = model.result_for(measure)
    if result is None or result["low"] is None or result["users"] < _MIN_USERS:
        return False
    return result["low"] > _WELL_ABOVE_CHANCE * by_chance


def _describe_if_one_list(dataset: Dataset, fit: Evaluation, popularity: Measurement) -> str | None:
    """Return the clause for a personal fit that gives nearly everyone one list, or None."""
    component = fit.model.components[0]
    k = max(dataset.measured_ks)
    for view in (Views.NEXT, Views.NATURAL, Views.BALANCED):
        gini = fit.find(view, f"gini@{k}")
        if gini is not None and gini["users"] >= _MIN_USERS:
            break
    else:
        return None

    breadth = 1 - gini["value"]
    breadth_of_one_list = 1 - popularity.value(view, f"gini@{k}")
    if breadth_of_one_list > _MAX_BREADTH_OF_ONE_LIST or breadth > _HARDLY_BROADER * breadth_of_one_list:
        return None
    if not component.spec.method.is_personal or isinstance(component.scorer(0, "cpu"), ItemScores):
        return None
    return "it gives nearly everyone the same list"
