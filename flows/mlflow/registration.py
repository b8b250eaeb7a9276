"""The last stage: a new version for the refitted winner, and the alias if it has earned it."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.model_files import save_model, verify_model
from flows.mlflow.registry import ALIAS, RECIPE_TAG, Registry
from flows.mlflow.retries import retried
from flows.mlflow.tracking import Tracker, metric_key
from pipeline.fitting.recipe import Incumbent
from pipeline.report.page import FILE_NAME as REPORT
from pipeline.report.verdict import headline_metrics
from pipeline.selection.outcome import Outcome
from pipeline.storage.digests import digest_of
from pipeline.storage.job import Job
from pipeline.storage.workspace import Record, Stage

_FINGERPRINT = "recause.fingerprint"
_BROKEN = "recause.broken"


class Champion(TypedDict):
    """`version` holds this run's winner, and `promoted` says whether this run moved the alias to it."""

    method: str
    version: int
    promoted: bool
    reason: str


@retried
def register_winner(job: Job, outcome: Outcome, model: Stage[Record], tracker: Tracker) -> Champion:
    """Safe to call again at any point: a version is found by its fingerprint before one is made."""
    registry, choice = Registry(tracker.client, job.study.name), outcome.choice
    fingerprint = digest_of(
        [outcome.dataset.fingerprint, outcome.winner.recipe.substance, model.digest(), str(outcome.dataset.objective)]
    )
    champion = registry.champion()
    if champion and champion.tags.get(_FINGERPRINT) == fingerprint:
        reason = "nothing has changed since this version was registered"
        return Champion(method=choice.winner, version=int(champion.version), promoted=False, reason=reason)

    same = (
        each for each in registry.versions() if each.tags.get(_FINGERPRINT) == fingerprint and _BROKEN not in each.tags
    )
    version = next(same, None) or _create_version(job, outcome, model.folder, tracker, registry, fingerprint)
    with registry.files(version) as folder:
        try:
            verify_model(folder, model.folder)
        except Exception as error:
            tracker.client.set_model_version_tag(registry.name, version.version, _BROKEN, str(error)[:500])
            raise

    hold = f"the alias is pinned to version {champion.version}" if champion and registry.is_pinned() else choice.hold
    for key, value in {"promoted": str(not hold).lower(), "reason": hold or choice.reason}.items():
        tracker.client.set_model_version_tag(registry.name, version.version, key, value)
    if not hold:
        tracker.client.set_registered_model_alias(registry.name, ALIAS, version.version)
    return Champion(method=choice.winner, version=int(version.version), promoted=not hold, reason=hold or choice.reason)


def _create_version(
    job: Job, outcome: Outcome, source: Path, tracker: Tracker, registry: Registry, fingerprint: str
) -> ModelVersion:
    client, dataset, winner = tracker.client, outcome.dataset, outcome.winner
    with TemporaryDirectory() as scratch:
        client.log_artifacts(tracker.run, str(save_model(source, Path(scratch))), "model")
    if registry.model() is None:
        client.create_registered_model(
            registry.name, description=f"Recommenders from the recause study '{registry.name}'."
        )

    artifacts = client.get_run(tracker.run).info.artifact_uri
    data = dataset.tables.record.data
    value = outcome.leaderboard.validation[winner.name].objective(dataset)
    incumbent = Incumbent(recipe=winner.recipe, clicks=data.clicks, objective=str(dataset.objective), value=value)
    results = [
        row for metric in headline_metrics(job, outcome).items() if (row := outcome.test[winner.name].find(*metric))
    ]
    metrics = ", ".join("{view} {metric} {value:.4f}".format(**row) for row in results)
    formula = "" if winner.formula() == winner.name else f" ({winner.formula()})"
    description = (
        f"**{winner.name}**{formula}, refitted on {data.clicks:,} clicks of {data.users:,} users. "
        f"Measured on test before the refit: {metrics}. "
        f"[Read the report](#/experiments/{tracker.experiment}/runs/{tracker.run}/artifacts/{REPORT})."
    )
    tags = {
        "method": winner.name,
        "data_fingerprint": dataset.fingerprint,
        "report": f"{artifacts}/{REPORT}",
        **{metric_key("before_refit", row): f"{row['value']:.6f}" for row in results},
        _FINGERPRINT: fingerprint,
        RECIPE_TAG: incumbent.model_dump_json(),
    }
    return client.create_model_version(
        registry.name, f"{artifacts}/model", tracker.run, tags=tags, description=description
    )
