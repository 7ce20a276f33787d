"""Which run a scan goes on with, and what it says when it starts another."""

from dataclasses import replace

import pandas as pd
import pytest
from support.identities import cell
from support.old_runs import as_format_1
from support.scans import GRID, X, formula, noticing, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, storage
from tpu_magic.common.notices import recording
from tpu_magic.identity.resuming import say_if_device_differs

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
CELL = """
logdir, RATE = "monday", 1
def model(x_train, y_train, x_val, y_val, params):
    return {"val_loss": RATE * len(logdir), "rows": float(y_val.sum())}
"""


def model(*edits):
    source = CELL
    for old, new in edits:
        source = source.replace(old, new)
    return cell(source)["model"]


FRIDAY, SUNDAY, FASTER = ("monday", "friday"), ("monday", "sunday"), ('", 1', '", 2')


def test_the_notice_compares_with_the_nearest_run_and_its_advice_works():
    quick_scan(model())
    quick_scan(model(FASTER), val_split=0.5)
    _, said = noticing(model(FRIDAY), round_limit=1)
    assert "Starting run-003 beside run-001" in said
    assert "`logdir` changed" in said
    assert "`ignore_changes=['logdir']` goes on with run-001" in said

    for day in FRIDAY, SUNDAY:
        result, said = noticing(model(day), ignore_changes=["logdir"])
        assert (result.path.name, result.details["reused"]) == ("run-001", 6)
        assert "in spite of a change in `logdir`" in said
        assert storage.read_run(result.path).session.ignored == ["logdir"]
    assert quick_scan(model(SUNDAY, FASTER), ignore_changes=["logdir"]).details["reused"] == 0


def test_an_ignored_name_does_not_lead_back_behind_a_fresh_start():
    quick_scan(model(), seed=1)
    quick_scan(model(FRIDAY), seed=1, fresh=True, round_limit=1)
    assert quick_scan(model(SUNDAY), seed=1, ignore_changes="logdir").path.name == "run-002"


def test_true_ignores_code_and_variables_but_not_the_data():
    first = quick_scan(model())
    edited = model(FASTER, ("RATE *", "RATE +"))
    assert quick_scan(edited, ignore_changes=True).path == first.path
    assert storage.read_run(first.path).session.ignored == ["the model function", "RATE"]
    result, said = noticing(edited, x=X + 1, ignore_changes=True)
    assert result.details["reused"] == 0
    assert "at random, give that a seed" in said


@pytest.mark.parametrize("value", [3, [3], ["log dir"], {"logdir": True}, [model()]])
def test_a_bad_ignore_changes_is_refused_before_anything_is_made(value, tmp_path):
    with pytest.raises(TpuMagicError, match=r"`ignore_changes` is .*\['logdir'\]"):
        quick_scan(ignore_changes=value)
    assert not any(tmp_path.iterdir())


def test_settings_whose_missing_attributes_raise_a_key_error():
    source = "class Config(dict): __getattr__ = dict.__getitem__\nconfig = Config(rate=%d)\n"
    source += "def model(*call): return {'val_loss': config.rate}"
    scans = [noticing(cell(source % rate)["model"]) for rate in (1, 1, 2)]
    assert [result.details["reused"] for result, _ in scans] == [0, 6, 0]
    assert ": `config` changed." in scans[2][1]


def test_a_misspelt_name_is_pointed_out():
    assert "Did you mean 'logdir'?" in noticing(model(), ignore_changes=["log_dir"])[1]


def test_an_edit_inherits_the_seed_and_a_fresh_start_draws_one():
    first, edited = quick_scan(model()), quick_scan(model(FASTER), GRID | {"c": [1]})
    assert edited.path != first.path
    assert edited.data["rows"][0] == first.data["rows"][0]
    assert quick_scan(model(), fresh=True).details["seed"] != first.details["seed"]


STATE = """
CONFIG = {"epochs": 1, "a": 0}
def scaled(call, seen=[]):
    seen.append(len(seen))
    CONFIG.update(call[4])
    return {"val_loss": CONFIG["epochs"]}
"""


@pytest.mark.parametrize("as_value", [False, True])
def test_a_run_that_began_after_another_scan_is_found_after_a_restart(as_value):
    def scan(notebook, name):
        if as_value:
            params = {"a": [1, 2], "f": [notebook["scaled"]]}
            return quick_scan(lambda *call: call[4].pop("f")(call), params, name=name)
        return quick_scan(lambda *call: notebook["scaled"](call), {"a": [1, 2]}, name=name)

    notebook = cell(STATE)
    scan(notebook, "try")
    scan(notebook, "real")
    assert scan(notebook, "real").details["reused"] == 2
    assert scan(cell(STATE), "real").details["reused"] == 2
    assert scan(cell(STATE.replace('"epochs": 1', '"epochs": 2')), "real").details["reused"] == 0


@pytest.mark.parametrize("kind", ["type('Config', (), {})", "types.SimpleNamespace()"])
def test_the_trials_set_one_setting_and_the_user_another(kind):
    source = f"""import types\nCONFIG = {kind}\nCONFIG.epochs = 1
def model(*call):
    global last
    CONFIG.a, last = call[4]["a"], types.SimpleNamespace()
    return {{"val_loss": CONFIG.epochs * CONFIG.a + len(vars(last))}}"""
    notebook = cell(source)
    quick_scan(notebook["model"])
    notebook["CONFIG"].epochs = 2
    assert quick_scan(notebook["model"]).details["reused"] == 0
    assert quick_scan(notebook["model"]).details["reused"] == 6
    assert quick_scan(cell(source)["model"]).path.name == "run-001"


def test_a_run_that_was_killed_accepts_what_a_restart_gives():
    source = "log = []\ndef model(*call):\n log.append(1)\n return {'val_loss': 1}"
    notebook = cell(source)
    quick_scan(notebook["model"], name="try")
    journal = quick_scan(notebook["model"]).path / "journal.jsonl"
    journal.write_text(
        "".join(journal.read_text().partition('"finished"')[0].splitlines(True)[:-1])
    )
    assert quick_scan(cell(source)["model"]).path.name == "run-001"


def test_what_one_scan_sets_for_another_counts():
    notebook = cell(CELL + "def search(*call):\n global RATE\n RATE += 1\n return {'loss': 1}")
    quick_scan(notebook["search"], name="first", metric="loss")
    quick_scan(notebook["model"])
    assert quick_scan(model()).details["reused"] == 0


def test_an_environment_variable_counts(monkeypatch):
    read = cell("import os\ndef model(*call): return {'loss': len(os.getenv('SIZE', ''))}")["model"]
    quick_scan(read, metric="loss")
    monkeypatch.setenv("SIZE", "big")
    assert "the environment variable SIZE changed" in noticing(read, metric="loss")[1]
    assert quick_scan(read, metric="loss").details["reused"] == 6


def test_the_index_of_the_data_counts():
    scans = [quick_scan(x=pd.DataFrame(X, range(start, start + 40))) for start in (1, 1, 2)]
    assert [result.details["reused"] for result in scans] == [0, 6, 0]


def test_a_ranking_in_an_object_counts():
    source = "class Selector: pass\nit = Selector(); it.order = list(range(10))[::%d]\n"
    source += "def model(*call): return {'val_loss': vars(it)['order'][0]}"
    scans = [quick_scan(cell(source % step)["model"]) for step in (1, -1)]
    assert [result.data["val_loss"][0] for result in scans] == [0, 9]


BASES = """
import keras
def of(activation):
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, activation, True, "ones")])
"""


def test_an_edited_model_among_the_values_is_a_new_value():
    of = cell(BASES)["of"]
    lists = (["elu"], ["elu", "relu"], ["elu", "relu"], ["elu", "tanh"])
    scans = [quick_scan(formula, {"base": list(map(of, names))}) for names in lists]
    assert [result.details["reused"] for result in scans] == [0, 1, 2, 1]


def test_random_weights_start_a_new_run_and_the_advice_works():
    source = "import keras\nbase = keras.layers.Dense(2); base.build((1, 3))\n"
    source += "def model(*call): return {'val_loss': base.units}"
    first = quick_scan(cell(source)["model"])
    _, said = noticing(cell(source)["model"], round_limit=1)
    assert "the weights of `base` changed" in said
    assert "set_random_seed" in said
    assert quick_scan(cell(source)["model"], ignore_changes=["base"]).path == first.path


@pytest.mark.parametrize("is_old", [False, True])
def test_only_another_kind_of_device_gets_a_notice(is_old):
    path = quick_scan().path
    if is_old:
        as_format_1(path, "device_kind")
    run = storage.read_run(path)
    with recording() as notices:
        for device, kind in (
            ("9 CPU devices", "cpu"),
            ("Ray workers", None),
            ("8 TPU devices", "tpu"),
        ):
            say_if_device_differs(run, replace(run.session, device=device, device_kind=kind))
    assert ["goes on with 8 TPU devices" in notice for notice in notices] == [True]


def test_a_run_stores_the_source_where_there_is_one():
    assert storage.read_header(quick_scan().path).source.startswith("def formula(")
    assert storage.read_header(quick_scan(model()).path).source is None


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({"cv": 3}, "the option val_split and the folds"),
        ({"x_val": X, "y_val": X[:, 0]}, "the data x_val, the data y_val and the option val_split"),
        ({"val_split": 0.5}, "the option val_split"),
    ],
)
def test_the_notice_and_the_list_of_runs_name_the_same_change(options, changed):
    quick_scan(params={"a": [1]})
    assert f": {changed} changed." in noticing(params={"a": [1]}, **options)[1]
    assert tpu_magic.runs("quick")["changed"].tolist() == ["", changed]
