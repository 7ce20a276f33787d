"""What the buttons take out of the explorer runs, and has the scan's own values."""

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from playwright.sync_api import expect
from support.made_up_scans import ADVICE, scored
from support.scans import quick_scan

import tpu_magic
from tpu_magic.common.interval import Interval

pytestmark = [pytest.mark.slow, pytest.mark.once]

REGION = "Copy region as params"


def region(explorer):
    expect(explorer.button(REGION)).to_be_visible()  # It says "Copied" for a moment.
    return eval(explorer.copied(REGION), {})


def test_the_region_of_a_sample_keeps_undrawn_values_and_continuous_ranges(show):
    space = {
        "units": [8, 16, 32, 64, 128],
        "act": ["relu", "elu", "tanh"],
        "lr": Interval(1e-5, 1.0, log=True),
        "depth": Interval(2, 20, step=2),
    }
    table = [
        scored(
            n, n, {"units": [8, 32, 128][n % 3], "act": "relu", "lr": lr, "depth": 4 + n % 3 * 2}
        )
        for n, lr in enumerate(1.234567e-4 * 1.7**power for power in range(15))
    ]
    explorer = show(table, space=[space])
    explorer.brush("units", "8", "32")
    explorer.filtered("depth<8")
    assert region(explorer) == {
        "units": [8, 16, 32],
        "act": ["elu", "relu", "tanh"],
        "lr": FloatDistribution(1e-5, 1.0, log=True),
        "depth": IntDistribution(2, 6, step=2),
    }
    explorer.button("Clear").click()
    explorer.filtered("val_loss<=3")
    assert region(explorer) == {
        "units": [8, 32, 128],
        "act": ["relu"],
        "lr": optuna.distributions.FloatDistribution(0.000123, 0.000607, log=True),
        "depth": IntDistribution(4, 8, step=2),
    }


def test_the_region_of_float32_values_has_each_once_and_finds_their_trials(visit, tmp_path):
    values = np.array([0.1, 0.3], "float32")
    params = {"a": values, "b": list(values)}
    live = quick_scan(params=params)
    for result in live, quick_scan(params=params), tpu_magic.load(live.path):
        result.to_html(tmp_path / "scan.html")
        explorer = visit(tmp_path / "scan.html", 4)
        assert explorer.tick_labels("a") == explorer.tick_labels("b") == ["0.1", "0.3"]
        assert region(explorer) == dict.fromkeys("ab", values.tolist())
    assert quick_scan(params=region(explorer)).details["reused"] == 4
    explorer.filtered("b=0.1")
    assert region(explorer)["b"] == values[:1].tolist()


def test_parameters_that_a_trial_lacks_are_blank_and_its_branch_is_copied_apart(show):
    space = [{"opt": ["adam"], "lr": [1, 2]}, {"opt": ["sgd"], "lr": [3, 4], "momentum": [0.9]}]
    points = [{"opt": "adam", "lr": 1}, {"opt": "sgd", "lr": 3, "momentum": 0.9}]
    explorer = show([scored(n, n, point) for n, point in enumerate(points)], space=space)
    assert explorer.tick_labels("momentum") == ["not set", "0.9"]
    assert explorer.text(".tmx-constants") == ""
    assert [line["momentum"] for line in explorer.downloaded()] == ["", "0.9"]
    assert region(explorer) == space
    explorer.filtered("momentum>0")
    assert region(explorer) == space[1]


def test_text_that_cannot_run_is_shown_and_not_called_copied(show):
    explorer = show([scored(0, 0, {"schedule": [lambda step: step], "lr": 0.1})])
    explorer.page.evaluate("navigator.clipboard.writeText('as it was')")
    explorer.button("Copy best params").click()
    expect(explorer.find(".tmx-toolbar [role=alert]")).to_contain_text("make [<lambda>] again")
    assert '"lr": 0.1' in explorer.find(".tmx-toolbar textarea").input_value()
    assert explorer.button("Copied").count() == 0
    assert explorer.page.evaluate("navigator.clipboard.readText()") == "as it was"


def test_next_params_run_with_no_import(show):
    explorer = show([scored(0, 0)], advice=ADVICE)
    assert explorer.text(".tmx-kind") == "edge"
    assert explorer.text(".tmx-finding") == "The score still improves at units=128: try 256."
    assert eval(explorer.copied("Copy next params"), {}) == ADVICE.next_params


def test_the_csv_writes_values_as_pandas_does(show):
    values = [(5,), [0.123456789, 1], ["a", "b"], {"k": "v"}, 1, "1", "", True]
    lines = show([scored(n, n, {"v": value}) for n, value in enumerate(values)]).downloaded()
    assert [line["v"] for line in lines] == pd.Series(values).astype(str).tolist()


def test_the_region_is_what_the_filter_describes(show):
    space = {"act": ["elu", "tanh"], "lr": [0.1, 0.2], "units": Interval(32, 128, step=32)}
    space["seed"] = Interval(0, 99, step=1)
    points = [("tanh", 0.1, 32, 5), ("elu", 0.2, 96, 7)]
    table = [scored(n, n, dict(zip(space, point, strict=True))) for n, point in enumerate(points)]
    explorer = show(table, space=[space])
    whole = space | {"units": IntDistribution(32, 128, step=32), "seed": IntDistribution(0, 99)}
    for text, changes in {
        "tanh lr=0.1": [{"act": ["tanh"], "lr": [0.1]}],
        "units!=64": [{"units": [32, 96, 128]}],
        "units=32,96": [{"units": [32, 96]}],
        "seed!=50": [{"seed": IntDistribution(0, 49)}, {"seed": IntDistribution(51, 99)}],
        "lr=0.2 or tanh": [{"lr": [0.2]}, {"act": ["tanh"]}],
    }.items():
        explorer.filtered(text)
        dicts = [whole | change for change in changes]
        assert region(explorer) == (dicts if dicts[1:] else dicts[0]), text
