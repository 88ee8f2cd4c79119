import os
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import pytest
from hypothesis import Phase, settings

matplotlib.use("Agg")
# Numba compiles the models. PyTensor would also compile C, just to fold their constants.
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")
PHASES_WITHOUT_SHRINKING = (Phase.explicit, Phase.generate)  # shrinking a failed fit takes minutes
settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    phases=PHASES_WITHOUT_SHRINKING,
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data_directory():
    """The directory of test data that may not be redistributed."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data, which may not be redistributed, is absent")
    return directory


@pytest.fixture
def open_dask_cluster(tmp_path):
    """A context manager that starts a local Dask cluster and its client."""
    distributed = pytest.importorskip("distributed")

    @contextmanager
    def open_cluster(worker_count, allowed_failures):
        scheduler = {
            "allowed_failures": allowed_failures,
            "dashboard": False,
            "dashboard_address": "127.0.0.1:0",
        }
        with (
            distributed.LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                local_directory=tmp_path,
                scheduler_kwargs=scheduler,
            ) as cluster,
            distributed.Client(cluster),
        ):
            yield cluster

    return open_cluster


@pytest.fixture
def force_hamiltonian_sampler(monkeypatch):
    """A function that makes sampler="auto" select Hamiltonian Monte Carlo."""

    def disable_other_samplers():
        for limit in ("_MAX_INDEPENDENCE_NDIM", "_MAX_SMC_NDIM"):
            monkeypatch.setattr(f"bayesrobust.inference.samplers.dispatch.{limit}", 0)

    return disable_other_samplers
