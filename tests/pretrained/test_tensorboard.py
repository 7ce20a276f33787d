"""Keras's TensorBoard callback, which needs TensorFlow even on JAX."""

import keras
import pytest
from support.fitting import assert_close, classifier, on, rows_of


def logged(folder, **options):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    board, (x, y, _) = keras.callbacks.TensorBoard(folder, **options), rows_of(24)
    classifier().fit(x, y, 8, 2, 0, [board], validation_data=(x, y), shuffle=False)
    events = {
        part: EventAccumulator(f"{folder}/{part}").Reload() for part in ("train", "validation")
    }
    return {
        f"{part} {tag}": [
            (event.step, make_ndarray(event.tensor_proto)) for event in own.Tensors(tag)
        ]
        for part, own in events.items()
        for tag in own.Tags()["tensors"]
        if tag != "keras"
    }


@pytest.mark.parametrize(("options", "is_fast"), [({}, True), ({"update_freq": 2}, False)])
def test_by_epochs_it_stays_on_the_fast_path_and_logs_what_plain_keras_does(
    options, is_fast, runtime
):
    with on(1) as context:
        ours = logged("ours", **options)
    assert (context.ordinary_reason is None) == is_fast
    assert len(ours["train epoch_loss"]) == 2
    assert_close(ours, logged("plain", **options))
