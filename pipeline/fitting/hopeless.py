"""Giving up a fit that is so far behind that it can neither lead nor add to the leaders."""

from collections.abc import Sequence

from data_contracts import Views
from pipeline.dataset.assembly import Dataset
from pipeline.fitting.criterion import criterion_of
from pipeline.fitting.spec import MethodSpec

# Of the leader's figure, after `patience` epochs. Fits that went on to matter had over twice this by then.
SHARE_OF_THE_LEADER = 0.1


def can_be_hopeless(dataset: Dataset, spec: MethodSpec) -> bool:
    """Only a large log has time to save, and only where chance is near 0 does a share of the leader mean anything."""
    objective = dataset.objective
    is_comparable = objective.view not in Views.WITH_CANDIDATES and criterion_of(dataset, spec).objective == objective
    return dataset.profile.large and is_comparable and not spec.fixed


def owed_equal_effort(specs: Sequence[MethodSpec], given_up: set[str]) -> list[MethodSpec]:
    """Those that must be finished after all, since a causal method or a control that they are compared with was."""
    groups = [
        {each.method.name, *each.method.controls(each.settings)} for each in specs if each.method.role == "causal"
    ]
    finished = {each.method.name for each in specs if each.label not in given_up}
    for _ in groups:
        finished = finished.union(*(group for group in groups if group & finished))
    return [each for each in specs if each.label in given_up and each.method.name in finished]
