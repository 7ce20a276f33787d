"""Everything listed here is kept for ever. Add to it with care, and never take from it."""

import inspect
import json
import subprocess
import sys
from importlib import resources

import pytest

import tpu_magic
from tpu_magic.magics import flags

pytestmark = pytest.mark.once

SCAN_OWN_OPTIONS = (
    "metric=None, direction=None, directory='.', keep='last', retry=False, fresh=False, "
    "search='grid', prune=None, fast=True, workers=None, cluster=None, "
    "ignore_changes=(), cv=None, groups=None, repeats=1, confirm=None, together='auto', "
    "start_with=None, keep_models=None, refit=None, constraints=()"
)
SIGNATURES = {
    "connect": "(*, emulate=None)",
    "scan": (
        "(x, y, params, model, experiment_name, *, x_val=None, y_val=None, val_split=0.3, "
        "multi_input=False, random_method='uniform_mersenne', seed=None, performance_target=None, "
        "fraction_limit=None, round_limit=None, time_limit=None, boolean_limit=None, "
        "reduction_method=None, reduction_interval=50, reduction_window=20, "
        "reduction_threshold=0.2, reduction_metric='val_acc', minimize_loss=False, "
        "disable_progress_bar=False, print_params=False, clear_session=True, save_weights=True, "
        f"save_models=False, {SCAN_OWN_OPTIONS})"
    ),
    "load": "(path, *, all_trials=False)",
    "runs": "(path)",
    "trial": "()",
    "train": (
        "(build, x, y, *, epochs, batch_size, validation_data=None, workers=2, "
        "parameter_servers=0, cluster=None, checkpoints=None, seed=None)"
    ),
    "windows": "(series, length, *, horizon=1, stride=1)",
    "follow": "(checkpoints, x, y, *, every=1.0, delay=0.0, timeout=None)",
}
CLASSES = ["Runtime", "ScanResult", "TpuMagicError", "TpuMagicWarning"]


def signature(function):
    """Without annotations, and without a `**` that only serves to refuse unknown options."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind is not each.VAR_KEYWORD
    ]
    return str(inspect.Signature(parameters))


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_names():
    assert set(tpu_magic.__all__) == public(tpu_magic) == {*SIGNATURES, *CLASSES}
    assert issubclass(tpu_magic.TpuMagicError, Exception)
    assert issubclass(tpu_magic.TpuMagicWarning, UserWarning)
    assert not hasattr(tpu_magic, "Scan")


def test_the_package_ships_its_types():
    assert resources.files(tpu_magic).joinpath("py.typed").is_file()


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert signature(getattr(tpu_magic, name)) == SIGNATURES[name]


def test_runtime(runtime):
    assert type(runtime) is tpu_magic.Runtime
    assert public(runtime) == {"kind", "backend", "replicas", "strategy", "scope"}
    assert public(runtime.strategy) == {"scope", "num_replicas_in_sync", "extended"}


def test_scan_result(runtime):
    import keras

    def trial(x_train, y_train, x_val, y_val, params):
        history = keras.callbacks.History()
        history.history = {"val_loss": [1.0]}
        return history, keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    result = tpu_magic.scan([[0.0]] * 10, [0.0] * 10, {"a": [1]}, trial, "surface")
    read_by_talos = {"x", "y", "models", "artifacts", "parameter_columns", "run_dir"}
    documented_by_talos = {
        *("evaluate_models", "learning_entropy", "round_times", "saved_models", "saved_weights")
    }
    assert public(result) == read_by_talos | documented_by_talos | {
        *("data", "round_history", "details", "params", "metric", "direction", "best_params"),
        *("best_model", "selection", "to_html", "path", "folds", "confirmation"),
        *("out_of_fold", "best_models", "ensemble", "advice", "next_params"),
        *("load_model", "pareto"),
    }
    assert {"a", "val_loss", "round_epochs", "duration", "status", "error"} <= set(result.data)
    assert result.data["weight_count"].tolist() == [2]
    assert signature(result.load_model) == "(trial, custom_objects=None)"
    assert list(inspect.signature(result.pareto).parameters) == ["directions"]
    assert list(result.folds)[:5] == ["trial", "fold", "repeat", "round_epochs", "status"]
    assert list(result.advice) == ["kind", "parameter", "message"]
    assert signature(result.out_of_fold) == "(trial=None)"
    assert (signature(result.best_models), signature(result.ensemble)) == ("(n)", "(n=1)")
    assert signature(result.to_html) == "(path)"
    assert signature(result.best_model) == (
        "(metric=None, asc=None, saved=False, custom_objects=None)"
    )


def test_trial():
    assert public(tpu_magic.trial()) == {"number", "fold", "repeat", "folder", "report"}
    assert signature(tpu_magic.trial().report) == "(value, step)"


def test_flags_mirror_the_options():
    parameters = inspect.signature(tpu_magic.scan).parameters.values()
    options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    not_text = {"x_val", "y_val", "groups", "start_with", "boolean_limit", "performance_target"}
    assert set(flags.of_scan()) == options - not_text
    assert list(flags.TPU) == ["emulate"]


def test_magics():
    script = """
import json
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
def magics():
    kinds = shell.magics_manager.magics
    return {f"{kind} {name}" for kind in kinds for name in kinds[kind]}
before = magics()
shell.run_line_magic("load_ext", "tpu_magic")
added = magics() - before
shell.run_line_magic("unload_ext", "tpu_magic")
print(json.dumps([sorted(added), sorted(magics() - before)]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert json.loads(output) == [["cell tpu", "cell tpu_scan", "line tpu"], []]
