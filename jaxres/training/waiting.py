"""How long the devices stand idle for want of data."""

import concurrent.futures
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxres import backends


class Waiting:
    """Times the host's waits for data, without the part in which the devices still have work.

    Attributes:
        seconds: the sum so far.
        busy_until: an array of the last call that went to the devices.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.busy_until: Any = None
        self._watcher = concurrent.futures.ThreadPoolExecutor(1, "jaxres-watcher")

    def next(self, source: Iterator[Any]) -> Any:
        """The next item, or None."""
        began, last = time.perf_counter(), self.busy_until
        ended = None if last is None or last.is_ready() else self._watcher.submit(_time_of, last)
        item = next(source, None)
        backends.wait_on_cpu(item)
        if ended is None or ended.done():
            idle_since = ended.result() if ended else began
            self.seconds += time.perf_counter() - idle_since
        return item


def _time_of(array: jax.Array) -> float:
    array.block_until_ready()
    return time.perf_counter()
