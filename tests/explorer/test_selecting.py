"""The filter, brushes and ticks in Chromium: they keep what the screen says they keep."""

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
    }.items():
        assert (explorer.filtered(text), explorer.text(".tmx-complaint")) == ([], complaint), text
    assert explorer.filtered("activation=elu or dropuot>0") == [1]
    assert explorer.text(".tmx-complaint") == "No column is called “dropuot”. See Columns."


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
