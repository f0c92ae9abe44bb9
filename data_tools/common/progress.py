"""Periodic progress logging for work of unknown length."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator

log = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 5


class ProgressLogger:
    """Logs one running count across any number of loops. Time between loops is not counted."""

    def __init__(self, description: str) -> None:
        self._description, self._count, self._seconds_since_log = description, 0, 0.0

    def track_items[T](
        self, items: Iterable[T], get_size: Callable[[T], int] | None = None
    ) -> Iterator[T]:
        """Yield `items`, adding `get_size(item)`, or 1 by default, to the count for each."""
        last_time = time.monotonic()
        for item in items:
            yield item
            self._count += get_size(item) if get_size else 1
            now = time.monotonic()
            self._seconds_since_log, last_time = self._seconds_since_log + now - last_time, now
            if self._seconds_since_log >= LOG_INTERVAL_SECONDS:
                log.info("  %s %s", f"{self._count:,}", self._description)
                self._seconds_since_log = 0.0
