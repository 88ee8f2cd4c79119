"""Fault-tolerant execution of tasks on joblib workers, locally or on Dask."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import Any

from joblib import Parallel, delayed
from joblib.parallel import LokyBackend, MultiprocessingBackend, get_active_backend

_MIN_PARALLEL_TASKS = 100  # with fewer tasks, starting workers costs more than it saves
_MAX_INITIAL_CRASHES = 3  # abort once this many tasks have crashed a worker and none has succeeded


def run_tasks[T](
    build_task: Callable[[int], Callable[[], T]], task_count: int, n_jobs: int | None
) -> Iterator[tuple[int, T | Exception]]:
    """Call ``build_task(i)()`` for i in ``range(task_count)``; yield (i, result) in any order.

    A worker crash cancels every running task. Those tasks are retried one at a time, and one that
    crashes its worker again yields the exception as its result. If Dask has no worker left, every
    unfinished task yields the `TimeoutError`.
    """
    n_jobs = (
        n_jobs or get_active_backend()[1] or (-1 if task_count >= _MIN_PARALLEL_TASKS else None)
    )
    pending, retry_queue, crash_count = set(range(task_count)), list[int](), 0

    def iter_delayed_calls(batch: list[int], submitted: list[int]) -> Iterator[Any]:
        for index in batch:
            submitted.append(index)
            # Bind the data in the callable: arguments that Dask scatters are lost in a crash.
            yield delayed(_call_with_index)(index, build_task(index))

    while pending:
        batch = [retry_queue.pop()] if retry_queue else sorted(pending)
        submitted: list[int] = []
        backend = _create_backend()
        supports_streaming = (backend or get_active_backend()[0]).supports_return_generator
        parallel = Parallel(
            n_jobs, backend, return_as="generator_unordered" if supports_streaming else "list"
        )
        try:
            for index, result in parallel(iter_delayed_calls(batch, submitted)):
                pending.remove(index)
                yield index, result
        except TimeoutError as error:
            if crash_count == task_count - len(pending):
                raise  # no task has succeeded, so there are no partial results
            yield from ((index, error) for index in sorted(pending))
            return
        except _get_crash_exceptions() as error:
            if len(batch) > 1:
                retry_queue = [index for index in submitted if index in pending]
                continue
            crash_count += 1
            pending.remove(batch[0])
            if crash_count == task_count - len(pending) >= _MAX_INITIAL_CRASHES:
                raise  # no task has succeeded, so assume that the workers are faulty
            yield batch[0], error


def _call_with_index[T](index: int, call: Callable[[], T]) -> tuple[int, T]:
    return index, call()


def _get_crash_exceptions() -> tuple[type[Exception], ...]:
    dask = sys.modules.get("distributed")
    return (BrokenExecutor, dask.KilledWorker) if dask else (BrokenExecutor,)


def _create_backend() -> Any:
    """Create a fault-tolerant substitute for the active backend; None if it needs none."""
    active = get_active_backend()[0]
    if isinstance(active, MultiprocessingBackend):
        # Its pool hangs on a crashed worker and cannot pickle lambdas. Loky is also local.
        return LokyBackend(nesting_level=active.nesting_level)
    base: Any = type(active)
    if base.__name__ != "DaskDistributedBackend":
        return None

    class FaultTolerantDaskBackend(base):
        def submit(self, func: Any, callback: Any = None) -> Future[Any]:
            # joblib's callback is not called when a Dask task fails, so joblib would hang.
            future = super().submit(func, callback)
            future.add_done_callback(lambda done: done.exception() and callback(done.exception()))
            return future

        def effective_n_jobs(self, n_jobs: int) -> int:
            # With one worker left, joblib would run a crashing task in the calling process.
            return max(2, super().effective_n_jobs(n_jobs))

    timeout = active.wait_for_workers_timeout
    return FaultTolerantDaskBackend(
        client=active.client, wait_for_workers_timeout=timeout, **active.submit_kwargs
    )
