"""The versions that refreshes register: what each is made from."""

from dataclasses import dataclass

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.records import incumbent
from flows.mlflow.registration import Candidate
from flows.mlflow.registry import ALIAS, Registry
from flows.mlflow.retries import retried
from flows.mlflow.steering import Steering
from flows.mlflow.tags import DATA_TAG, FINGERPRINT_TAG, RECIPE_TAG, REFRESH_TAG, origin_of
from pipeline.config.errors import InputError
from pipeline.dataset.snapshot import Snapshot
from pipeline.experiments.design import ARMS
from pipeline.fitting.recipe import Incumbent
from pipeline.health.check import Health
from pipeline.selection.refresh import RefreshRecord
from pipeline.storage.digests import digest_of
from pipeline.storage.workspace import Stage


@dataclass(frozen=True)
class Lineage:
    """The `current` version of some `aliases`, and the one that a run `trained` it as. At first they are the same."""

    aliases: tuple[str, ...]
    current: ModelVersion
    trained: ModelVersion
    record: Incumbent


@retried
def lineages_of(registry: Registry) -> list[Lineage]:
    """The champion's, and those of an experiment's arms. Raises unless a refresh can start from each."""
    if incumbent(registry) is None:
        raise InputError(f"'{registry.name}' has no champion to refresh. Run its study first.")
    steering, holders = Steering.of(registry), dict[int, list[str]]()
    for alias in filter(steering.aliases.get, (ALIAS, *(ARMS if steering.experiment else ()))):
        holders.setdefault(steering.aliases[alias], []).append(alias)
    return [lineage_of(registry, registry.version(number), *aliases) for number, aliases in holders.items()]


def lineage_of(registry: Registry, current: ModelVersion, *aliases: str) -> Lineage:
    if DATA_TAG not in current.tags:
        raise InputError(
            f"The {aliases[0]} of '{registry.name}' was stored by an earlier recause, "
            "and needs a new run before it can be refreshed."
        )
    if (trained := registry.find(origin_of(current))) is None:
        raise InputError(
            f"Version {origin_of(current)} of '{registry.name}', which the {aliases[0]} was trained as, is deleted. "
            "Run the study."
        )
    return Lineage(aliases, current, trained, Incumbent.model_validate_json(current.tags[RECIPE_TAG]))


def refreshed_candidate(lineage: Lineage, today: Snapshot, health: Health, model: Stage[RefreshRecord]) -> Candidate:
    trained, data = lineage.trained, today.tables.record.data
    inherited = {key: tag for key, tag in trained.tags.items() if key == "report" or key.startswith("before_refit/")}
    description = (
        f"Version {trained.version}, refreshed to {data.clicks:,} clicks of {data.users:,} users. "
        f"It was not trained on {model.record.new_users:,} of its users and {model.record.new_items:,} of its items."
    )
    fingerprint = digest_of([trained.tags[FINGERPRINT_TAG], model.digest()])
    record, tags = lineage.record.but(clicks=data.clicks), inherited | {REFRESH_TAG: str(trained.version)}
    reason = f"a refresh of version {trained.version}"
    return Candidate(
        model, fingerprint, record, tags, description, reason, health.hold, health, today.tables, lineage.aliases
    )
