"""Where a workspace's MLflow store is, and the addresses of its pages. This does not import MLflow, which is slow."""

import os
import re

from pipeline.config.addresses import server_link
from pipeline.config.errors import InputError
from pipeline.storage.workspace import Workspace

DATABASE = "mlflow.db"
ARTIFACTS = "mlartifacts"
USUAL_UI = "http://127.0.0.1:5000"
# Without this, MLflow opens an experiment on its tracing pages.
_ON_RUNS = "?workflowType=machine_learning"


def store_uri(workspace: Workspace) -> str:
    refuse_unity_catalog()
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    if odd := set("?#%") & set(str(workspace.root)):
        raise InputError(
            f"MLflow cannot keep its store in {workspace.root}, which has a '{odd.pop()}'. Choose another --workspace."
        )
    return f"sqlite:///{(workspace.root / DATABASE).as_posix()}"


def refuse_unity_catalog() -> None:
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if os.environ.get(variable, "").partition(":")[0].lower() in ("databricks-uc", "uc"):
            raise InputError(
                f"{variable} names Unity Catalog, whose registry lacks the searches and tags that recause needs. "
                "Name an MLflow server or a database, or unset it."
            )


def server_address(store: str) -> str | None:
    """The address of a store that is a tracking server, without any password in it."""
    if not store.startswith(("http://", "https://")):
        return None
    return server_link(store).removesuffix("?***").rstrip("/")


def is_database(store: str) -> bool:
    return re.split(r"[+:]", store)[0] in ("sqlite", "postgresql", "mysql", "mssql")


def runs_page(ui: str, experiment: str, run: str = "") -> str:
    """The page of an experiment's runs, or of one of them."""
    return f"{ui}/#/experiments/{experiment}/runs{run and f'/{run}'}{_ON_RUNS}"


def registry_page(ui: str) -> str:
    return f"{ui}/#/models"
