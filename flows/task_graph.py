"""Running the pipeline's functions as Prefect tasks, here or on a Dask cluster, with the edges between them.

Prefect would link a task to every earlier result nested in its arguments. Our records nest, so each task would seem
to follow all before it. A task is therefore linked only to the latest of the results that it is given.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any, Generic, ParamSpec

import httpx
from prefect import Task, get_client
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.futures import as_completed
from prefect.states import Completed
from prefect.task_runners import TaskRunner
from prefect.utilities.annotations import quote

from flows import gpu_workers
from flows.servers import DEPLOYED_MODULE, HOST
from pipeline.config.cores import THREAD_VARIABLES, usable_cores
from pipeline.storage.job import T, in_turn

P = ParamSpec("P")

_RECORDING_SECONDS = 20


@dataclass(frozen=True, eq=False)
class _Node:
    """A finished task. It holds its result, so that no other object takes the result's `id`."""

    result: object
    state: State[Any]
    ancestors: frozenset["_Node"]


@dataclass
class TaskGraph:
    """The tasks of one flow run, by the `id` of their results."""

    cluster: TaskRunner[Any] | None = None
    nodes: dict[int, _Node] = field(default_factory=dict)
    last: State[Any] | None = None

    def upstream(self, value: object) -> set[_Node]:
        """The tasks whose results are in `value`."""
        if id(value) in self.nodes:
            return {self.nodes[id(value)]}
        inner = vars(value).values() if is_dataclass(value) else value if isinstance(value, list | tuple) else ()
        return {node for each in inner for node in self.upstream(each)}

    def edges(self, arguments: object) -> list[Any]:
        given = self.upstream(arguments)
        latest = given.difference(*(node.ancestors for node in given))
        # These states only name the tasks. The real ones carry whole results, and may be failures.
        return [Completed(state_details=node.state.state_details, data=True) for node in latest]

    def finished(self, state: State[Any], arguments: object) -> Any:
        """Note a task's end, and return its result or raise its error."""
        self.last, result = state, state.result(raise_on_failure=False)
        if isinstance(result, FailedAlone):
            result = result.result
        elif isinstance(result, BaseException):
            raise result
        given = self.upstream(arguments)
        self.nodes[id(result)] = _Node(result, state, frozenset(given.union(*(node.ancestors for node in given))))
        return result

    def wait_until_recorded(self) -> None:
        """Task states reach the server in the background, and one that stops with the run would lose the last."""
        if self.last is None or (task_run := self.last.state_details.task_run_id) is None:
            return
        deadline = time.monotonic() + _RECORDING_SECONDS
        with get_client(sync_client=True) as client, suppress(httpx.TransportError):
            while time.monotonic() < deadline:
                with suppress(ObjectNotFound):
                    if (state := client.read_task_run(task_run).state) and state.is_final():
                        return
                time.sleep(0.1)


class FailedAlone(Exception):
    """Raised by a task that has failed alone: Prefect shows it as failed, and the flow goes on with `result`."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


_graph: ContextVar[TaskGraph] = ContextVar("graph")


@contextmanager
def task_graph(dask: str | None, device: str = "cpu", *, server_stops: bool) -> Iterator[None]:
    """Inside this block, calling a `StageTask` runs it as a task of the flow run.

    Args:
        dask: The address of a Dask scheduler, or "local" for a cluster started here.
        device: Where the run trains.
        server_stops: Whether Prefect's server stops when the run ends, and so has to be waited for.
    """
    with ExitStack() as stack:
        graph = TaskGraph(stack.enter_context(_dask_runner(dask, device)) if dask else None)
        stack.callback(_graph.reset, _graph.set(graph))
        if server_stops:
            stack.callback(graph.wait_until_recorded)
        yield


def executor(work: Mapping[str, "partial[T]"]) -> dict[str, T]:
    """Run the pieces of a task: in turn, or on a cluster as tasks of their own."""
    cluster = _graph.get().cluster
    if cluster is None:
        return in_turn(work)
    futures = {name: cluster.submit(_task(_piece, name), {"work": call}) for name, call in work.items()}
    return {name: future.result() for name, future in futures.items()}


class StageTask(Generic[P, T]):
    """A function that runs as a Prefect task when it is called inside `task_graph`."""

    def __init__(self, function: Callable[P, T], name: str | None = None) -> None:
        self._function, self._name = function, name or function.__name__.replace("_", " ")

    def named(self, name: str) -> "StageTask[P, T]":
        return StageTask(self._function, name)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        graph, given = _graph.get(), [*args, *kwargs.values()]
        quoted = {key: quote(value) for key, value in kwargs.items()}
        task = _task(self._function, self._name)
        return graph.finished(task(*map(quote, args), **quoted, wait_for=graph.edges(given), return_state=True), given)

    def each(self, calls: Mapping[str, Sequence[Any]]) -> Iterator[T]:
        """A task for each name and its arguments, side by side on a cluster. Results come as the tasks end."""
        graph = _graph.get()
        if graph.cluster is None:
            untyped: StageTask[..., T] = self
            yield from (untyped.named(name)(*arguments) for name, arguments in calls.items())
            return
        futures = {}
        for name, arguments in calls.items():
            work = {"work": partial(self._function, *arguments)}
            futures[graph.cluster.submit(_task(_piece, name), work, graph.edges(arguments))] = arguments
        for future in as_completed(list(futures)):
            future.wait()
            yield graph.finished(future.state, futures[future])


def _task(function: Callable[..., Any], name: str) -> Any:
    # Prefect's cache goes stale on paths, and the stage folders already do its job.
    return Task(function, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)


def _piece(work: Callable[[], T]) -> T:
    """Work goes to a cluster as a `partial`, which nothing takes apart. Dask would turn a `quote` into a tuple."""
    return work()


def _dask_runner(dask: str, device: str) -> TaskRunner[Any]:
    from prefect_dask import DaskTaskRunner

    if dask != "local":
        return DaskTaskRunner(address=dask)
    return DaskTaskRunner(cluster_kwargs=local_cluster(usable_cores(), _gpus(device)))


def _gpus(device: str) -> list[str]:
    """Those that the workers share out, as CUDA names them. A run on one numbered GPU keeps to that one."""
    import torch

    count, visible = torch.cuda.device_count() if device == "cuda" else 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(number) for number in range(count)]


def local_cluster(cores: int, gpus: Sequence[str] = ()) -> dict[str, Any]:
    """The settings of a cluster whose workers each do one task at a time, and share the cores between them.

    With several GPUs there is a worker for each, which sees no other.
    """
    workers = len(gpus) if len(gpus) > 1 else max(2, cores // 4)
    # Dask would set each of these to 1.
    given = os.environ.get("OMP_NUM_THREADS")
    env = dict.fromkeys(THREAD_VARIABLES, given if given and given != str(cores) else str(max(1, cores // workers)))
    place = {"processes": True, "host": HOST, "dashboard_address": None, "preload": [DEPLOYED_MODULE]}
    if len(gpus) > 1:
        env[gpu_workers.GPUS] = ",".join(gpus)
        place["preload"] = [gpu_workers.__name__, DEPLOYED_MODULE]
    return place | {"n_workers": workers, "threads_per_worker": 1, "memory_limit": None, "env": env}
