"""Dynamic batching: requests that arrive while the model is busy share its next call."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

MAX_BATCH_BYTES = 1 << 16  # Of request bodies. It bounds how long a request delays smaller ones.


class Operation(Hashable, Protocol):
    """A model with the options of a request. Requests with equal operations share a batch."""

    def run_requests(self, requests: Sequence[Any]) -> list[Any]:
        """Return the results of each request's inputs."""


class QueueFullError(Exception):
    """The queue holds `max_queue_length` requests."""


@dataclass(eq=False)
class PendingRequest:
    operation: Operation
    inputs: Any
    byte_count: int
    future: asyncio.Future[Any]


class RequestBatcher:
    """One thread runs all models. It never waits for a batch to fill, so batching adds no delay."""

    def __init__(self, max_queue_length: int, record_batch_size: Callable[[int], None]) -> None:
        self.max_queue_length, self._record_batch_size = max_queue_length, record_batch_size
        self.queue: list[PendingRequest] = []
        self._executor = ThreadPoolExecutor(1, "dapt")
        self._worker: asyncio.Task[None] | None = None

    async def submit_request(self, operation: Operation, inputs: Any, byte_count: int) -> Any:
        """Return the results of `inputs`, or raise the exception that they alone cause."""
        if len(self.queue) >= self.max_queue_length:
            raise QueueFullError
        future = asyncio.get_running_loop().create_future()
        self.queue.append(PendingRequest(operation, inputs, byte_count, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain_queue())
        return await future

    async def _drain_queue(self) -> None:
        while self.queue:
            batch = self._take_batch()
            self._record_batch_size(len(batch))
            arguments = batch[0].operation, [request.inputs for request in batch]
            loop = asyncio.get_running_loop()
            outcomes = await loop.run_in_executor(self._executor, run_in_isolation, *arguments)
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.future.set_exception(outcome)
                else:
                    request.future.set_result(outcome)

    def _take_batch(self) -> list[PendingRequest]:
        """Remove the oldest request from the queue, with later ones of its operation that fit."""
        first, *later = self.queue
        batch, byte_count, self.queue = [first], first.byte_count, []
        for request in later:
            fits = byte_count + request.byte_count <= MAX_BATCH_BYTES
            if fits and request.operation == first.operation:
                batch.append(request)
                byte_count += request.byte_count
            else:
                self.queue.append(request)
        return batch


def run_in_isolation(operation: Operation, requests: Sequence[Any]) -> list[Any]:
    """Return each request's results or exception.

    A failed batch is bisected, so an error message can only quote the request that gets it.
    """
    try:
        return operation.run_requests(requests)
    except Exception as error:
        if len(requests) == 1:
            return [error]
    halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    return [outcome for half in halves for outcome in run_in_isolation(operation, half)]
