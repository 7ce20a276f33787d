"""What the explorer draws can be read: long names, odd scores, folds and the confirmation."""

import itertools
import math
import re
from dataclasses import replace

import pytest
from support.made_up_scans import LONG_GRID, finalists, long_row, scored, with_folds

from tpu_magic.storage import Constraint

pytestmark = [pytest.mark.slow, pytest.mark.once]

# The text that is drawn, without the tooltip inside it, and its box.
LABELS = """texts => texts.map(text => [
    [...text.childNodes].filter(node => node.nodeName != "title").map(n => n.textContent).join(""),
    text.getBoundingClientRect().toJSON()])"""


def labels(locator):
    return [text for text, _ in locator.evaluate_all(LABELS)]


def points(path):
    """Where each piece of an SVG path starts."""
    return [tuple(map(float, pair)) for pair in re.findall(r"M([\d.]+),([\d.]+)", path)]


def test_with_15_long_names_every_axis_and_value_can_be_told_apart(show):
    table = [long_row(number) for number in range(52)]
    explorer = show(table)
    names = labels(explorer.find(".tmx-axis-name"))
    assert sorted(names[:-1]) == sorted(LONG_GRID)
    assert names[-2:] == ["learning_rate_of_the_backbone", "val_loss"]  # What matters is in view.
    for name in LONG_GRID:
        drawn = explorer.tick_labels(name)
        card = explorer.find(f'.tmx-card:has([aria-label="The score by {name}"])')
        below = card.locator('text[transform], text[text-anchor="middle"]')
        count = len({repr(trial.params[name]) for trial in table})
        assert len(set(labels(explorer.axis(name).locator(".tmx-tick")))) == len(drawn) == count
        assert len(set(labels(below))) == count
    assert "7.74264e-05" in labels(explorer.find(".tmx-tick"))
    boxes = explorer.find(".tmx-axis-name, .tmx-tick").evaluate_all(LABELS)
    for (one, a), (other, b) in itertools.combinations(boxes, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(across, down) < 3, (one, other)


@pytest.mark.parametrize(
    ("direction", "sign", "tick"), [("min", 1, "≥ 1e9"), ("max", -1, "≤ -1e9")]
)
def test_one_exploded_score_is_set_aside_and_can_be_selected(show, direction, sign, tick):
    scores = [sign * score for score in [0.2, 0.3, 0.4, 0.5, 0.6, 1e9]]
    table = [
        scored(n, score, history={"val_loss": [sign * 0.7, score]})
        for n, score in enumerate(scores)
    ]
    explorer = show(table, direction=direction)
    for panel in ("parallel", "curves", "best", "effects"):
        shown = labels(explorer.find(f".tmx-{panel} text"))
        assert {tick, f"{sign * 0.4}"} <= set(shown), panel
    explorer.page.mouse.click(*explorer.tick_spot("score", tick))
    assert explorer.listed() == [5]


def test_close_scores_read_apart_the_pruned_are_in_order_and_nan_is_counted(show):
    table = [scored(n, 0.693147 + 1e-6 * n) for n in range(3)]
    table += [scored(n, score, status="pruned") for n, score in [(3, 0.9), (4, 0.7), (5, 0.8)]]
    explorer = show([*table, scored(6, math.nan)], planned=9)
    assert explorer.text(".tmx-alert").startswith("Unfinished, with 2 trials not run")
    assert explorer.listed() == [0, 1, 2, 4, 5, 3, 6]
    assert explorer.find("td.tmx-score").all_inner_texts()[:2] == ["0.693147", "0.693148"]
    assert explorer.text(".tmx-stat-winner .tmx-value") == "0.693147"
    ticks = labels(explorer.find('.tmx-best text[text-anchor="end"]'))
    assert len(set(ticks)) == len(ticks) > 1
    assert "3 pruned, 1 without a score" in explorer.text(".tmx-stat-done")
    assert explorer.filtered("val_loss<=0.693148") == [0, 1]


def test_a_zero_beside_a_log_range_has_its_own_median_and_its_own_best(show):
    zeros = [scored(n, score, {"l2": 0}) for n, score in enumerate([3, 4, 8])]
    others = [scored(3 + n, 1 + n / 20, {"l2": 1e-6 * 2**n}) for n in range(18)]
    explorer = show(zeros + others, direction="max")
    medians = points(explorer.find(".tmx-card .tmx-record").get_attribute("d"))
    peaks = points(explorer.find(".tmx-card .tmx-peak").get_attribute("d"))
    assert len(medians) == len(peaks) == 7

    def dot_of(number):
        explorer.find(f'tr[data-trial="{number}"]').click()
        explorer.settle()
        ((left, y),) = points(explorer.find(".tmx-card .tmx-highlight").get_attribute("d"))
        return left + 5.5, y

    assert medians[0][1] == pytest.approx(dot_of(1)[1])
    assert peaks[0] == pytest.approx(dot_of(2))


def test_spread_folds_confirmation_and_source_are_shown_and_the_confirmed_winner_leads(show):
    table = [with_folds(scored(n, 0.1 + n / 100)) for n in range(6)]
    table[1] = replace(table[1], epochs=7)
    source = "def model(x, y):\n    return '</pre>'\n"
    explorer = show(table, confirmation=finalists([1, 2, 0, 3]), source=source)
    assert explorer.listed() == [1, 2, 0, 4, 5, 3]  # The finalist that failed comes last.
    assert explorer.text(".tmx-stat-winner").split("\n")[:2] == ["Confirmed val_loss", "0.181"]
    assert explorer.text('tr[data-trial="1"] .tmx-spread').strip() == "± 0.0087"
    folds = explorer.find(".tmx-folds .tmx-figure").all_inner_texts()
    assert folds == ["0.099", "0.1045", "0.11", "0.1155", "0.121"]
    assert explorer.text(".tmx-verdict") == "Trial 1 wins with 0.181 (0.171 to 0.191)."
    assert explorer.find(".tmx-standing").all_inner_texts() == ["wins", "tied", "worse", "failed"]
    wins, tied, worse = (bar.bounding_box() for bar in explorer.find(".tmx-interval").all())
    assert wins["x"] < tied["x"] < wins["x"] + wins["width"] < worse["x"]
    assert eval(explorer.copied("Copy best params")) == {"n": 1}
    first = explorer.downloaded()[0]
    assert float(first["val_loss_std"]) == table[1].spread["val_loss"]
    assert first["round_epochs"] == "7"
    explorer.find(".tmx-finalist-worse").click()
    assert explorer.text(".tmx-detail .tmx-panel-title") == "Trial 0"
    assert explorer.find(".tmx-source pre").text_content() == source


def test_pruned_trials_show_in_the_effects_and_say_when_they_stopped(show):
    table = [scored(n, 0.1 + n / 100, {"lr": 1}, epochs=20) for n in range(3)]
    table += [scored(n, n / 100, {"lr": 2}, status="pruned", epochs=3) for n in range(3, 6)]
    explorer = show(table)
    assert "0.03 at epoch 3" in explorer.text('tr[data-trial="3"]')
    assert "pruned" in explorer.text(".tmx-card")
    assert explorer.find(".tmx-card .tmx-peak").get_attribute("d").count("M") == 2


def test_the_front_and_the_ranks_hold_only_trials_that_can_win(show):
    sizes = [900, 800, 300, 400, 100]
    table = [
        scored(n, 1 + n, weight_count=size, notices=["Pass `cv`."]) for n, size in enumerate(sizes)
    ]
    explorer = show(table, constraints=(Constraint.parse("weight_count < 500"),))
    assert explorer.find(".tmx-trade-off").get_attribute("data-front") == "2 4"
    detail = " ".join(explorer.text(".tmx-detail").split())
    for text in ("Trial 2", "rank 1 of 3 that can win", "weight_count 300", "Pass cv."):
        assert text in detail
