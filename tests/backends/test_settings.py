"""Keras's global settings: through `clear_session()`, and on their way to a trial or a worker."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tpu_magic import TpuMagicError
from tpu_magic.cluster.pickling import pack_function


@pytest.fixture
def keras(runtime):
    import keras

    from tpu_magic.backends.settings import Settings

    with Settings.current().applied():
        yield keras


def change_everything(keras):
    config = keras.config
    config.set_floatx("float16")
    config.set_epsilon(1e-3)
    config.set_image_data_format("channels_first")
    config.set_max_epochs(3)
    config.set_max_steps_per_epoch(4)
    config.set_dtype_policy("mixed_bfloat16")
    config.disable_flash_attention()
    config.disable_interactive_logging()
    config.disable_traceback_filtering()


def seen(keras):
    names = "floatx epsilon image_data_format max_epochs max_steps_per_epoch dtype_policy"
    switches = "flash_attention interactive_logging traceback_filtering"
    getters = [*names.split(), *(f"is_{switch}_enabled" for switch in switches.split())]
    return {name: str(getattr(keras.config, name)()) for name in getters}


def test_settings_survive_clear_session_in_the_scope(runtime, keras):
    change_everything(keras)
    expected = seen(keras)
    with runtime.scope(), keras.saving.custom_object_scope({"mine": seen}):
        keras.backend.clear_session(free_memory=False)
        assert seen(keras) == expected
        assert keras.saving.get_registered_object("mine") is seen


def test_what_a_block_sets_ends_with_it(keras):
    from tpu_magic.backends.settings import Settings

    before = seen(keras)
    with Settings.current().applied():
        change_everything(keras)
        assert all(value != before[name] for name, value in seen(keras).items())
    assert seen(keras) == before


def test_settings_travel_with_a_function(keras):
    from tpu_magic.backends.settings import Settings

    with Settings.current().applied():
        change_everything(keras)
        expected = seen(keras)
        packed = pack_function(lambda: None, "model")
        with (
            keras.saving.custom_object_scope({"lock": threading.Lock()}),
            pytest.raises(TpuMagicError, match=r"cannot be pickled.*custom objects"),
        ):
            pack_function(lambda: None, "model")

    def on_arrival():
        packed.load()
        return seen(keras)

    with ThreadPoolExecutor(1) as worker:
        assert worker.submit(on_arrival).result() == expected


@pytest.mark.jax
def test_the_precision_of_products_travels_too(keras):
    import jax

    with jax.default_matmul_precision("highest"):
        packed = pack_function(lambda: None, "model")
    assert jax.config.jax_default_matmul_precision is None
    packed.load()
    assert jax.config.jax_default_matmul_precision == "highest"
