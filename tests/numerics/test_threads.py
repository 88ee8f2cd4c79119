"""Thread limits follow the CPU affinity, and are restored after concurrent fits."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from threadpoolctl import threadpool_info, threadpool_limits

from bayesrobust.numerics.threads import get_thread_count, limit_blas_threads


def get_blas_thread_counts():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


def test_blas_limit_is_restored_by_a_thread_other_than_the_one_that_set_it():
    original_counts, has_entered, has_exited = get_blas_thread_counts(), Event(), Event()

    def outlast_the_main_thread():
        with limit_blas_threads():
            has_entered.set()
            has_exited.wait()

    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            future = pool.submit(outlast_the_main_thread)
            has_entered.wait()
        counts_while_active = get_blas_thread_counts()
        has_exited.set()
        future.result()
    assert 1 in counts_while_active
    assert get_blas_thread_counts() == original_counts
    with threadpool_limits(1, "blas"):
        assert get_blas_thread_counts() == {1}


def test_thread_count_follows_the_cpus_available_to_the_process(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    assert get_thread_count() == 1
