"""The life of one kernel, from `%load_ext` on, with nothing set up."""

from importlib.util import find_spec

import pytest
from support.kernel import Kernel

pytestmark = pytest.mark.slow

HEAVY = "sorted({'keras', 'jax', 'tensorflow', 'talos', 'pandas'} & set(sys.modules))"
WATCH_SOCKETS = """
import sys
sockets = []
sys.addaudithook(lambda event, _, seen=sockets: event.startswith("socket.") and seen.append(event))
"""
UPSETS = [
    "%tpu",
    "del strategy",
    "%reset -f",
    "%reload_ext tpu_magic",
    # What %autoreload does when a file changes, for every module of ours.
    """
import importlib, sys
sys.modules.setdefault("imp", importlib)  # IPython 7 imports this, and Python 3.12 removed it.
from IPython.extensions.autoreload import superreload
for name in [name for name in sys.modules if name.startswith("tpu_magic")]:
    superreload(sys.modules[name])
""",
    """
%unload_ext tpu_magic
import sys
for name in [name for name in sys.modules if name.startswith("tpu_magic")]:
    del sys.modules[name]
%load_ext tpu_magic
""",
]


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """The kernel, and what was seen on the way to its connection."""
    home = tmp_path_factory.mktemp("keras")
    with Kernel(env={"KERAS_BACKEND": None, "KERAS_HOME": home, "JAX_PLATFORMS": "cpu"}) as kernel:
        kernel.check(WATCH_SOCKETS)
        kernel.check("%load_ext tpu_magic")
        seen = {"imports": kernel.value(HEAVY), "sockets": kernel.value("sockets")}
        seen["first cell"] = kernel.check("%%tpu\nimport keras").text
        yield kernel, seen


def test_loading_imports_no_framework_and_opens_no_socket(new):
    _, seen = new
    assert seen["imports"] == seen["sockets"] == []


def test_the_first_magic_connects_and_says_to_what(new):
    kernel, seen = new
    assert "No TPU was found, so Keras runs on" in seen["first cell"]
    assert "No TPU was found" not in kernel.check("%%tpu\npass").text
    assert kernel.value("keras.backend.backend()") == (
        "tensorflow" if find_spec("tensorflow") else "jax"
    )


def test_a_backend_that_is_set_too_late_is_reported(new):
    kernel, _ = new
    real = kernel.value("__import__('keras').backend.backend()")
    setting = "%%tpu\nimport os\nos.environ['KERAS_BACKEND'] = 'torch'\nimport keras"
    assert f"already imported with {real!r}" in kernel.check(setting).text
    assert kernel.check(setting).text == ""
    text = kernel.check("%tpu").text
    assert f"Backend:  {real}" in text
    assert f"already imported with {real!r}" in text
    assert "restart the kernel" in text
    kernel.check(f"%env KERAS_BACKEND={real}")


@pytest.mark.skipif(find_spec("tensorflow") is not None, reason="TensorFlow is installed")
@pytest.mark.parametrize("code", ["import tensorflow as tf", "%%tpu\ntf.keras.Sequential()"])
def test_a_missing_tensorflow_gets_a_hint(new, code):
    cell = new[0].run(code)
    assert cell.error.startswith(("ModuleNotFoundError", "NameError"))
    assert "Hint: TensorFlow is not installed" in cell.text


def test_the_strategy_outlives_resets_and_reloads(new):
    kernel, _ = new
    kernel.check("%tpu\nimport builtins; builtins.first = strategy")
    for upset in UPSETS:
        kernel.check(upset)
        kernel.check("%%tpu\nimport tpu_magic\nwith strategy.scope(): ours = tpu_magic.connect()")
        assert kernel.value("strategy is first is ours.strategy"), upset
        assert kernel.run("{}['val_acc']").text.count("Hint:") == 1, upset
