"""The kernel and the page select the same rows by the same rule."""

import json
import math
from dataclasses import replace

import pytest
from support.made_up_scans import finalists, heading, rows, scored, with_folds

from tpu_magic.explorer import assets
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import Importance
from tpu_magic.explorer.selection import Selection
from tpu_magic.storage import Constraint

pytestmark = [pytest.mark.slow, pytest.mark.once]

ODD = [17 / 32, 0.94999999, 12344.5, 1234567.0, 3.21e-7, -0.0, math.inf, -math.inf, math.nan]
VALUES = [0.1 * 3, "Leaky ReLU", [64, 32], None, True, 1, "1", "", 0.1 + 1e-9]
TABLE = [
    *(with_folds(replace(trial, weight_count=100 * trial.number)) for trial in rows(16)),
    *(
        scored(16 + n, score, {"odd one": value}, duration=0.125 * 3**n, epochs=n)
        for n, (score, value) in enumerate(zip(ODD, VALUES, strict=True))
    ),
    scored(25, 0.3, status="pruned"),
]
# Every column with every operator and each value that it shows, so a new column is covered too.
EVERY_FILTER = """store.columns.flatMap((column) =>
    [...new Set(store.ranked.map((trial) => column.cell(trial)))].flatMap((cell) => {
        const value = cell.number === null ? `"${cell.label}"` : shownNumber(cell);
        const operators = cell.number === null ? ["=", "!="] : ["=", "<", ">="];
        return operators.map((operator) => column.heading + operator + value);
    }))"""
FILTERS = [
    "relu",
    "'leaky relu'",
    "[64,32]",
    "LUCK or pruned",
    "no score",
    "score<=0.5312",
    "val_loss<Infinity",
    "units=16,32 (adam or lr>0.001)",
    "units!=16 or 32",
    "units=not set",
    "nonsense>1 or trial=3",
]
BRUSHES = [
    ["score", {"ids": ["no score"], "range": [0.6, None]}],
    ["score", {"ids": [], "range": [None, 0.53125]}],
    ["param:l2", {"ids": ["None", ""], "range": [0, 1e-5]}],
    ["param:activation", {"ids": ["elu"], "range": None}],
]


def board_of(table, confirmation=None):
    constraints = (Constraint.parse("weight_count < 1200"),)
    board = Board(heading(len(table), constraints=constraints), table)
    board.confirmation = confirmation
    return board


def on_the_page(tab, board, choices):
    """The rule and the selected numbers for each of `choices`, a JavaScript expression."""
    script = f"""page => {{
        {assets.script("store.js")}
        const store = new Store();
        store.read([JSON.parse(page)]);
        return JSON.stringify(({choices}).map((chosen) => {{
            store.choose((all) => all.restore({{brushes: [], filter: "", ticks: [], ...chosen}}));
            return [chosen, store.rule, store.selected.map((trial) => trial.number)];
        }}));
    }}"""
    return json.loads(tab.page.evaluate(script, PageFeed(board).next_page(Importance())))


def test_page_and_kernel_agree_on_every_column_term_and_brush(tab):
    board = board_of(TABLE, finalists([1, 2, 0, 3]))
    given = [{"filter": text} for text in FILTERS] + [{"brushes": [each]} for each in BRUSHES]
    given.append({"ticks": [1, 2, 7], "filter": "completed"})
    choices = (
        f"[...{json.dumps(given)}, ...[...new Set({EVERY_FILTER})].map(filter => ({{filter}}))]"
    )
    answers = on_the_page(tab, board, choices)
    assert all(0 < len(numbers) < len(TABLE) for _, _, numbers in answers[: len(given)])
    assert len({tuple(numbers) for _, _, numbers in answers}) > 100
    for chosen, rule, numbers in answers:
        assert Selection(rule, board).numbers() == sorted(numbers), chosen


def test_a_rule_made_halfway_holds_in_the_end_or_is_doubted(tab):
    table = [
        scored(0, 0.5, {"act": "relu"}),
        scored(1, 0.50002, {"act": "leaky relu", "momentum": 0.9}),
        scored(2, 0.4, {"act": "elu"}),
    ]
    texts = ["val_loss<=0.5", "act=relu or elu", "act=leaky relu", "momentum>0"]
    choices = json.dumps([{"filter": text} for text in texts])
    halfway = on_the_page(tab, board_of(table[:1]), choices)
    selections = [Selection(rule, board_of(table)) for _, rule, _ in halfway]
    assert [each.has_idle_term() for each in selections] == [False, False, True, True]
    assert [each.numbers() for each in selections[:2]] == [[0, 2], [0, 2]]
