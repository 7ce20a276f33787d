"""Talos's arguments mean what they mean to the real `talos.Scan`."""

from datetime import datetime, timedelta

import numpy as np
import pytest
import talos
from support.scans import GRID, Calls, X, Y, formula, noticing, points, quick_scan
from talos.parameters.ParamSpace import ParamSpace

from tpu_magic import TpuMagicError

pytestmark = pytest.mark.usefixtures("runtime")
WIDE = {"a": [0, 1, 2, 3, 4, 5], "b": (10, 50, 4)}


@pytest.fixture(autouse=True)
def _without_source_snapshots(monkeypatch):
    """Talos lists every installed file for each scan, which takes seconds and picks no trial."""
    empty = {"directory": "sources", "modules": {}}
    monkeypatch.setattr("talos.experiment.runner.snapshot_sources", lambda *arguments: empty)


def both(params=WIDE, x=X, y=Y, **options):
    """The calls that Talos makes and its result, then ours."""
    theirs, ours = [], []

    def recorder(calls):
        def model(*arguments):
            calls.append(arguments)
            return formula(*arguments)

        return model

    options = {"seed": 7, "disable_progress_bar": True, "clear_session": False, **options}
    real = talos.Scan(x, y, params, recorder(theirs), "theirs", **options)
    return theirs, real, ours, quick_scan(recorder(ours), params, x, y, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"params": GRID},
        {"params": {"a": (0.5, 5, 10), "b": (2, 5, 2)}, "round_limit": 3},
        {"fraction_limit": 0.2},
        {"fraction_limit": 0.1, "round_limit": 20},
        {"fraction_limit": 2},
        {"round_limit": 8, "boolean_limit": lambda p: p["a"] % 2 == 0},
        {"performance_target": ["val_loss", 1.15, True]},
        {"performance_target": ["val_accuracy", 0.9, False]},
        *(
            {"round_limit": 3, "random_method": method}
            for method in ("sobol", "halton", "latin_matrix", "latin_improved", "korobov_matrix")
        ),
    ],
    ids=repr,
)
def test_the_same_trials_run_in_the_same_order(options):
    theirs, _, ours, _ = both(**options)
    assert theirs
    assert [call[4] for call in ours] == [call[4] for call in theirs]


@pytest.mark.parametrize(
    "data",
    [
        {"val_split": 0.25},
        {"x": [X, X * 2], "multi_input": True},
        {"x": {"left": X, "right": X * 2}, "y": [Y, Y * 3]},
        {"x_val": X[:5], "y_val": Y[:5]},
    ],
    ids=list,
)
def test_the_split_is_the_same(data):
    theirs, _, ours, _ = both({"a": [1]}, **data)
    np.testing.assert_equal(ours[0][:4], theirs[0][:4])


def test_the_table_has_talos_names():
    _, real, _, result = both({"a": [1, 2], "loss": ["mse"], "duration": [5]})
    shared = ["round_epochs", "loss", "val_loss", "val_accuracy", "a"]
    shared += ["param__loss", "param__duration"]
    assert result.data[shared].equals(real.data[shared].astype(result.data[shared].dtypes))
    assert result.round_history == real.round_history
    assert result.learning_entropy.equals(real.learning_entropy)
    assert list(result.round_times) == list(real.round_times)
    assert result.best_params == {"a": 2, "loss": "mse", "duration": 5}
    ask = {"metric": "val_loss", "exclude": [], "ascending": True}
    best = talos.Analyze(result).best_params(**ask)
    assert best.tolist() == talos.Analyze(real).best_params(**ask).tolist()


def drop_the_worst_b(scan):
    return "b", int(scan.data.groupby("b")["val_loss"].mean().idxmax())


def keep_small_a(scan):
    scan.param_object.remove_ge("a", scan.round_params["a"] + 1)
    return scan


@pytest.mark.parametrize(
    "method", ["correlation", "pearson", "trees", "forrest", drop_the_worst_b, keep_small_a]
)
def test_reducers_drop_the_same_trials(method):
    theirs, _, ours, _ = both(
        {"a": [0, 1, 2, 3], "b": [10, 200, 900, 950]},
        round_limit=16,
        reduction_method=method,
        reduction_interval=6,
        reduction_window=6,
        reduction_metric="val_loss",
        minimize_loss=True,
    )
    assert 6 <= len(theirs) < 16
    assert [call[4] for call in ours] == [call[4] for call in theirs]


def test_a_reducer_follows_the_metric_s_direction():
    options = {"reduction_method": "correlation", "reduction_interval": 6}
    options["params"] = {"a": [0, 1, 2, 3], "b": [10, 200, 900, 950]}
    told = quick_scan(name="told", reduction_metric="val_loss", minimize_loss=True, **options)
    assert points(quick_scan(reduction_metric="val_loss", **options)) == points(told)
    assert len(told.data) < 16


def test_a_resumed_scan_is_reduced_like_an_unbroken_one():
    options = {"reduction_method": drop_the_worst_b, "reduction_interval": 4, "params": WIDE}
    unbroken = quick_scan(Calls(), name="unbroken", **options)
    calls = Calls()
    calls.faults[6] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        quick_scan(calls, **options)
    assert points(quick_scan(calls, **options)) == points(unbroken)
    assert len(unbroken.data) < 24


def test_gamify_obeys_its_file(tmp_path):
    def model(*arguments):
        for path in tmp_path.glob("quick/run-001/gamify.json"):
            path.write_text(path.read_text().replace('["active", 0, "a", "3"]', '["disabled"]'))
        return formula(*arguments)

    assert set(quick_scan(model, reduction_method="gamify").data["a"]) == {1, 2}


def test_a_typo_in_gamify_s_file_leaves_the_scan_running(tmp_path):
    def model(*arguments):
        for path in tmp_path.glob("quick/run-001/gamify.json"):
            path.write_text("{,}")
        return formula(*arguments)

    result, said = noticing(model, reduction_method="gamify")
    assert (len(result.data), "gamify.json" in said) == (6, True)


def test_a_param_space_is_taken_as_it_stands():
    space = ParamSpace(WIDE, round_limit=4, seed=3)
    assert points(quick_scan(params=space)) == [tuple(row) for row in space.param_space]


def test_no_trial_starts_after_the_time_limit():
    def in_minutes(minutes):
        return f"{datetime.now() + timedelta(minutes=minutes):%Y-%m-%d %H:%M}"

    result, said = noticing(time_limit=in_minutes(-1))
    assert result.data.empty
    assert "`time_limit` has passed, with 6 trials not run" in said
    with pytest.raises(TpuMagicError, match="No trial"):
        _ = result.best_params
    assert len(quick_scan(time_limit=in_minutes(30)).data) == 6


def test_a_met_target_stays_met():
    calls = Calls()
    for _ in range(2):
        quick_scan(calls, performance_target=["val_loss", 0.1, True])
    assert len(calls.params) == 3


def test_print_params(capsys):
    quick_scan(params={"a": [1, 2]}, print_params=True)
    assert capsys.readouterr().out == "{'a': 1}\n{'a': 2}\n"


def test_a_dict_of_metrics_may_be_returned():
    result = quick_scan(lambda *call: {"val_loss": call[4]["a"]}, {"a": [2, 1]})
    assert result.best_params == {"a": 1}
