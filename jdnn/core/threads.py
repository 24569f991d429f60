"""A thread pool that works until the process ends."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import jax

T = TypeVar("T")


class Pool:
    """Runs work on up to `size` threads, which end when there is none left.

    `ThreadPoolExecutor` refuses all work once the main thread has returned, though other threads and `atexit` handlers
    may still call jdnn. Where no thread can be started, the caller does the work.
    """

    def __init__(self, size: int, name: str) -> None:
        self._size, self._name, self._running = size, name, 0
        self._queue: collections.deque[tuple[Future[Any], Callable[[], Any]]] = collections.deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((future, functools.partial(function, *args, **kwargs)))
            if self._running == self._size:
                return future
            self._running += 1
        if not self._start_thread():
            with jax.core.eval_context():  # as on a new thread, outside any trace
                self._work()
        return future

    def each(self, function: Callable[[T], None], items: Iterable[T]) -> None:
        """Calls `function` on all `items`, and waits. After an error or an interrupt, no further call begins."""
        futures = [self.submit(function, item) for item in items]
        try:
            for future in futures:
                future.result()
        finally:
            for future in futures:
                future.cancel()

    def _start_thread(self) -> bool:
        main = threading.main_thread()
        if threading.current_thread() is main and not main.is_alive():  # in `atexit`, after which no thread is joined
            return False
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._work, name=self._name, daemon=False).start()
            return True
        return False

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._running -= 1
                    return
                future, work = self._queue.popleft()
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
