"""Which backend is picked, and what is said where it cannot use the chip."""

import pytest
from support.machines import V5E

from tpu_magic.backends import choose_backend, load_backend
from tpu_magic.backends.choice import libtpu_mismatch, software_obstacle
from tpu_magic.backends.detection import find_tpu
from tpu_magic.common.errors import TpuMagicError
from tpu_magic.common.notices import recording

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::tpu_magic.TpuMagicWarning")]


@pytest.fixture(autouse=True)
def _before_any_import(machine):
    machine.forget_imports()
    machine.install("jax")


def chosen():
    with recording() as said:
        return choose_backend(), said


def obstacle():
    return software_obstacle(find_tpu(), choose_backend())


@pytest.mark.parametrize("default", [None, "tensorflow", "jax"])
def test_without_a_tpu_keras_keeps_its_own_choice(machine, default):
    machine.install("tensorflow-cpu")
    if default:
        machine.set_keras_default(default)
    assert chosen() == (default or "tensorflow", [])
    assert "KERAS_BACKEND" not in machine.env


def test_a_choice_that_is_not_installed_is_replaced_and_said_once(machine):
    assert chosen() == ("jax", ["Keras will run on jax, because tensorflow is not installed."])
    assert machine.env["KERAS_BACKEND"] == "jax"
    assert chosen() == ("jax", [])


def test_a_damaged_keras_json_counts_as_absent(machine, tmp_path):
    machine.install("tensorflow")
    (tmp_path / "keras.json").write_text("{")
    assert choose_backend() == "tensorflow"


def test_on_kaggle_jax_replaces_the_cpu_build_of_tensorflow(machine):
    machine.plug(V5E, count=8)
    machine.install("tensorflow-cpu", "libtpu")
    backend, (notice,) = chosen()
    assert backend == machine.env["KERAS_BACKEND"] == "jax"
    assert "tensorflow cannot drive the TPU v5e" in notice
    assert obstacle() is None


def test_a_node_gets_tensorflow(machine):
    machine.env["COLAB_TPU_ADDR"] = "127.0.0.1:8470"
    machine.install("tensorflow")
    machine.set_keras_default("jax")
    assert choose_backend() == machine.env["KERAS_BACKEND"] == "tensorflow"
    assert obstacle() is None


def test_a_framework_that_may_hold_the_chip_already_is_kept(machine):
    machine.plug("0x005e")
    machine.install_tpu_tensorflow(libtpu="0.0.14")
    machine.set_keras_default("jax")
    machine.import_tensorflow()
    assert choose_backend() == "tensorflow"


@pytest.mark.parametrize(("device", "needed"), [("0x005e", False), (V5E, True), ("0x006f", True)])
def test_tensorflow_gets_its_plugin_from_v5e_on(machine, tmp_path, device, needed):
    machine.plug(device)
    machine.install_tpu_tensorflow(libtpu="0.0.14")
    assert chosen() == ("tensorflow", [])
    plugin = {
        "PJRT_DEVICE": "TPU",
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(tmp_path / "libtpu.so"),
    }
    assert {name: machine.env[name] for name in plugin if name in machine.env} == (
        plugin if needed else {}
    )
    assert obstacle() is None


def test_the_users_backend_wins_and_the_cpu_build_is_named(machine):
    machine.plug(V5E)
    machine.install("tensorflow", "libtpu")
    machine.env["KERAS_BACKEND"] = "tensorflow"
    assert choose_backend() == "tensorflow"
    assert "CPU build of TensorFlow" in obstacle()
    assert "set it to 'jax'" in obstacle()


def test_keras_imported_too_early_is_named(machine):
    machine.plug(V5E)
    machine.install("tensorflow", "libtpu")
    machine.import_keras("tensorflow")
    assert "Keras was already imported with tensorflow: restart" in obstacle()
    assert "KERAS_BACKEND" not in machine.env


def test_tensorflow_imported_before_its_plugin_is_named(machine):
    machine.plug(V5E)
    machine.install_tpu_tensorflow(libtpu="0.0.14")
    machine.import_tensorflow()
    assert "TensorFlow was already imported" in obstacle()


def test_a_backend_set_after_the_import_is_not_believed(machine):
    machine.import_keras("tensorflow")
    machine.env["KERAS_BACKEND"] = "jax"
    backend, (notice,) = chosen()
    assert backend == "tensorflow"
    assert "restart the kernel" in notice


@pytest.mark.parametrize(("platforms", "hidden"), [("cpu", True), ("tpu,cpu", False), ("", False)])
def test_jax_platforms_is_named(machine, platforms, hidden):
    machine.plug(V5E)
    machine.install("libtpu")
    machine.env["JAX_PLATFORMS"] = platforms
    assert ("JAX_PLATFORMS=cpu hides it" in obstacle()) if hidden else obstacle() is None


def test_a_missing_libtpu_is_named(machine):
    machine.plug(V5E)
    assert "%pip install 'jax[tpu]'" in obstacle()


def test_jax_cannot_drive_a_node(machine):
    machine.env["COLAB_TPU_ADDR"] = "127.0.0.1:8470"
    assert "only TensorFlow can drive a TPU node" in obstacle()
    assert "%pip install tensorflow" in obstacle()


def test_libtpu_is_held_against_what_tensorflow_requires(machine):
    machine.install_tpu_tensorflow(libtpu="0.0.17")
    assert libtpu_mismatch() is None
    machine.install_tpu_tensorflow(libtpu="0.1.2")
    assert "needs libtpu~=0.0.14, and 0.1.2 is installed" in libtpu_mismatch()


def test_other_backends_are_refused():
    with pytest.raises(TpuMagicError, match="'torch', and tpu_magic supports 'jax' and"):
        load_backend("torch")
