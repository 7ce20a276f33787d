import pytest
from support.libtpu import require_variables

require_variables()  # Before anything imports JAX.


@pytest.fixture(autouse=True)
def _eight_devices(runtime):
    """Models are built on as many virtual devices as the TPU has chips."""
