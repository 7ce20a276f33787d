"""What a scan's trials share on the devices, and the settings that they start with."""

import keras
import pandas as pd
import pytest
from support.scans import X, Y, linear_model, quick_scan

from tpu_magic.backends.settings import Settings
from tpu_magic.common.process import process_state
from tpu_magic.fitting import device_memory

pytestmark = [
    pytest.mark.usefixtures("runtime"),
    pytest.mark.filterwarnings("ignore::tpu_magic.TpuMagicWarning"),
]


def one_epoch(x_train, y_train, x_val, y_val, params):
    model = linear_model()
    return model.fit(x_train, y_train, 24, verbose=0, validation_data=(x_val, y_val)), model


@pytest.mark.jax
def test_folds_share_one_table_and_their_programs():
    device_memory.drop_tables()
    process_state().pop("JAX programs", None)
    folds = [(range(rows), range(32, 40)) for rows in (25, 26)]
    folds.append((range(8, 33), range(8)))
    folds = [(list(training), list(validation)) for training, validation in folds]
    scan = quick_scan(
        one_epoch, {"a": [1]}, pd.DataFrame(X), pd.Series(Y[:, 0]), cv=folds, together=1
    )
    assert list(scan.folds["status"]) == ["completed"] * 3
    shapes = sorted(tuple(array.shape) for array in device_memory.shared_arrays().values())
    assert shapes == [(64, 1), (64, 3)]  # A small table is padded.
    # Training, with its short batches, and validation.
    assert len(process_state()["JAX programs"]) == 2


@pytest.mark.jax
def test_a_trial_that_runs_out_of_memory_streams_before_it_fails():
    def hungry(x_train, y_train, x_val, y_val, params):
        trained = one_epoch(x_train, y_train, x_val, y_val, params)
        if params["needs"] == "too much" or device_memory.shared_arrays():
            raise RuntimeError("RESOURCE_EXHAUSTED: Attempting to allocate 9.5G.")
        return trained

    options = {"seed": 0, "together": 1, "val_split": 0.4}
    scan = quick_scan(hungry, {"needs": ["the table's memory", "too much"]}, **options)
    assert list(scan.data["status"]) == ["completed", "failed"]
    roomy = quick_scan(one_epoch, {"needs": ["the table's memory"]}, name="roomy", **options)
    assert scan.data["val_loss"][0] == pytest.approx(roomy.data["val_loss"][0], rel=1e-5)


def test_each_trial_starts_with_the_settings_of_the_scan():
    def meddling(x_train, y_train, x_val, y_val, params):
        is_off = keras.config.is_flash_attention_enabled() is False
        logs = {"val_loss": [keras.config.epsilon()], "flash_is_off": [float(is_off)]}
        keras.config.set_epsilon(1.0)
        keras.config.enable_flash_attention()
        return logs, None

    with Settings.current().applied():
        keras.config.set_epsilon(0.25)
        keras.config.disable_flash_attention()
        scan = quick_scan(meddling, {"a": [1, 2]})
        assert keras.config.epsilon() == 0.25
    assert scan.data[["val_loss", "flash_is_off"]].to_numpy().tolist() == [[0.25, 1]] * 2
