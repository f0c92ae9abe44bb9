"""Prometheus metrics, and a log of failures that omits users' text."""

import logging
import time
import traceback

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "dapt_requests", "Finished requests.", ["endpoint", "status"], registry=registry
        )
        self.seconds = Histogram(
            "dapt_request_seconds", "The duration of a request.", ["endpoint"], registry=registry
        )
        self.batch_size = Histogram(
            "dapt_batch_requests",
            "The requests in one call of a model.",
            buckets=[1 << exponent for exponent in range(9)],
            registry=registry,
        )
        self.queue_length = Gauge("dapt_queue_requests", "Waiting requests.", registry=registry)


class MonitoringMiddleware:
    """Counts each request, and handles unexpected exceptions, whose messages may quote an input."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 0

        async def record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, record_status)
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, frames)
            if scope["type"] == "http" and not status:
                await JSONResponse({"detail": "Internal error."}, 500)(
                    scope, receive, record_status
                )
        if scope["type"] == "http":
            # A client's own path would be users' text, and a label of unbounded cardinality.
            endpoint = getattr(scope.get("route"), "path", "other")
            self.metrics.requests.labels(endpoint, status).inc()
            self.metrics.seconds.labels(endpoint).observe(time.perf_counter() - started)
