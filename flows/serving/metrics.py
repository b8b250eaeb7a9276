"""What `GET /metrics` gives Prometheus, and the access log."""

import logging
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flows.serving.follower import Follower
from pipeline.scoring.recommender import Row

ROUTE = "/recommend"
_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)

log = logging.getLogger("recause")


class Metrics(Collector):
    def __init__(self, follower: Follower, problems: Callable[[], list[str]]) -> None:
        self.registry, self._follower, self._problems = CollectorRegistry(), follower, problems
        self.requests = Counter("recause_requests", f"Requests to {ROUTE}", ["status"], registry=self.registry)
        self.seconds = Histogram("recause_request_seconds", "Time to a list", buckets=_BUCKETS, registry=self.registry)
        self._lists = Counter("recause_lists", "Lists that were sent", registry=self.registry)
        self._fallbacks = Counter("recause_fallback_lists", "Lists that came from the fallback", registry=self.registry)
        self._short = Counter("recause_short_lists", "Lists of fewer than k items", registry=self.registry)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, items: list[Row], k: int) -> None:
        self._lists.inc()
        self._fallbacks.inc(bool(items) and all(row["source"] == "fallback" for row in items))
        self._short.inc(len(items) < k)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        live = self._follower.live
        version = GaugeMetricFamily("recause_model_version", "The version that is being served", labels=["arm"])
        age = GaugeMetricFamily("recause_newest_event_age_seconds", "The age of its newest event", labels=["arm"])
        for arm, (edition, model) in (live.arms if live.experiment else {"champion": live.default}).items():
            version.add_metric([arm], edition.version)
            if model.known.history.timed:
                age.add_metric([arm], time.time() - model.known.newest / 1e6)
        yield from (version, age, GaugeMetricFamily("recause_problems", "Those in /health", len(self._problems())))


class Counted:
    """Middleware that counts and times each request, and may log it."""

    def __init__(self, app: ASGIApp, metrics: Metrics, access_log: bool) -> None:
        self._app, self._metrics, self._access_log = app, metrics, access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            seconds = time.perf_counter() - started
            if scope["path"] == ROUTE:
                self._metrics.requests.labels(status).inc()
                if status == 200:
                    self._metrics.seconds.observe(seconds)
            if self._access_log:
                client, path = (scope["client"] or "-")[0], ascii(scope["path"][:200])[1:-1]
                log.info(f"{client} {scope['method']} {path} {status} {1000 * seconds:.1f} ms")
