"""Deleting old versions with their files. One that has an alias, or the newest sound data, always stays."""

from mlflow.entities.model_registry import ModelVersion

from flows.mlflow.registry import Registry
from flows.mlflow.retries import retried
from flows.mlflow.serving_state import read_state
from flows.mlflow.tags import RECIPE_TAG, REFRESH_TAG
from flows.mlflow.tracking import parent_runs
from flows.mlflow.version_files import MODEL, delete_files, files_of
from flows.mlflow.versions import origin_of

UNFINISHED = "attributes.status != 'FINISHED'"


@retried
def delete_old_refreshes(registry: Registry, keep: int) -> list[int]:
    """Delete all but the newest `keep` refresh versions, and their runs."""
    refreshes = [each for each in registry.versions() if REFRESH_TAG in each.tags]
    return _delete(registry, refreshes[keep:], _in_use(registry))


@retried
def delete_old_versions(registry: Registry, keep: int) -> list[int]:
    """Delete all but the newest `keep` trained versions and their refreshes. Their runs and reports stay.

    So does the version that an aliased refresh was made from, since the next refresh starts from it.
    """
    ours, in_use = [each for each in registry.versions() if RECIPE_TAG in each.tags], _in_use(registry)
    recent = [int(each.version) for each in ours if REFRESH_TAG not in each.tags][:keep]
    origins = {each.tags.get(REFRESH_TAG, "") for each in ours if str(each.version) in in_use}
    old = [each for each in ours if origin_of(each) not in recent]
    return _delete(registry, old, in_use | origins)


@retried
def delete_strays(registry: Registry, condition: str = "") -> dict[str, bool]:
    """Delete the models that are no version's, as a killed run or refresh leaves them. Hold the registry's turn for it.

    Gives each one's MLflow run, and whether the store let it go.
    """
    client, owners = registry.client, {each.run_id for each in registry.versions()}
    runs = (each.info.run_id for each in parent_runs(client, registry.name, condition))
    strays = [run for run in runs if run not in owners and files_of(client, run).list_artifacts(MODEL)]
    return {run: delete_files(client, run, MODEL) for run in strays}


def _in_use(registry: Registry) -> set[str]:
    """The versions that serving reads, and those with an alias of the user's own."""
    model = registry.model()
    aliased = model.aliases.values() if model else []
    return {str(number) for number in [*aliased, *read_state(registry).versions_in_use]}


def _delete(registry: Registry, versions: list[ModelVersion], spared: set[str]) -> list[int]:
    client, doomed = registry.client, [each for each in versions if str(each.version) not in spared]
    for version in doomed:
        run, is_refresh = str(version.run_id), REFRESH_TAG in version.tags
        delete_files(client, run, None if is_refresh else MODEL)
        if is_refresh and client.get_run(run).info.lifecycle_stage == "active":
            client.delete_run(run)
        client.delete_model_version(registry.name, version.version)
    return [int(each.version) for each in doomed]
