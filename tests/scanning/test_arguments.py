"""The right winner, the parameter space, and a clear refusal of each bad argument."""

import re
import sys

import numpy as np
import pytest
from support.scans import Calls, X, Y, formula, noticing, quick_scan, regression

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.common.notices import recording
from tpu_magic.scanning import searching
from tpu_magic.storage.ranking import infer_direction

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
HUGE = {name: list(range(10)) for name in "abcdefghijkl"}


def test_the_lowest_validation_loss_wins():
    result = quick_scan()
    assert (result.metric, result.direction) == ("val_loss", "min")
    assert result.best_params == {"a": 2, "b": 10}
    assert list(result.data.columns) == [
        *("round_epochs", "duration", "loss", "val_loss", "val_accuracy"),
        *("a", "b", "weight_count", "status", "error"),
    ]


def test_another_metric_ranks_the_stored_trials_anew():
    calls = Calls()
    assert quick_scan(calls, metric="val_accuracy").direction == "max"
    result = quick_scan(calls, metric="val_accuracy", direction="min")
    assert result.best_params == tpu_magic.load("quick").best_params == {"a": 1, "b": 20}
    assert len(calls.params) == 6


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("min", "val_loss mae val_mse root_mean_squared_error kl_divergence false_positives"),
        ("min", "accuracy_head_loss val_categorical_crossentropy"),
        ("max", "val_acc val_sparse_categorical_accuracy auc_1 val_AUC f1_score r2_score"),
        ("max", "mean_io_u cosine_similarity val_recall"),
        ("min", "dice_loss val_logloss word_error_rate loss_at_best_accuracy val_false_negatives"),
        ("max", "neg_log_loss val_neg_mean_squared_error val_error_accuracy accuracy_fn val_mIoU"),
        ("max", "precision_at_recall roc_auc_score val_f1score true_negative_rate dice_coef"),
        (None, "score acceleration my_metric score_fn dice loss_gap accuracy_std error_reduction"),
        (None, "neg_auc val_neg_loss one_minus_accuracy 1-auc epochs_to_90_accuracy inverse_mse"),
    ],
)
def test_directions(direction, names):
    assert {infer_direction(name) for name in names.split()} == {direction}


@pytest.mark.parametrize(
    "option",
    [
        {"metric": "val_acc"},
        {"metric": "val_acuracy"},
        {"performance_target": ["val_acc", 1, False]},
        {"reduction_method": "correlation"},
    ],
)
def test_a_wrong_metric_lists_the_real_ones_after_one_trial(option):
    calls = Calls()
    with pytest.raises(TpuMagicError, match=r"loss, val_accuracy, val_loss. Did you mean 'val_acc"):
        quick_scan(calls, **option)
    assert len(calls.params) == 1
    assert quick_scan(calls).details["reused"] == 1


def test_a_wrong_metric_does_not_spoil_a_stored_run():
    quick_scan()
    with pytest.raises(TpuMagicError, match="val_acc"):
        quick_scan(metric="val_acc")
    assert tpu_magic.load("quick").best_params == {"a": 2, "b": 10}


@pytest.mark.parametrize(
    ("option", "notice"),
    [({"keep": "best"}, "keep their last epoch"), ({"prune": "median"}, "none is pruned")],
)
def test_an_option_that_needs_the_metric_in_each_epoch_says_when_it_is_missing(option, notice):
    def model(*call):
        return {"own_loss": [1.0]}, regression(*call)[1]

    assert notice in noticing(model, {"rate": [0.1]}, metric="own_loss", **option)[1]


def test_grid_size_and_plan_are_shown_before_the_first_trial(capsys):
    def model(*arguments):
        print("TRAINING")
        return formula(*arguments)

    quick_scan(model, fraction_limit=0.34, disable_progress_bar=False)
    first = capsys.readouterr().out.partition("TRAINING")[0]
    assert re.search(r"6 combinations.*2 trials planned.*lowest val_loss", first)


@pytest.mark.parametrize(
    "values", [(16, 32, 64), (128, 64, 32), (0.1, 0.2, 0.3), (1e-2, 1e-3, 1e-4), (1, 2, 3)]
)
def test_a_tuple_that_looks_like_values_is_refused(values):
    with pytest.raises(TpuMagicError, match=re.escape(f"write a list: {list(values)}")):
        quick_scan(params={"c": values})


@pytest.mark.parametrize("bounds", [(0.5, 5, 10), (0, 0.5, 5), (2, 30, 10)])
def test_a_plain_range_runs(bounds):
    assert len(quick_scan(params={"c": bounds}).data) == bounds[2]


def test_ranges_arrays_and_repeated_values_are_lists():
    result = quick_scan(params={"a": range(2), "b": np.array([0.5]), "repeat": [1, 1]})
    assert result.data["a"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("grid", [HUGE, HUGE | {name: list(range(100)) for name in "mnopq"}])
def test_a_vast_grid_starts_with_a_round_limit(grid):
    result = quick_scan(params=grid, round_limit=3)
    assert len(result.data) == 3
    assert tpu_magic.load("quick").details["grid_size"] >= 10**12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"round_limt": 3}, "Did you mean `round_limit`"),
        ({"resume": True}, "again resumes"),
        ({"n_trials": 3}, "`n_trials`. Pass `round_limit=`.$"),
        ({"timeout": 3}, "`timeout`. Pass `time_limit=`"),
        ({"shuffle": False}, "`val_split` always shuffles"),
        ({"zzz": 1}, r"`zzz`. `help\(tpu_magic.scan\)` lists"),
        ({"params": {"a": range(10**9)}}, "1,000,000,000 trials.*round_limit"),
        ({"params": {"a": (0, 1, 10**9)}}, "1,000,000,000 values, and the most is 1,000,000"),
        ({"params": [{"a": [1]}, 3]}, "or a list of such dicts"),
        *(({"time_limit": bad}, "such as '90m'") for bad in ("60", "soon", "nat", "-2h", "0s")),
        ({"together": "yes"}, "`together` is 'yes'. Pass 'auto'"),
        ({"keep_models": 0}, "`keep_models` is 0"),
        ({"start_with": [1]}, r"`start_with` is \[1\].*such as"),
        ({"start_with": [{"c": 1}]}, "parameters are 'a' and 'b'"),
        ({"params": HUGE}, "1,000,000,000,000 trials.*round_limit.*fraction_limit"),
        ({"params": HUGE, "round_limit": 100_001}, "100,001 trials"),
        ({"params": HUGE, "round_limit": 3, "random_method": "sobol"}, "uniform_mersenne"),
        ({"params": {}}, "`params` is {}"),
        ({"params": {"a": 3}}, "'a' is 3. Give it a list"),
        ({"params": {"a": "relu"}}, "Give it a list"),
        ({"params": {"a": []}}, "no values"),
        ({"params": {"a": (16, 32)}}, r"write a list: \[16, 32\]"),
        ({"params": {"a": ("relu", "elu", "tanh")}}, "write a list"),
        ({"params": {1: [1]}}, "not text"),
        ({"model": lambda x, y: None}, "x_train, y_train, x_val, y_val, params"),
        ({"model": "f"}, "cannot be scanned"),
        ({"fraction_limit": 0.01}, "leaves no trial"),
        ({"fraction_limit": -1}, "`fraction_limit` is -1"),
        ({"round_limit": 0}, "`round_limit` is 0"),
        ({"boolean_limit": True}, "Pass a function"),
        ({"time_limit": 60}, "`time_limit` is 60"),
        ({"performance_target": ["val_loss", 0.1]}, "lower is better"),
        ({"random_method": "sobel"}, "'sobol'"),
        ({"reduction_method": "forest"}, "'forrest'"),
        ({"reduction_method": "local_strategy"}, "'local_strategy'` is not supported"),
        ({"seed": "1"}, "`seed` is '1'"),
        ({"keep": "first"}, "'last', 'best'"),
        ({"fresh": "False"}, "`fresh` is 'False'. Pass True or False"),
        ({"metric": "error"}, "a column of the table's own"),
        ({"direction": "up"}, "'min' or 'max'"),
        ({"metric": "sharpe", "keep": "best"}, "direction="),
        ({"performance_target": ["val_loss", 0.1, False]}, "a higher 'val_loss' is better"),
        ({"reduction_method": "trees", "minimize_loss": True}, "a lower 'val_acc' is better"),
        ({"reduction_method": "trees", "reduction_metric": "sharpe"}, "`minimize_loss=True`"),
        ({"search": "bayes"}, "'grid', 'random', 'tpe'"),
        ({"search": "tpe", "reduction_method": "trees"}, "only on a grid"),
        ({"prune": True}, "'median', 'hyperband'"),
        ({"directory": 3}, "`directory` is 3"),
        ({"val_split": 30}, "`val_split` is 30"),
        ({"x": X[:1], "y": Y[:1]}, "leaves nothing"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"y": Y[:39]}, "`x` has 40 rows and `y` has 39"),
        ({"x": [X, X[:5]]}, r"`x\[1\]` has 5"),
        ({"x": [[1, 2], [3]], "y": [0, 1]}, "differ in length"),
        ({"x": "data.csv"}, "has no rows"),
        ({"x": None}, "`x` is None"),
        ({"x_val": X}, "`y_val` is missing"),
        ({"y_val": Y}, "`x_val` is missing"),
        ({"x": iter([])}, "Pass `y=None`"),
        *(({"name": name}, "plain folder name") for name in ("../out", "/tmp/x", "", "a/../..")),
        *(({"name": name}, "plain folder name") for name in (".", "..\\out", "C:\\out", None)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(TpuMagicError, match=message):
        quick_scan(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("search", ["grid", "tpe"])
def test_a_huge_range_with_a_round_limit_runs_and_resumes(search):
    options = {"params": {"a": range(5, 10**12, 10)}, "search": search}
    quick_scan(round_limit=2, **options)
    result = quick_scan(round_limit=4, **options)
    assert result.details["reused"] == 2
    assert (result.data["a"] % 10).tolist() == [5] * 4


def test_a_misspelt_value_first_in_its_list_does_not_end_the_scan(monkeypatch):
    def model(*call):
        return {"val_loss": {"relu": 1}[call[4]["activation"]]}

    params = {"activation": ["relo", "relu"], "a": range(5)}
    assert quick_scan(model, params).data["status"].tolist() == ["failed"] * 5 + ["completed"] * 5
    monkeypatch.setattr(searching, "_PATIENCE_SECONDS", 0)  # As if each took long to fail.
    with recording() as notices, pytest.raises(KeyError):
        quick_scan(model, params, fresh=True)
    assert "first 3 trials all failed" in notices[-1]
    assert "All have activation='relo': if that is the cause, correct or remove it" in notices[-1]


def test_a_boolean_limit_that_rejects_everything():
    with pytest.raises(TpuMagicError, match="True for the points to keep"):
        quick_scan(boolean_limit=lambda params: False)


@pytest.mark.parametrize("option", [{"search": "tpe"}, {"prune": "median"}])
def test_a_missing_optuna_says_what_to_install(option, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(TpuMagicError, match=r"tpu_magic\[optuna\]"):
        quick_scan(**option)


def test_a_missing_argument_is_named():
    with pytest.raises(TypeError, match=r"^missing a required argument: 'experiment_name'"):
        tpu_magic.scan(X, Y, {"a": [1]}, formula)
