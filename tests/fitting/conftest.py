import warnings

import pytest

from tpu_magic import TpuMagicWarning


@pytest.fixture(autouse=True)
def said(runtime):
    """Returns the notices so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if w.category is TpuMagicWarning]


@pytest.fixture(scope="session")
def several(runtime):
    """The number of all devices: 8 on JAX and 3 on TensorFlow. Both divide a batch of 24."""
    return runtime.replicas


@pytest.fixture(params=["one device", "several devices"])
def replicas(request, several):
    return 1 if request.param == "one device" else several


@pytest.fixture(params=["fast", "ordinary"])
def fast(request):
    return request.param == "fast"
