"""Plain functions as Prefect tasks, in this process or on a Dask cluster."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ParamSpec

from mlflow.exceptions import MlflowException
from prefect import task
from prefect.cache_policies import NO_CACHE

from flows.servers import HOST
from pipeline.storage.job import Executor, T

P = ParamSpec("P")

_RETRY_SECONDS = [2.0, 10.0, 30.0]


# Prefect's cache goes stale on paths, and the stage folders already do its job.
@task(cache_policy=NO_CACHE, persist_result=False)
def _call(work: Callable[[], Any]) -> Any:
    return work()


def step(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a function as a task named after it."""
    return _named(function.__name__.replace("_", " "))(partial(function, *args, **kwargs))


def retried(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """A step that talks to MLflow, and is tried again if MLflow fails."""
    patient = _named(function.__name__.replace("_", " ")).with_options(
        retries=len(_RETRY_SECONDS),
        retry_delay_seconds=_RETRY_SECONDS,
        retry_condition_fn=lambda _task, _run, state: isinstance(state.result(raise_on_failure=False), MlflowException),
    )
    return patient(partial(function, *args, **kwargs))


def _named(name: str) -> Any:
    return _call.with_options(name=name)


def _here(work: Mapping[str, "partial[T]"]) -> dict[str, T]:
    return {name: _named(name)(piece) for name, piece in work.items()}


@contextmanager
def spreading(dask: str | None) -> Iterator[Executor]:
    """Work runs here in turn; or on the Dask scheduler at an address; or with "local", on a cluster started here."""
    if not dask:
        yield _here
        return
    from prefect_dask import DaskTaskRunner

    workers = max(2, (os.cpu_count() or 1) // 4)
    local = {"n_workers": workers, "threads_per_worker": 1, "processes": True, "host": HOST, "dashboard_address": None}
    with (
        DaskTaskRunner(cluster_kwargs=local | {"memory_limit": None})
        if dask == "local"
        else DaskTaskRunner(address=dask) as runner
    ):

        def on_cluster(work: Mapping[str, "partial[T]"]) -> dict[str, T]:
            futures = {name: runner.submit(_named(name), {"work": piece}) for name, piece in work.items()}
            return {name: future.result() for name, future in futures.items()}

        yield on_cluster
