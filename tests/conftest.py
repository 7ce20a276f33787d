"""One test process has one backend, named by KERAS_BACKEND, and one set of virtual devices."""

import os
import random
import secrets
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

BACKEND = os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Many TensorFlow replicas on a busy CPU can idle for a minute in an iterator's destructor.
REPLICAS = int(os.environ.get("TEST_DEVICES", 4 if BACKEND == "jax" else 3))

# These need libtpu or KerasHub, so they run only when they are named.
collect_ignore = ["tpu_compiler", "pretrained"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Compiled programs are cached on disk: keep them out of the user's home and of later runs.
    cache = tempfile.TemporaryDirectory(prefix="test-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache.name
    # Keras imports Matplotlib, which would list all fonts again in each new cache.
    os.environ["MPLCONFIGDIR"] = os.path.join(cache.name, "matplotlib")


def pytest_collection_modifyitems(config, items):
    other = "tensorflow" if BACKEND == "jax" else "jax"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]
    # Devices can be emulated only before a framework's first operation.
    if any("runtime" in item.fixturenames for item in items):
        _connect()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A run without a `seed` draws one. Let each test and its fixtures draw the same each time."""
    chance = random.Random(item.nodeid)
    secrets.randbits, secrets.randbelow = chance.getrandbits, chance.randrange
    random.seed(chance.random())
    np.random.seed(chance.getrandbits(32))


def _connect():
    import tpu_magic

    return tpu_magic.connect(emulate=REPLICAS)


@pytest.fixture(scope="session")
def runtime():
    return _connect()


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
