import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """KerasTuner collects garbage for each model, which would walk all that earlier tests left."""
    gc.freeze()
    yield
    gc.unfreeze()
