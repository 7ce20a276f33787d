"""A `fit` on a grain data set goes on from its saved epoch."""

import os

import keras
import numpy as np
import pytest
from support.scans import X, Y, linear_model, noticing, quick_scan

from tpu_magic.evaluation.progress import saving

grain = pytest.importorskip("grain")
pytestmark = pytest.mark.usefixtures("runtime")


def interrupt(epoch, logs):
    if os.environ.get("_INTERRUPT_AT") == str(epoch):
        raise KeyboardInterrupt


def model(x, y, x_val, y_val, params):
    net, stop = linear_model(), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    return net.fit(x, validation_data=x_val, epochs=4, callbacks=[stop], verbose=0), net


@pytest.mark.parametrize("kind", ["map", "iter"])
def test_it_goes_on_to_the_history_of_an_unbroken_run(monkeypatch, kind):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(saving, "LARGEST_SHARE_OF_TIME", np.inf)
    rows = grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(seed=0)
    data = (rows if kind == "map" else rows.to_iter_dataset()).batch(20)
    arguments, options = (model, {"a": [1]}, data, None), {"x_val": data, "seed": 0}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setenv("_INTERRUPT_AT", "2")
        quick_scan(*arguments, **options)
    result, said = noticing(*arguments, **options)
    assert "goes on after epoch 2" in said
    assert "reads its stream from the start" in said
    assert result.round_history == quick_scan(*arguments, "unbroken", **options).round_history
