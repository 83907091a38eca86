"""Threads for work on large profiles. NumPy, Arrow and SQLite release the GIL."""

import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

_MAX_THREADS = 4
_SWITCH_INTERVAL_S = 2e-4
"""A thread that returns from NumPy waits this long for the GIL. Python's default is 5 ms."""
_M_ARENA_MAX = -8

_logger = logging.getLogger(__name__)
_locks: "WeakValueDictionary[Hashable, threading.RLock]" = WeakValueDictionary()
_locks_guard = threading.Lock()


def get_lock(key: Hashable) -> "threading.RLock":
    """Return the reentrant lock for `key`. It exists only while a caller references it."""
    with _locks_guard:
        return _locks.setdefault(key, threading.RLock())


def share_malloc_arena() -> None:
    """Let threads reuse one another's freed memory, which glibc keeps in an arena per thread."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def release_free_memory() -> None:
    """Return freed heap memory to the OS, so that it does not add to the next peak."""
    _call_glibc("malloc_trim", 0)


def _call_glibc(name: str, *arguments: int) -> None:
    with suppress(AttributeError, OSError, TypeError):  # Other C libraries lack these functions.
        getattr(ctypes.CDLL(None), name)(*arguments)


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, computing several at once."""
    thread_count = min(len(items), os.cpu_count() or 1, _MAX_THREADS)
    if thread_count < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items)


@contextmanager
def prefetch_results(*tasks: Callable[[], object]) -> Iterator[None]:
    """Run memoized `tasks` in order on another thread, so that the block finds their results.

    A task's exception is only logged: it recurs when the block needs that result.
    """
    if not tasks or os.cpu_count() == 1:
        yield
        return
    is_finished = threading.Event()

    def run_tasks() -> None:
        for task in tasks:
            try:
                if not is_finished.is_set():
                    task()
            except Exception as error:
                _logger.debug("A prefetch failed: %r", error)

    thread, interval = threading.Thread(target=run_tasks, daemon=True), sys.getswitchinterval()
    sys.setswitchinterval(min(interval, _SWITCH_INTERVAL_S))
    thread.start()
    try:
        yield
    finally:
        is_finished.set()
        thread.join()
        sys.setswitchinterval(interval)
