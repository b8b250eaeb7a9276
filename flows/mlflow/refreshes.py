"""The trained models that a refresh starts from."""

from typing import NamedTuple

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.records import require_ours
from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.serving_state import read_state
from flows.promotion.state import Version
from pipeline.config.errors import InputError


class Lineage(NamedTuple):
    """The `current` version of an `alias`, and the one that a run `trained` it as. At first they are the same."""

    alias: str
    current: Version
    trained: ModelVersion


@retried
def lineages_of(registry: Registry) -> list[Lineage]:
    """Return the champion's, and then those of an experiment's other arms. Raises unless each can be refreshed."""
    state = read_state(registry)
    if state.champion is None:
        raise InputError(f"'{registry.name}' has no champion to refresh. Run its study first.")
    lineages: dict[int, Lineage] = {}
    for alias, current in state.live_aliases.items():
        if current.origin not in lineages:
            lineages[current.origin] = Lineage(alias, current, _trained_as(registry, alias, current))
    return list(lineages.values())


def _trained_as(registry: Registry, alias: str, current: Version) -> ModelVersion:
    trained = registry.find(current.origin)
    if trained is None:
        raise InputError(
            f"Version {current.origin} of '{registry.name}', which the {alias} was trained as, is deleted. "
            "Run the study."
        )
    require_ours(trained)
    if not current.data:
        raise InputError(
            f"The {alias} of '{registry.name}' was stored by an earlier recause, "
            "and needs a new run before it can be refreshed."
        )
    return trained
