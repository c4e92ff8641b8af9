import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")  # many tests need two devices; set it to "cuda" for the rest on a GPU
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the tests' processes share that GPU

import pytest
from hypothesis import settings

import lattice_flows as lf
from support import SMALL, SMALL_MODEL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    """Two devices, and one compilation cache for all workers and for the commands that they start."""
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache")
    os.environ["MPLBACKEND"] = "agg"
    lf.use_all_cores(2)


@pytest.fixture(scope="session")
def model():
    stored = lf.load_model(SMALL_MODEL)
    assert stored.theory == SMALL
    return stored


@pytest.fixture(scope="session")
def ensemble(model):
    return lf.sample(model, draws=200_000, seed=1, progress=False)


@pytest.fixture(scope="session")
def analysis(ensemble):
    return lf.analyze(ensemble)


@pytest.fixture(scope="session")
def ensemble_file(ensemble, tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "ensemble.h5"
    ensemble.save(path)
    return path
