"""The filter, brushes and ticks in Chromium: they keep what the screen says they keep."""

import math

import numpy as np
import pytest
from playwright.sync_api import expect
from support.made_up_scans import scored

pytestmark = [pytest.mark.slow, pytest.mark.once]

TABLE = [
    scored(
        n,
        [0.94999999, 0.9, 0.96, 0.97][n],
        {
            "dropout": 0.1 * n,  # The last is 0.30000000000000004.
            "layers": [[64, 32], [64], (5,), [64, 32]][n],
            "activation": ["relu", "elu", "leaky relu", "relu"][n],
            "learning rate": [0.1, 0.01][n % 2],
        },
    )
    for n in range(4)
]


def test_the_filter_reads_what_is_shown_and_what_python_users_write(show):
    explorer = show(TABLE)
    for text, kept in {
        "dropout<=0.3": [0, 1, 2, 3],
        "dropout>0.3": [],
        "dropout=0.3": [3],
        "val_loss>=0.95": [0, 2, 3],
        "val_loss<0.95": [1],
        "layers=[64, 32]": [0, 3],
        "layers == (5,)": [2],
        "[64,32]": [0, 3],
        "activation='relu'": [0, 3],
        'activation = "elu"': [1],
        "activation=leaky relu": [2],
        "learning rate<0.1": [1, 3],
        "`learning rate`=0.1, dropout>0": [2],
        "activation=relu and dropout>0": [3],
        "activation=elu or dropout>=0.2 and layers!=(5,)": [1, 3],
        "dropout=0 or 0.1": [0, 1],  # Not trial 2, whose learning rate is 0.1.
        "dropout=0.1,0.3": [1, 3],
        "dropout = [0.1, 0.3]": [1, 3],
        "dropout!=(0 or 0.1)": [2, 3],
        "layers=[64], (5,)": [1, 2],
        "dropout>0 activation='elu', leaky relu": [1, 2],
        "(activation=elu or layers=[64, 32])and dropout>0": [1, 3],
        "dropout=0.1 or (relu [val_loss>0.96 or trial=0])": [0, 1, 3],
        "dropout=0.1 or leaky": [1, 2],
        "dropout!=0, relu": [2, 3],
        "activation=elu or completed": [0, 1, 2, 3],
        "activation!=elu, completed": [0, 2, 3],
        "(5,)": [2],
        "score<0.95": [1],
    }.items():
        assert (explorer.filtered(text), explorer.text(".tmx-complaint")) == (kept, ""), text


def test_the_filter_explains_a_term_that_keeps_nothing(show):
    explorer = show(TABLE)
    for text, complaint in {
        "activation=selu": "“activation” is never selu. It has elu; relu; leaky relu.",
        "gelu": "No parameter, status or error has “gelu” in it.",
        "activation<3": "“activation” holds no numbers. Use = or !=.",
        "0.1<dropout<0.3": "Put the name first in each comparison, as in lr>0.001 lr<0.1.",
        "not relu": "“not” is not understood. Use =, !=, <, >, “and” and “or”.",
        "dropout<": "“dropout<” needs a value after it.",
        "(relu or elu": "“(relu or elu” lacks a closing bracket.",
        "nan": "No parameter, status or error has “nan” in it. Try “no score”.",
        "no score": "Every trial has a score.",
    }.items():
        assert (explorer.filtered(text), explorer.text(".tmx-complaint")) == ([], complaint), text
    assert explorer.filtered("activation=elu or dropuot>0") == [1]
    assert explorer.text(".tmx-complaint") == "No column is called “dropuot”. See Columns."
    assert explorer.filtered("learning rate=0.1,0.2") == [0, 2]
    assert explorer.text(".tmx-complaint") == "“learning rate” is never 0.2. It has 0.01; 0.1."


def test_the_filter_and_the_axis_agree_on_what_has_no_score_or_is_not_set(show):
    table = [scored(n, 1 + n / 10, {"n": n, "momentum": 0.9}) for n in range(6)]
    table += [scored(6, math.nan), scored(7, 0.5, status="pruned"), scored(8, 1, status="failed")]
    explorer = show(table)
    for text in ("no score", "val_loss=no score", "momentum=not set"):
        assert explorer.filtered(text) == [6, 7, 8], text
    assert explorer.filtered("score!=no score") == list(range(6))
    explorer.button("Clear").click()
    explorer.page.mouse.click(*explorer.tick_spot("score", "no score"))
    assert sorted(explorer.listed()) == [6, 7, 8]


def test_a_drag_from_label_to_label_keeps_both_ends(show):
    table = [
        scored(
            n,
            float(np.float32(n / 20)),
            {"kind": "abcd"[n % 4], "units": 16 * 2 ** (n % 4), "rate": 0.05 * n},
        )
        for n in range(14)
    ]
    explorer = show(table)
    for axis, ends, kept in [
        ("kind", ("a", "b"), [n for n in range(14) if n % 4 < 2]),
        ("units", ("32", "64"), [n for n in range(14) if n % 4 in (1, 2)]),
        ("rate", ("0.4", "0.6"), [8, 9, 10, 11, 12]),  # 0.05 * 12 is a little more than 0.6.
        ("score", ("0.6", "0.4"), [8, 9, 10, 11, 12]),  # So is its float32.
    ]:
        (x, start), (_, end) = (explorer.tick_spot(axis, label) for label in ends)
        explorer.drag(x, start - 3, end + 3)
        assert sorted(explorer.listed()) == kept, axis
        explorer.button("Clear").click()


def test_an_opened_trial_gives_way_when_it_leaves_the_selection(show):
    explorer = show(TABLE)
    explorer.find('tr[data-trial="2"]').click()
    assert explorer.text(".tmx-detail .tmx-panel-title") == "Trial 2"
    explorer.filtered("activation=relu")
    assert explorer.text(".tmx-detail .tmx-panel-title") == "Trial 0"


def test_a_ticked_row_that_is_filtered_out_selects_nothing_and_clear_keeps_the_keyboard(show):
    explorer = show(TABLE)
    explorer.root.get_by_role("checkbox", name="Select trial 1").check()
    explorer.filtered("activation=relu")
    assert explorer.text(".tmx-count") == "0 of 4 trials selected"
    assert explorer.text(".tmx-complaint") == "The filter or a brush leaves out 1 ticked trial."
    explorer.button("Clear").press("Enter")
    expect(explorer.button("Clear")).to_be_hidden()
    expect(explorer.find(".tmx-filter")).to_be_focused()
