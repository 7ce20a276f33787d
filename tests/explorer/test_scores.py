"""Scores that are very close, or far apart, can be read and selected in every view."""

import math
from dataclasses import replace

import pytest
from support.made_up_scans import finalists, finished, rows, scored

from tpu_magic.explorer import Heading, Row
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.labels import digits_to_tell_apart
from tpu_magic.search.confirmation import summary_of

pytestmark = pytest.mark.once

TICKS = "texts => texts.map(text => text.firstChild?.textContent)"


@pytest.mark.parametrize(
    ("scores", "digits"),
    [
        ([0.1, 0.2, math.nan], 4),
        ([0.12471, 0.5, 0.12473], 5),
        ([0.9887005, 0.9887006, 0.98], 4),
        ([0.999993 + 4e-7 * n for n in range(10)], 7),
    ],
)
def test_scores_get_the_digits_that_tell_them_apart_beyond_rounding(scores, digits):
    assert digits_to_tell_apart(scores) == digits


@pytest.mark.parametrize(
    ("scores", "digits"),
    [
        ([0.999993], 5),
        ([0.95] * 10 + [0.94999], 5),
        ([0.9 - n / 100 for n in range(10)] + [0.5, 0.500002, 0.500004], 6),
        ([trial.metrics.get("accuracy") for trial in rows(48)], 4),
    ],
    ids=["nearly 1", "behind a tie", "a crowd", "ordinary"],
)
def test_digits_heed_more_than_the_leaders(scores, digits):
    table = [scored(n, score) for n, score in enumerate(scores)]
    board = Board(Heading(name="x", metric="val_loss", direction="max"), table)
    assert board.scores.digits == {"val_loss": digits}


@pytest.mark.slow
def test_close_scores_behind_tied_leaders_read_apart_and_filter_apart(show):
    aucs = [1.0] * 10 + [0.999993, 0.999995, 0.999997]
    table = [
        Row(number=n, params={"n": n}, metrics={"val_auc": auc, "val_acc": 17 / 32})
        for n, auc in enumerate(aucs)
    ]
    explorer = show(table, metric="val_auc", direction="max")
    assert explorer.filtered("val_auc>0.999996 n>8") == [9, 12]
    assert explorer.find("td.tmx-score").all_inner_texts() == ["1", "0.999997"]
    assert "0.5312\t" in explorer.text("tbody")  # An exact half, rounded as Python does.


@pytest.mark.slow
def test_a_narrow_interval_has_three_numbers_on_the_page_and_in_the_summary(show):
    table = [scored(n, 0.9 - n / 10) for n in range(4)]
    ends = {"mean": 0.99951, "low": 0.99949, "high": 0.99953}
    columns = {name: [end, end - 0.1, end - 0.2, math.nan] for name, end in ends.items()}
    given = {"confirmation": replace(finalists([0, 1, 2, 3]), **columns), "direction": "max"}
    assert "0.99951 (0.99949 to 0.99953)" in finished(table, **given).mimebundle()["text/plain"]
    line = show(table, **given).text(".tmx-finalist-wins")
    assert "0.99951" in line
    assert "0.99949 to 0.99953" in line


def test_a_verdict_without_an_interval_tells_the_leader_from_the_next():
    means = [0.999997, 0.999993, 0.9, math.nan]
    table = replace(finalists([0, 1, 2, 3]), mean=means, low=[math.nan] * 4)
    assert "Trial 0 leads with 0.999997," in summary_of(table, {n: n for n in range(4)})


SOUND = [0.2 + n / 150 for n in range(12)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sound", "exploded", "direction", "tick"),
    [
        ([0.27 + n / 2000 for n in range(14)], [0.4105, 0.5, 0.9], "min", "≥ 0.4105"),
        (SOUND, [40, 1e4, 1e12, 1e30], "min", "≥ 40"),
        (SOUND[:6], [10.0**n for n in range(3, 12)], "min", "≥ 1000"),
        ([0.97 - n / 500 for n in range(12)], [0.11, 0.1, 0.1, 0.09], "max", "≤ 0.11"),
    ],
    ids=["a few", "one in four", "most", "one in four at chance"],
)
def test_exploded_scores_share_a_tick_that_selects_only_them(
    show, sound, exploded, direction, tick
):
    table = [
        scored(
            n, score, history={"val_loss": [score * (0.99 if direction == "max" else 1.01), score]}
        )
        for n, score in enumerate(sound + exploded)
    ]
    explorer = show(table, direction=direction)
    for panel in ("parallel", "curves", "best", "effects", "trade-off"):
        assert tick in explorer.find(f".tmx-{panel} text").evaluate_all(TICKS), panel
    x, y = explorer.tick_spot("score", tick)
    explorer.page.mouse.click(x, y)
    assert explorer.every_page() == list(range(len(sound), len(table)))
    explorer.page.mouse.click(*explorer.tick_spot("score", explorer.tick_labels("score")[1]))
    assert len(sound) - 1 == max(explorer.every_page())
    explorer.button("Clear").click()
    explorer.drag(x, y, y + 8)
    assert explorer.every_page() == list(range(len(sound), len(table)))


@pytest.mark.slow
def test_a_near_tie_and_curves_that_fall_far_set_nothing_aside(show):
    scores = [1e-5, 1.001e-5, 1.5e-5, 2e-5]
    table = [
        scored(n, score, history={"val_loss": [score * 10**power for power in range(5, -1, -1)]})
        for n, score in enumerate(scores)
    ]
    assert "≥" not in show(table).text(".tmx-layout")
