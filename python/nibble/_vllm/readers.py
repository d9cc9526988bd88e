"""Threads that bring stored layers into standard form while vLLM's loader goes on.

One core reorders GPTQ's and AWQ's codes far more slowly than a disk delivers them.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from .._binding.checkpoint import Layer

# Each holds a whole layer in host memory, on every rank.
_MOST_THREADS = 8

Reading = Future[list[Layer]]


class Readers:
    """Results are taken on the loader's thread, whose allocations vLLM tracks for sleep."""

    def __init__(self) -> None:
        self._count = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        self._threads: ThreadPoolExecutor | None = None
        self._pending: deque[tuple[Reading, Callable[[Reading], None]]] = deque()

    def add(self, read: Callable[[], list[Layer]], take: Callable[[Reading], None]) -> None:
        self._threads = self._threads or ThreadPoolExecutor(self._count)
        self._pending.append((self._threads.submit(read), take))
        self._take_all_but(self._count)

    def finish(self) -> None:
        self._take_all_but(0)
        if self._threads:
            self._threads.shutdown()
            self._threads = None

    def _take_all_but(self, count: int) -> None:
        while len(self._pending) > count:
            reading, take = self._pending.popleft()
            take(reading)
