"""Running the pipeline's functions as Prefect tasks, here or on a Dask cluster, with the edges between them.

Each stage names the stages that it follows, and those are the only edges that Prefect is told of. Its UI hides all
arrows when it counts over 500, and it counts an edge once for each argument and each parent of the task that it leaves.
So our tasks take no arguments, and an edge that others imply is left out.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, ParamSpec

import httpx
import torch
from prefect import Task, get_client
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import ObjectNotFound
from prefect.futures import as_completed
from prefect.states import Completed
from prefect.task_runners import TaskRunner

from flows import gpu_workers
from flows.servers import DEPLOYED_MODULE, HOST
from pipeline.config import progress
from pipeline.config.addresses import public_scheduler, without_secrets
from pipeline.config.cores import THREAD_VARIABLES, usable_cores
from pipeline.scoring.products import fastest_products
from pipeline.storage.job import T

P = ParamSpec("P")

_RECORDING_SECONDS = 20


@dataclass
class TaskGraph:
    """The finished tasks of one flow run, by their stage's function, and what runs them side by side."""

    cluster: TaskRunner[Any] | None = None
    threads: ThreadPoolExecutor | None = None
    states: dict[Callable[..., Any], list[State[Any]]] = field(default_factory=dict)
    last: State[Any] | None = None

    def upstream(self, stage: "StageTask[..., Any]") -> list[Any]:
        """The tasks of the nearest stages before this one that have run."""
        ran = [each for each in stage.ancestors if each.function in self.states]
        nearest = set(ran).difference(*(each.ancestors for each in ran))
        states = [state for each in nearest for state in self.states[each.function]]
        # Prefect would not start a task after a failed one, so it is given states that only name the tasks.
        return [Completed(state_details=state.state_details, data=True) for state in states]

    def finished(self, stage: "StageTask[..., T]", state: State[Any]) -> T:
        """Note a task's end, and return its result or raise its error."""
        self.last = state
        self.states.setdefault(stage.function, []).append(state)
        result: Any = state.result(raise_on_failure=False)
        if isinstance(result, FailedAlone):
            result = result.result
        elif isinstance(result, BaseException):
            raise result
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
        stack.enter_context(fastest_products())
        if server_stops:
            stack.callback(graph.wait_until_recorded)
        yield


def has_cluster() -> bool:
    return _graph.get().cluster is not None


@contextmanager
def side_by_side(device: str, *, wanted: bool = True) -> Iterator[None]:
    """Inside this block, each of two threads has half of the cores, and a piece of work of its own.

    Many calls into torch are too short to share among cores, or use only one. A third thread would wait for the GIL.
    """
    graph, cores = _graph.get(), torch.get_num_threads()
    with ExitStack() as stack:
        if wanted and not (graph.cluster or graph.threads) and device == "cpu" and cores > 1:
            # A thread takes on the number that was set last, so the run's own thread must end by setting it again.
            stack.callback(torch.set_num_threads, cores)
            graph.threads = ThreadPoolExecutor(2, "recause", torch.set_num_threads, (cores // 2,))
            stack.callback(setattr, graph, "threads", None)
            stack.callback(graph.threads.shutdown, wait=False, cancel_futures=True)
        yield


def _here(calls: Sequence[Callable[[], T]]) -> Iterator[T]:
    """The result of each call, in order, from this process."""
    if (threads := _graph.get().threads) is None:
        return (call() for call in calls)
    futures = [threads.submit(copy_context().run, call) for call in calls]
    return (future.result() for future in futures)


def executor(work: Mapping[str, "partial[T]"]) -> dict[str, T]:
    """Run the pieces of a task: here, or on a cluster as tasks of their own."""
    cluster = _graph.get().cluster
    if cluster is None:
        return dict(zip(progress.counted(work, "pieces"), _here(list(work.values())), strict=True))
    futures = {name: cluster.submit(_task(name, call), {}) for name, call in work.items()}
    return {name: future.result() for name, future in futures.items()}


@dataclass(frozen=True, eq=False)
class StageTask(Generic[P, T]):
    """A function that runs as a Prefect task inside `task_graph`. `ancestors` are all the stages before it."""

    function: Callable[P, T]
    name: str
    ancestors: frozenset["StageTask[..., Any]"]
    phase: str = ""

    def named(self, name: str) -> "StageTask[P, T]":
        return replace(self, name=name)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        graph, task = self._begin(), _task(self.name, partial(self.function, *args, **kwargs))
        return graph.finished(self, task(wait_for=graph.upstream(self), return_state=True))

    def each(self, calls: Mapping[str, Sequence[Any]]) -> Iterator[T]:
        """A task for each name and its arguments, side by side where the run has threads or a cluster."""
        graph = self._begin()
        upstream = graph.upstream(self)
        tasks = [_task(name, partial(self.function, *arguments)) for name, arguments in calls.items()]
        if graph.cluster is None:
            states = _here([partial(task, wait_for=upstream, return_state=True) for task in tasks])
            yield from (graph.finished(self, state) for state in states)
            return
        for future in as_completed([graph.cluster.submit(task, {}, upstream) for task in tasks]):
            future.wait()
            yield graph.finished(self, future.state)

    def _begin(self) -> TaskGraph:
        graph = _graph.get()
        if self.phase and self.function not in graph.states:
            progress.phases.info(f"{self.phase} ...")
        return graph


def stage_task(
    phase: str = "", after: Sequence[StageTask[..., Any]] = ()
) -> Callable[[Callable[P, T]], StageTask[P, T]]:
    """Make a function a stage that comes `after` these. Where a run skips one, it follows what that one would have.

    A stage that begins a `phase` of the run says so.
    """
    ancestors = frozenset(after).union(*(each.ancestors for each in after))
    return lambda function: StageTask(function, function.__name__.replace("_", " "), ancestors, phase)


def _task(name: str, work: Callable[[], Any]) -> Any:
    def run() -> Any:
        with fastest_products():
            return work()

    # Prefect's cache goes stale on paths, and the stage folders already do its job.
    return Task(run, name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)


@contextmanager
def _dask_runner(dask: str, device: str) -> Iterator[TaskRunner[Any]]:
    from prefect_dask import DaskTaskRunner

    if dask == "local":
        with DaskTaskRunner(cluster_kwargs=local_cluster(usable_cores(), _gpus(device))) as runner:
            yield runner
        return
    with DaskTaskRunner(address=dask) as runner:
        # Dask's errors quote the address, so it connects here and not inside a task, whose error Prefect would store.
        try:
            _ = runner.client
        except Exception as error:
            cause = without_secrets(str(error), dask if "://" in dask else f"tcp://{dask}")
            raise ConnectionError(f"Cannot connect to Dask at {public_scheduler(dask)}: {cause}") from None
        yield runner


def _gpus(device: str) -> list[str]:
    """Those that the workers share out, as CUDA names them. A run on one numbered GPU keeps to that one."""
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
