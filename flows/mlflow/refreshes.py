"""The versions that refreshes register: what each is made from."""

from dataclasses import dataclass

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.records import REFRESH_TAG, incumbent
from flows.mlflow.registration import DATA_TAG, FINGERPRINT_TAG, Candidate
from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from pipeline.config.errors import InputError
from pipeline.dataset.snapshot import Snapshot
from pipeline.fitting.recipe import Incumbent
from pipeline.health.check import Health
from pipeline.selection.refresh import RefreshRecord
from pipeline.storage.digests import digest_of
from pipeline.storage.workspace import Stage


@dataclass(frozen=True)
class Lineage:
    """The `champion`, and the version that a run `trained` it as. They are the same until its first refresh."""

    champion: ModelVersion
    trained: ModelVersion
    record: Incumbent


@retried
def lineage_of(registry: Registry) -> Lineage:
    """Raises unless there is a champion that a refresh can start from."""
    champion, record = registry.champion(), incumbent(registry)
    if champion is None or record is None:
        raise InputError(f"'{registry.name}' has no champion to refresh. Run its study first.")
    if DATA_TAG not in champion.tags:
        raise InputError(
            f"The champion of '{registry.name}' was stored by an earlier recause, "
            "and needs a new run before it can be refreshed."
        )
    number = champion.tags.get(REFRESH_TAG, str(champion.version))
    trained = next((each for each in registry.versions() if str(each.version) == number), None)
    if trained is None:
        raise InputError(
            f"Version {number} of '{registry.name}', which the champion was trained as, is deleted. Run the study."
        )
    return Lineage(champion, trained, record)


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
    return Candidate(model, fingerprint, record, tags, description, reason, health.hold, health.history, today.tables)
