"""The last stage of a run or a refresh: a new version, and the alias if it has earned it."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.model_files import load_recommender, verify_model
from flows.mlflow.records import BROKEN_TAG, HISTORY_TAG, RECIPE_TAG
from flows.mlflow.registry import ALIAS, Registry
from flows.mlflow.retries import retried
from flows.mlflow.tracking import Tracker, metric_key
from flows.mlflow.version_files import MODEL, mend, sound_files, upload
from pipeline.config.findings import Finding
from pipeline.config.wording import figure
from pipeline.fitting.recipe import Incumbent
from pipeline.health.history import DataHistory
from pipeline.ingest.tables import Tables, servable_ids
from pipeline.report.page import FILE_NAME as REPORT
from pipeline.report.standing import Standing, Version
from pipeline.selection.lists import fault_in_lists
from pipeline.selection.outcome import Outcome
from pipeline.selection.refit import ModelRecord
from pipeline.storage.digests import digest_of
from pipeline.storage.workspace import Stage, Workspace

FINGERPRINT_TAG = "recause.fingerprint"
DATA_TAG = "recause.data"


class Champion(TypedDict):
    """`version` holds this run's winner, and `promoted` says whether this run moved the alias to it."""

    method: str
    version: int
    promoted: bool
    reason: str


class Registration(NamedTuple):
    """A version that `is_held` did not get the alias. One that `is_unfit` is held for the lists that it gives."""

    champion: Champion
    is_held: bool = False
    is_unfit: bool = False

    @classmethod
    def unchanged(cls, method: str, version: ModelVersion) -> "Registration":
        reason = "nothing has changed since this version was registered"
        return cls(Champion(method=method, version=int(version.version), promoted=False, reason=reason))


@dataclass(frozen=True)
class Candidate:
    """A model to register. With a `hold`, which says why, the alias does not move to it.

    `history` is stored with it for later health checks, and `tables` are those of the data that it serves.
    """

    model: Stage[ModelRecord]
    fingerprint: str
    record: Incumbent
    tags: dict[str, str]
    description: str
    reason: str
    hold: str | None
    history: DataHistory
    tables: Tables


@retried
def register(registry: Registry, tracker: Tracker, workspace: Workspace, candidate: Candidate) -> Registration:
    """Safe to call again at any point: a version is found by its fingerprint before one is made."""
    client, champion, method = registry.client, registry.champion(), candidate.record.recipe.name
    usable = (each for each in registry.versions() if BROKEN_TAG not in each.tags)
    same = [each for each in usable if each.tags.get(FINGERPRINT_TAG) == candidate.fingerprint]
    sound = next((each for each in same if not mend(client, each, workspace, candidate.model.folder)), None)
    if champion and sound and sound.version == champion.version:
        return Registration.unchanged(method, champion)

    # Fetched again, since a repair changes its tags.
    version = client.get_model_version(registry.name, (sound or _create_version(registry, tracker, candidate)).version)
    with sound_files(client, version) as folder:
        try:
            verify_model(folder, candidate.model.folder)
            fault = fault_in_lists(load_recommender(folder), servable_ids(candidate.tables))
        except Exception as error:
            client.set_model_version_tag(registry.name, version.version, BROKEN_TAG, str(error)[:500])
            raise

    pinned = f"the alias is pinned to version {champion.version}" if champion and registry.is_pinned() else None
    hold = "; ".join(filter(None, [pinned, candidate.hold, fault and f"the new model is unfit to serve: {fault}"]))
    tags = {"promoted": str(not hold).lower(), "reason": hold or candidate.reason}
    for key, value in (tags | {HISTORY_TAG: candidate.history.model_dump_json()}).items():
        client.set_model_version_tag(registry.name, version.version, key, value)
    if not hold:
        client.set_registered_model_alias(registry.name, ALIAS, version.version)
    stored = Champion(method=method, version=int(version.version), promoted=not hold, reason=hold or candidate.reason)
    return Registration(stored, bool(hold), bool(fault))


@retried
def champions_damage(registry: Registry, workspace: Workspace) -> list[Finding]:
    """Repair the champion if it is damaged, and give a severe finding if it cannot be."""
    champion = registry.champion()
    damage = champion and mend(registry.client, champion, workspace)
    clause = f"the champion cannot be served or repaired, so promote another version. {damage}"
    return [Finding.of("champion", clause, severe=True)] if damage else []


def winner_of(outcome: Outcome, model: Stage[ModelRecord], tracker: Tracker) -> Candidate:
    """The candidate of a run: its winner, refitted."""
    dataset, winner, data = outcome.dataset, outcome.winner, outcome.dataset.log.record.data
    fingerprint = digest_of([dataset.fingerprint, winner.recipe.substance, model.digest(), str(dataset.objective)])
    value = outcome.leaderboard.validation[winner.name].objective(dataset)
    record = Incumbent(recipe=winner.recipe, clicks=data.clicks, objective=str(dataset.objective), value=value)
    tested = outcome.test[winner.name]
    results = [row for headline in outcome.headlines.items() if (row := tested.find(*headline))]
    metrics = ", ".join(f"{row['view']} {row['metric']} {figure(row['value'])}" for row in results)
    formula = "" if winner.formula() == winner.name else f" ({winner.formula()})"
    description = (
        f"**{winner.name}**{formula}, refitted on {data.clicks:,} clicks of {data.users:,} users. "
        f"Measured on test before the refit: {metrics}. "
        f"[Read the report](#/experiments/{tracker.experiment}/runs/{tracker.run}/artifacts/{REPORT})."
    )
    tags = {"data_fingerprint": dataset.fingerprint, "report": f"{tracker.artifacts}/{REPORT}"}
    tags |= {metric_key("before_refit", row): f"{row['value']:.6f}" for row in results}
    assert dataset.health is not None
    reason, hold = outcome.choice.reason, outcome.choice.hold
    return Candidate(model, fingerprint, record, tags, description, reason, hold, dataset.health.history, dataset.log)


@retried
def standing_of(registry: Registry, candidate: Candidate, champion: Champion, previous: Version | None) -> Standing:
    """Where a candidate stands now that it has been registered as `champion`."""
    live = registry.champion()
    new = Version(champion["version"], candidate.record)
    return Standing(new, previous, int(live.version) if live else None, champion["reason"])


def _create_version(registry: Registry, tracker: Tracker, candidate: Candidate) -> ModelVersion:
    client, name = registry.client, registry.name
    files = upload(client, tracker.run, candidate.model.folder)
    if registry.model() is None:
        client.create_registered_model(name, description=f"Recommenders from the recause study '{name}'.")
    tags = candidate.tags | files | {"method": candidate.record.recipe.name, FINGERPRINT_TAG: candidate.fingerprint}
    tags |= {DATA_TAG: candidate.model.record.data, RECIPE_TAG: candidate.record.model_dump_json()}
    source = f"{tracker.artifacts}/{MODEL}"
    return client.create_model_version(name, source, tracker.run, tags=tags, description=candidate.description)
