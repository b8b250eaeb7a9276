"""The last stage of a run or a refresh: a new version, and the alias if it has earned it."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.model_files import save_model, verify_model
from flows.mlflow.registry import ALIAS, BROKEN_TAG, RECIPE_TAG, Registry
from flows.mlflow.retries import retried
from flows.mlflow.tracking import Tracker, metric_key
from pipeline.config.wording import figure
from pipeline.fitting.recipe import Incumbent
from pipeline.report.page import FILE_NAME as REPORT
from pipeline.report.standing import Standing, Version
from pipeline.selection.outcome import Outcome
from pipeline.selection.refit import ModelRecord
from pipeline.storage.digests import digest_of
from pipeline.storage.workspace import Stage

FINGERPRINT_TAG = "recause.fingerprint"
DATA_TAG = "recause.data"
UNCHANGED = "nothing has changed since this version was registered"


class Champion(TypedDict):
    """`version` holds this run's winner, and `promoted` says whether this run moved the alias to it."""

    method: str
    version: int
    promoted: bool
    reason: str


@dataclass(frozen=True)
class Candidate:
    """A model to register. With a `hold`, which says why, the alias does not move to it."""

    model: Stage[ModelRecord]
    fingerprint: str
    record: Incumbent
    tags: dict[str, str]
    description: str
    reason: str
    hold: str | None


@retried
def register(registry: Registry, tracker: Tracker, candidate: Candidate) -> Champion:
    """Safe to call again at any point: a version is found by its fingerprint before one is made."""
    client, champion, method = registry.client, registry.champion(), candidate.record.recipe.name
    if champion and champion.tags.get(FINGERPRINT_TAG) == candidate.fingerprint:
        return Champion(method=method, version=int(champion.version), promoted=False, reason=UNCHANGED)

    same = (
        each
        for each in registry.versions()
        if each.tags.get(FINGERPRINT_TAG) == candidate.fingerprint and BROKEN_TAG not in each.tags
    )
    version = next(same, None) or _create_version(registry, tracker, candidate)
    with registry.files(version) as folder:
        try:
            verify_model(folder, candidate.model.folder)
        except Exception as error:
            client.set_model_version_tag(registry.name, version.version, BROKEN_TAG, str(error)[:500])
            raise

    pinned = champion and registry.is_pinned() and f"the alias is pinned to version {champion.version}"
    hold = pinned or candidate.hold
    for key, value in {"promoted": str(not hold).lower(), "reason": hold or candidate.reason}.items():
        client.set_model_version_tag(registry.name, version.version, key, value)
    if not hold:
        client.set_registered_model_alias(registry.name, ALIAS, version.version)
    return Champion(method=method, version=int(version.version), promoted=not hold, reason=hold or candidate.reason)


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
    tags = {
        "data_fingerprint": dataset.fingerprint,
        "report": f"{tracker.artifacts}/{REPORT}",
        **{metric_key("before_refit", row): f"{row['value']:.6f}" for row in results},
    }
    return Candidate(model, fingerprint, record, tags, description, outcome.choice.reason, outcome.choice.hold)


@retried
def standing_of(registry: Registry, candidate: Candidate, champion: Champion, previous: Version | None) -> Standing:
    """Where a candidate stands now that it has been registered as `champion`."""
    live = registry.champion()
    new = Version(champion["version"], candidate.record)
    return Standing(new, previous, int(live.version) if live else None, champion["reason"])


def _create_version(registry: Registry, tracker: Tracker, candidate: Candidate) -> ModelVersion:
    client, name = registry.client, registry.name
    with TemporaryDirectory() as scratch:
        client.log_artifacts(tracker.run, str(save_model(candidate.model.folder, Path(scratch))), "model")
    if registry.model() is None:
        client.create_registered_model(name, description=f"Recommenders from the recause study '{name}'.")
    tags = candidate.tags | {
        "method": candidate.record.recipe.name,
        FINGERPRINT_TAG: candidate.fingerprint,
        DATA_TAG: candidate.model.record.data,
        RECIPE_TAG: candidate.record.model_dump_json(),
    }
    source = f"{tracker.artifacts}/model"
    return client.create_model_version(name, source, tracker.run, tags=tags, description=candidate.description)
