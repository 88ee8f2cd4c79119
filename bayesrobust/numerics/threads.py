"""A limit on BLAS threads, and a thread pool for array work."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import repeat

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

_DEFAULT_THREAD_COUNT = 4  # used if OMP_NUM_THREADS is unset

_lock = threading.Lock()
_active_count = 0
_original_counts: list[int] = []


@cache
def _get_blas_libraries() -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_blas_thread_counts(counts: Iterable[int]) -> None:
    for library, count in zip(_get_blas_libraries(), counts, strict=False):
        library.set_num_threads(count)
    # Otherwise OpenBLAS would ignore every later limit that another thread sets.
    OpenBLASController.clear_controlling_thread()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread.

    Threaded BLAS is up to 100 times slower on small products when a core is busy. The limit is
    process-wide, so the first context to enter sets it and the last to exit restores it.
    """
    global _active_count
    with _lock:
        if _active_count == 0:
            _original_counts[:] = [library.num_threads for library in _get_blas_libraries()]
            _set_blas_thread_counts(repeat(1))
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                _set_blas_thread_counts(_original_counts)


def get_thread_count() -> int:
    """Return the thread count for one fit. joblib and Dask set OMP_NUM_THREADS in workers."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    requested_count = int(limit) if limit.isdigit() else _DEFAULT_THREAD_COUNT
    return max(1, min(requested_count, os.process_cpu_count() or 1))


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map over threads, in order. An interrupt cancels the items that have not started."""
    if len(items) < 2 or get_thread_count() == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(function, items))
