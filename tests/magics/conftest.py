from pathlib import Path

import pytest
from support.kernel import Kernel


@pytest.fixture(scope="session")
def kernel(runtime):
    """One connected kernel for all these tests, with as many devices as this process has."""
    with Kernel() as kernel:
        kernel.check(f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})")
        kernel.check(f"%load_ext tpu_magic\n%tpu --emulate {runtime.replicas}")
        yield kernel
