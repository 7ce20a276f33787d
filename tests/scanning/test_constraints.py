"""`constraints`, `weight_count`, `load_model` and `pareto`."""

import keras
import numpy as np
import optuna
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scans import Calls, linear_model, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.search.result_tables import front_of

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("runtime")]
UNITS = {"units": [1, 2, 3, 4]}


class Sized(Calls):
    """More units give a lower loss and a lower recall. The model has 5 * units + 1 weights."""

    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        units = arguments[4]["units"]
        scores = {"val_loss": [1 / units + np.random.rand() / 100], "val_recall": [1 - units / 10]}
        is_search = "confirm" not in tpu_magic.trial().folder.name
        return scores, linear_model(0.1, keras.layers.Dense(units)) if is_search else None


def test_every_place_names_the_same_winner_live_and_after_load():
    calls, options = Sized(), {"constraints": ["val_recall >= 0.75"], "seed": 0}
    assert quick_scan(calls, UNITS, seed=0).best_params == {"units": 4}
    result = quick_scan(calls, UNITS, confirm=3, keep_models=3, **options)
    assert result.details["reused"] == 4
    for shown in result, tpu_magic.load("quick"):
        assert shown.data["weight_count"].tolist() == [6, 11, 16, 21]
        assert shown.best_params == {"units": 2}
        assert shown.confirmation["trial"].tolist() == [1, 0]
        assert shown.best_model().count_params() == 11
        assert shown.best_model("val_loss", asc=True).count_params() == 11
        assert shown.ensemble(2).count_params() == 11 + 6
        assert "Trial 1 wins" in repr(shown)
        assert "wins if val_recall >= 0.75" in " ".join(repr(shown).split())
        with pytest.raises(TpuMagicError, match="keep_models"):
            shown.load_model(3)
    assert tpu_magic.runs("quick")["best"][0] == result.data["val_loss"][1]


def test_where_none_meets_them_the_nearest_is_named():
    result, said = noticing(Sized(), UNITS, constraints="val_recall > 0.95", save_weights=False)
    nearest = "The nearest is trial 0, with 0.9 for `val_recall > 0.95`"
    assert nearest in said
    assert nearest in " ".join(repr(tpu_magic.load("quick")).split())
    with pytest.raises(TpuMagicError, match=nearest):
        _ = result.best_params


@pytest.mark.parametrize("text", ["val_loss", "val_loss < x", "0.1 < val_loss", "a < nan", 3])
def test_anything_but_a_column_an_operator_and_a_number_is_refused(text):
    with pytest.raises(TpuMagicError, match=r"such as \['val_recall >= 0.9'\]"):
        quick_scan(constraints=[text])


def test_a_misspelt_column_names_the_likely_one_after_one_trial():
    calls = Calls()
    with pytest.raises(TpuMagicError, match="Did you mean 'val_accuracy'"):
        quick_scan(calls, constraints=["val_acuracy > 0"])
    assert len(calls.params) == 1


@pytest.mark.parametrize(
    ("constraint", "winner"), [("a != 2", 1), ("val_loss_std == 0", 2), ("round_epochs<=2", 2)]
)
def test_any_numeric_column_can_be_constrained(constraint, winner):
    assert quick_scan(cv=2, constraints=[constraint]).best_params["a"] == winner


def test_several_constraints_all_hold():
    parsed = {"constraints": ["a > 1", " b < 20"]}
    assert quick_scan(**parsed).best_params == {"a": 2, "b": 10}


def test_a_size_limit_judges_the_returned_model_and_not_its_teacher():
    def model(x_train, y_train, x_val, y_val, params):
        linear_model(0.01, keras.layers.Dense(9)).fit(x_train, y_train, verbose=0)
        student = linear_model(0.01, keras.layers.Dense(params["units"]))
        return {"val_loss": [1 / params["units"]]}, student

    result = quick_scan(model, {"units": [1, 3]}, constraints=["weight_count <= 10"])
    assert (result.data["weight_count"].tolist(), result.best_params) == ([6, 16], {"units": 1})


def test_a_parameter_called_weight_count_keeps_its_column():
    result = quick_scan(params={"weight_count": [7, 9]}, constraints=["weight_count > 8"])
    assert (result.data["weight_count"].tolist(), result.best_params) == (
        [7, 9],
        {"weight_count": 9},
    )


def test_tpe_learns_where_the_constraints_are_met():
    def share_within(**options):
        params = {"a": optuna.distributions.FloatDistribution(2, 12)}
        result = quick_scan(params=params, search="tpe", round_limit=40, seed=0, **options)
        return (result.data["val_accuracy"][20:] < 0.15).mean()

    assert share_within(constraints=["val_accuracy < 0.15"], name="within") > 0.5 > share_within()


def test_pareto_gives_the_possible_winners_that_none_beats():
    result = quick_scan()
    assert result.pareto(val_loss="min", a="max").index.tolist() == [2, 4]
    assert result.pareto(val_loss="min").equals(result.data.loc[[2]])
    limited = quick_scan(constraints=["b > 10"])
    assert limited.pareto(val_loss="min", a="max").index.tolist() == [3, 5]
    with pytest.raises(TpuMagicError, match="Did you mean 'val_loss'"):
        result.pareto(val_los="min")
    with pytest.raises(TpuMagicError, match="'min' or 'max'"):
        result.pareto(val_loss="low")


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=12))
def test_the_front_is_that_of_comparing_all_pairs(rows):
    def is_beaten(row):
        return any(other != row and np.less_equal(other, row).all() for other in rows)

    expected = [place for place, row in enumerate(rows) if not is_beaten(row)]
    assert sorted(front_of(pd.DataFrame(rows))) == expected
