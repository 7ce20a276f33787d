"""Evaluations whose rows or statistics are their own still train together."""

import keras
import numpy as np
import pytest
from support.together import RATES, assert_agree, fit, network, run

from tpu_magic.fitting.on_jax import group, widths

pytestmark = [pytest.mark.jax, pytest.mark.usefixtures("runtime")]

ROWS = np.arange(44)
FOLDS = [(ROWS[:32], ROWS[32:]), (ROWS[12:], ROWS[:12]), (ROWS[:31], ROWS[31:])]


def scaled(x, y, x_val, y_val, params):
    model, mean = network(params), x.mean(0)
    weights = {label: 1 / (1 + np.mean(y == label)) for label in range(3)}
    data = x - mean, y, x_val - mean, y_val
    return fit(model, data, params.get("epochs", 3), batch_size=8, class_weight=weights), model


def drawn(x, y, x_val, y_val, params):
    model, rows = network(params), np.random.choice(len(x), params.get("rows", 32))
    data = x[rows], y[rows], x_val, y_val
    return fit(model, data, params.get("epochs", 3), batch_size=8), model


@pytest.mark.parametrize("devices", [1, 4])
def test_folds_with_their_own_scaling_and_class_weights(devices):
    ran = run(scaled, folds=FOLDS, devices=devices)
    assert (ran.together, ran.note) == (3, "")
    assert_agree(ran, run(scaled, together=1, folds=FOLDS))


def test_drawn_rows_follow_their_evaluation_into_a_lane_that_falls_free():
    points = [{"rate": 0.1, "epochs": 1 + n % 3, "rows": 32 - n % 2} for n in range(7)]
    ran = run(drawn, points, together=4)
    assert ran.together == 4
    assert_agree(ran, run(drawn, points, 1))


def test_tables_are_stacked_once_however_many_epochs_there_are(monkeypatch):
    shapes, stack = [], group._stack

    def noting(*arguments):
        whole = stack(*arguments)
        shapes.extend(array.shape for array in keras.tree.flatten(whole))
        return whole

    monkeypatch.setattr(group, "_stack", noting)
    assert run(drawn, [{"rate": 0.1, "epochs": epochs} for epochs in (2, 4, 6, 6)]).together == 4
    assert shapes.count((4, 32, 4)) == 1


@pytest.mark.parametrize("fitting", [2, 0])
def test_no_more_train_together_than_their_tables_allow(monkeypatch, fitting):
    table_bytes = 32 * (4 + 1) * 4
    share = widths.on_cpu.GROUP_BYTES // ((fitting + 0.5) * table_bytes)
    monkeypatch.setattr(widths, "_STACKS_OF_TABLES", int(share))
    ran = run(drawn)
    assert ran.together == max(fitting, 1)
    assert ("rows of its own" in ran.note) == (not fitting)
    assert_agree(ran, run(drawn, together=1))


def test_a_normalization_that_is_adapted_to_each_fold(runtime):
    def function(*arguments):
        normalization = keras.layers.Normalization()
        normalization.adapt(arguments[0][:, [0, 1, 2, 3, 0, 1]])
        model = network(arguments[-1], normalization)
        return fit(model, arguments[:4], batch_size=8), model

    ran = run(function, RATES, folds=FOLDS, devices=runtime.replicas)
    assert (ran.together, ran.note) == (3, "")
    assert_agree(ran, run(function, together=1, folds=FOLDS))
