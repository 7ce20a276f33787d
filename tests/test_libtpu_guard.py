"""The TPU compiler is never loaded without the variables that keep it off the network."""

import pytest
from support.libtpu import VARIABLES, require_variables

pytestmark = pytest.mark.once


@pytest.mark.parametrize("name", [*VARIABLES, "TPU_LIBRARY_PATH"])
def test_each_missing_variable_is_refused(name, monkeypatch):
    for variable, value in (VARIABLES | {"TPU_LIBRARY_PATH": __file__}).items():
        monkeypatch.setenv(variable, value)
    require_variables()
    monkeypatch.delenv(name)
    with pytest.raises(RuntimeError, match=f"libtpu: {name}. Run this through"):
        require_variables()
