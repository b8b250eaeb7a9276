"""A study's registered model: its versions, and their files."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from flows.mlflow.location import DATABASE
from flows.mlflow.model_files import load_recommender
from flows.mlflow.retries import retried
from flows.mlflow.store import client_of, is_writable, open_store, open_store_to_read
from flows.mlflow.version_files import sound_files
from pipeline.config.errors import InputError, suggest
from pipeline.config.study import safe_name
from pipeline.scoring.recommender import Recommender
from pipeline.storage.job import registry_turn
from pipeline.storage.workspace import Workspace

ALIAS = "champion"


@dataclass(frozen=True)
class Registry:
    client: MlflowClient
    name: str

    def model(self) -> RegisteredModel | None:
        """By a search, since `get_registered_model` reads every version that there has ever been."""
        return next(iter(self.client.search_registered_models(f"name = '{self.name}'")), None)

    def versions(self) -> list[ModelVersion]:
        """Newest first."""
        return self.client.search_model_versions(f"name = '{self.name}'", order_by=["version_number DESC"])

    def champion(self) -> ModelVersion | None:
        model = self.model()
        return self.find(model.aliases.get(ALIAS)) if model else None

    def find(self, number: int | str | None) -> ModelVersion | None:
        try:
            return self.client.get_model_version(self.name, str(number)) if number else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def version(self, number: int) -> ModelVersion:
        if (version := self.find(number) if number < 2**31 else None) is None:
            known = ", ".join(str(each.version) for each in reversed(self.versions()))
            raise InputError(f"'{self.name}' has no version {number}. It has: {known}.")
        return version

    def set_tag(self, key: str, value: object) -> None:
        self.client.set_registered_model_tag(self.name, key, str(value))

    @retried
    def load(self, number: int | None = None) -> Recommender:
        """Exactly the version with this number, or else the champion's."""
        version = self.champion() if number is None else self.version(number)
        if version is None:
            raise InputError(f"'{self.name}' has no champion yet. Run its study, or promote a version.")
        with sound_files(self.client, version) as folder:
            return load_recommender(folder)

    def tried(self, number: int) -> ModelVersion:
        """The version, once MLflow has loaded it and it has answered."""
        version = self.version(number)
        try:
            with sound_files(self.client, version) as folder:
                model = mlflow.pyfunc.load_model(str(folder))
                model.predict(pd.DataFrame({"user_id": [*load_recommender(folder).user_ids[:2], "a stranger"]}))
        except Exception as error:
            raise InputError(
                f"Version {number} of '{self.name}' does not load and answer, so the alias stays: {error}"
            ) from error
        return version


@retried
def open_registry(name: str, workspace: str | Path, *, to_read: bool = False) -> Registry:
    """The registry of a model that exists. A store that the user names needs no workspace."""
    if (uri := os.environ.get("MLFLOW_TRACKING_URI")) and not Path(workspace).exists():
        client = client_of(uri)
    else:
        client = (open_store_to_read if to_read else open_store)(Workspace.open(workspace, create=False))
    registry = Registry(client, name)
    with suppress(ValueError):
        if safe_name(name) and registry.model():
            return registry
    known = [each.name for each in client.search_registered_models()]
    raise InputError(f"No model is registered as '{name}'. {suggest(name, known)}")


def turn_to_change(name: str, workspace: str | Path) -> AbstractContextManager[object]:
    """Wait for any run or refresh of this workspace to finish registering."""
    return registry_turn(Workspace.open(workspace, create=False), name) if Path(workspace).exists() else nullcontext()


def current_registry(name: str, workspace: str | Path) -> Callable[[], Registry]:
    """For a reader that stays. A read-only workspace is read through a copy, which is made again when it is stale."""
    database = Path(workspace) / DATABASE
    is_copied = database.exists() and not is_writable(Path(workspace))

    @lru_cache(maxsize=1)
    def as_of(_: int) -> Registry:
        return open_registry(name, workspace, to_read=True)

    return lambda: as_of(database.stat().st_mtime_ns if is_copied else 0)
