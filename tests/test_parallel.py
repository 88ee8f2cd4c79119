import os
import time
from functools import partial

import joblib
import pytest

from bayesrobust.parallel import run_tasks


def build_task_factory(crash_index):
    """Build tasks that square their index; task ``crash_index`` exits its worker process."""
    parent_pid = os.getpid()

    def compute_square(index):
        if index == crash_index and os.getpid() != parent_pid:
            time.sleep(1)  # lets earlier results arrive
            os._exit(1)
        return index**2

    return lambda index: partial(compute_square, index)


@pytest.mark.parametrize("backend", ["sequential", "threading"])
def test_in_process_backends_run_every_task(backend):
    with joblib.parallel_config(backend=backend, n_jobs=2):
        assert dict(run_tasks(build_task_factory(None), 4, None)) == {0: 0, 1: 1, 2: 4, 3: 9}


@pytest.mark.slow
def test_multiprocessing_backend_accepts_closures_and_survives_crash():
    with joblib.parallel_config(backend="multiprocessing", n_jobs=2):
        results = dict(run_tasks(build_task_factory(2), 4, None))
    assert isinstance(results.pop(2), Exception)
    assert results == {0: 0, 1: 1, 3: 9}


@pytest.mark.slow
def test_results_are_kept_when_dask_has_no_worker_left(tmp_path, open_dask_cluster):
    with (
        open_dask_cluster(1, 0) as cluster,
        joblib.parallel_config(backend="dask", wait_for_workers_timeout=0.5),
    ):
        for nanny in cluster.workers.values():
            nanny.instantiate = partial(nanny.close, reason="no restart")
        results = dict(run_tasks(build_task_factory(11), 12, None))
        assert sorted(results) == list(range(12))
        assert isinstance(results[11], TimeoutError)
        finished = {n: value for n, value in results.items() if not isinstance(value, Exception)}
        assert finished and finished == {n: n**2 for n in finished}
        with pytest.raises(TimeoutError, match="no worker"):
            list(run_tasks(build_task_factory(None), 2, None))
