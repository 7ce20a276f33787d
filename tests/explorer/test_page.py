"""The explorer's behaviour in Chromium, on the file that `to_html` writes."""

import ast
import math
from dataclasses import replace

import pytest
from playwright.sync_api import expect
from support.browser import ExplorerOnPage, Tab
from support.made_up_scans import GRID, Adam, RMSprop, finalists, finished, rows

from tpu_magic.explorer import Row
from tpu_magic.storage import Constraint

pytestmark = [pytest.mark.slow, pytest.mark.once]

ROWS = rows(48)


def ranking(keep=lambda trial: True):
    """The numbers of the trials to keep: the completed ones best first, then the others."""
    kept = [trial for trial in ROWS if keep(trial)]
    kept.sort(key=lambda t: t.metrics["val_loss"] if t.status == "completed" else math.inf)
    return [trial.number for trial in kept]


@pytest.fixture(scope="module")
def usual_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "scan.html"
    finished(ROWS).to_html(path)
    return path


@pytest.fixture
def explorer(visit, usual_page):
    return visit(usual_page, len(ROWS))


def test_header_leaderboard_and_ranking_tell_the_scan(explorer):
    best = ROWS[ranking()[0]]
    header = explorer.text(".tmx-header")
    for fact in ["8 virtual CPU devices", "JAX", "48 / 48", "2 failed", "lowest wins", "4.6 s"]:
        assert fact in header
    assert explorer.text(".tmx-stat-winner .tmx-value") == f"{best.metrics['val_loss']:.4g}"
    assert explorer.every_page() == ranking()
    assert explorer.text(".tmx-shares > :first-child") == "lr"
    assert explorer.find(".tmx-card-name").all_inner_texts()[:2] == ["lr", "units"]


def test_axes_are_logarithmic_over_decades_and_label_any_value(explorer):
    assert explorer.tick_labels("optimizer") == ["Adam", "RMSprop"]
    assert explorer.tick_labels("l2") == ["None", "0", "1e-05", "0.001"]
    low, middle, high = (explorer.tick_spot("lr", x)[1] for x in ["0.0001", "0.001", "0.01"])
    assert low - middle == pytest.approx(middle - high, abs=1)
    assert "log" not in explorer.axis("dropout").text_content()


def test_brushes_combine_and_every_view_follows(explorer):
    before = [explorer.ink(panel) for panel in ("parallel", "curves")]
    curves_box = explorer.find(".tmx-curves").bounding_box()
    explorer.brush("lr", "0.001", "0.01")
    explorer.brush("l2", "None", "0")
    wanted = ranking(lambda t: 0.001 <= t.params["lr"] <= 0.01 and not t.params["l2"])
    assert explorer.every_page() == wanted
    assert explorer.text(".tmx-count") == f"{len(wanted)} of 48 trials selected"
    with_curves = sum(bool(ROWS[number].history) for number in wanted)
    assert explorer.text(".tmx-curves .tmx-hint") == f"{with_curves} trials"
    assert explorer.ink("parallel") < before[0]
    assert explorer.ink("curves") < before[1]
    explorer.brush("units", "64", "64")
    assert len(explorer.listed()) < 10
    assert explorer.find(".tmx-curves").bounding_box() == curves_box


def test_a_brush_can_be_moved_and_is_cleared_by_a_click_on_it(explorer):
    explorer.brush("activation", "elu", "elu")
    (x, start), (_, end) = (explorer.tick_spot("activation", name) for name in ["elu", "tanh"])
    explorer.drag(x, start, end)
    assert explorer.every_page() == ranking(lambda t: t.params["activation"] == "tanh")
    explorer.page.mouse.click(x, start)
    assert explorer.every_page() == ranking(lambda t: t.params["activation"] == "elu")
    explorer.page.mouse.click(x, start)
    assert explorer.text(".tmx-count") == ""


def test_the_score_axis_has_the_best_on_top_and_a_place_for_failures(explorer):
    x, y = explorer.tick_spot("score", "0.4")
    explorer.drag(x, y, y - 200)
    good = ranking(lambda t: t.status == "completed" and t.metrics["val_loss"] <= 0.4)
    assert explorer.every_page() == good
    explorer.button("Clear").click()
    explorer.page.mouse.click(*explorer.tick_spot("score", "no score"))
    assert explorer.listed() == [7, 13, 31, 37]


@pytest.mark.parametrize(
    ("text", "keep"),
    [
        (
            "rmsprop lr < 0.003",
            lambda t: t.params["optimizer"] is RMSprop and t.params["lr"] < 3e-3,
        ),
        (
            "activation=elu l2!=None",
            lambda t: t.params["activation"] == "elu" and t.params["l2"] is not None,
        ),
        ("luck", lambda t: t.status == "failed"),
    ],
    ids=["word and comparison", "equality", "error"],
)
def test_the_filter(explorer, text, keep):
    explorer.find(".tmx-filter").fill(text)
    assert explorer.every_page() == ranking(keep) != []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("relu lrr<0.01", "No column is called “lrr”. See Columns."),
        ("lr>=small", "“>=” needs a number, not “small”."),
        ("lr>1", ""),
    ],
)
def test_a_slip_in_the_filter_is_named(explorer, text, complaint):
    explorer.find(".tmx-filter").fill(text)
    assert explorer.listed() == []
    assert explorer.text(".tmx-complaint") == complaint


def test_a_parameter_named_like_a_metric_keeps_a_column_of_its_own(show):
    table = [
        Row(number=n, params={"loss": name}, metrics={"loss": n + 1, "val_loss": n})
        for n, name in enumerate(["mse", "huber"])
    ]
    explorer = show(table)
    explorer.find(".tmx-filter").fill("param__loss=huber loss>1")
    assert "param__loss" in explorer.text("thead")
    (line,) = explorer.downloaded()
    assert (line["loss"], line["param__loss"]) == ("2", "huber")
    assert ast.literal_eval(explorer.copied("Copy best params")) == {"loss": "mse"}


def test_validation_in_every_third_epoch_is_drawn_at_those_epochs(show):
    history = {"loss": [7, 6, 5, 4, 3, 2, 1], "val_loss": [5, 2]}
    explorer = show([Row(number=0, params={}, metrics={"val_loss": 2}, history=history)])
    training, validation = (
        path.get_attribute("d")[1:].split("L")
        for path in explorer.find(".tmx-curves .tmx-highlight").all()
    )
    assert validation == [training[2], training[5]]


def test_columns_sort_both_ways_and_constants_unfold(explorer):
    dropouts = sorted(trial.params["dropout"] for trial in ROWS)
    for wanted in (dropouts, dropouts[::-1]):
        explorer.button("dropout").or_(explorer.button("dropout ↑")).click()
        assert [ROWS[number].params["dropout"] for number in explorer.listed()] == wanted[:10]
    assert explorer.text(".tmx-constants") == "In every trial: batch_size=32"
    explorer.find(".tmx-chooser summary").click()
    explorer.root.get_by_role("checkbox", name="batch_size").check()
    assert "batch_size" in explorer.text("thead")
    assert explorer.text(".tmx-constants") == ""


def test_detail_shows_what_was_rewritten_and_a_failures_traceback(explorer):
    assert "Batch 20 became 24" in explorer.text(".tmx-detail")
    explorer.find(".tmx-filter").fill("failed")
    explorer.find('tr[data-trial="31"]').click()
    assert explorer.text(".tmx-detail .tmx-panel-title") == "Trial 31"
    assert explorer.text(".tmx-traceback") == ROWS[31].traceback


def test_a_click_on_a_dot_opens_its_trial(explorer):
    explorer.find("tr[data-trial]").nth(6).hover()
    explorer.settle()
    ring = explorer.find(".tmx-best .tmx-highlight").bounding_box()
    explorer.page.mouse.click(ring["x"] + ring["width"] / 2, ring["y"] + ring["height"] / 2)
    assert explorer.text(".tmx-detail .tmx-panel-title") == f"Trial {ranking()[6]}"


def test_the_keyboard_brushes_walks_and_ticks(explorer):
    keyboard = explorer.page.keyboard
    explorer.axis("units").focus()
    for key in ["ArrowUp", "ArrowUp", "Shift+ArrowUp"]:
        keyboard.press(key)
    assert explorer.every_page() == ranking(lambda t: t.params["units"] in (32, 64))
    explorer.axis("units").press("Escape")
    explorer.settle()
    explorer.find("tr[data-trial]").first.focus()
    for key in ["Space", "PageDown", "ArrowDown", "Space"]:
        keyboard.press(key)
    assert explorer.text(".tmx-detail .tmx-panel-title") == f"Trial {ranking()[11]}"
    assert [int(line["trial"]) for line in explorer.downloaded()] == [ranking()[0], ranking()[11]]


def test_copied_text_is_python_for_the_next_scan(explorer):
    names = {"Adam": Adam, "RMSprop": RMSprop}
    assert eval(explorer.copied("Copy best params"), names) == ROWS[ranking()[0]].params
    explorer.brush("lr", "0.001", "0.003")
    explorer.brush("l2", "0", "1e-05")
    dropouts = sorted({trial.params["dropout"] for trial in ROWS})
    box = GRID | {"lr": [0.001, 0.003], "l2": [0, 1e-5], "dropout": dropouts}
    region = eval(explorer.copied("Copy region as params"), names)
    assert {name: set(values) for name, values in region.items()} == {
        name: set(values) for name, values in box.items()
    }


def test_a_region_chosen_by_score_holds_the_values_of_its_trials(show):
    explorer = show([Row(number=n, params={"n": n}, metrics={"val_loss": n}) for n in range(5)])
    explorer.find(".tmx-filter").fill("val_loss<=1")
    assert ast.literal_eval(explorer.copied("Copy region as params")) == {"n": [0, 1]}


def test_csv_is_exact_and_no_text_in_it_is_a_formula(show):
    texts = ["=1+1", "+1", "-1+1", "@A1", " =1", "\t=1", "a;=1", 'say "hi",\nok']
    table = [
        Row(number=n, params={"=name": text, "shift": -0.1}, metrics={"val_loss": n + 1 / 3})
        for n, text in enumerate(texts)
    ]
    table.append(replace(table[-1], number=8, metrics={"val_loss": -math.inf}, error="=2"))
    lines = show(table).downloaded()
    inert = ["'=1+1", "'+1", "'-1+1", "'@A1", "' =1", "'\t=1", "a;'=1", texts[-1]]
    assert [line["'=name"] for line in lines[:-1]] == inert
    assert [float(line["val_loss"]) for line in lines] == [t.metrics["val_loss"] for t in table]
    assert (lines[-1]["shift"], lines[-1]["error"]) == ("-0.1", "'=2")


def test_users_text_is_always_text(show):
    markup = "</script><!--<script><img src=x onerror=\"throw 'ran'\"> $title"
    table = [
        Row(
            number=n,
            params={markup: f"{markup}{n % 2}", "__proto__": n},
            metrics={markup: n},
            history={markup: [2, n]},
            error=markup,
            traceback=markup,
            notices=[markup],
            ordinary_reason=markup,
        )
        for n in range(12)
    ]
    explorer = show(table, name=markup, device=markup, metric=markup, remarks=[markup], path=markup)
    assert explorer.page.locator("img").count() == 0
    assert explorer.text(".tmx-name > :first-child") == explorer.text(".tmx-error") == markup
    assert explorer.tick_labels("__proto__")[0] == "0"


@pytest.mark.parametrize(
    "scores",
    [
        [],
        [0.0],
        [math.nan, math.inf],
        [0.5, 0.5],
        [-1.7e308, 1.7e308, math.nan],
        [5e-324, 1, 1e308],
    ],
    ids=["none", "one", "no finite one", "equal", "huge", "tiny"],
)
def test_odd_scores_break_nothing(show, scores):
    table = [
        Row(
            number=n,
            params={"x": score, **({"sometimes": 1} if n else {})},
            metrics={"val_loss": score},
            history={"val_loss": scores[: n + 1]},
        )
        for n, score in enumerate(scores)
    ]
    explorer = show(table)
    assert sorted(explorer.listed()) == list(range(len(scores)))
    assert "Too few trials" in explorer.text(".tmx-importance")
    assert explorer.find(".tmx-track").count() == 0


def test_where_highest_wins_the_best_so_far_only_climbs(show):
    table = [
        Row(number=n, params={"n": n}, metrics={"f1": x}) for n, x in enumerate([2, 1, 3, 2.5])
    ]
    explorer = show(table, metric="f1", direction="max")
    assert explorer.listed() == [2, 3, 0, 1]
    line = explorer.find(".tmx-best .tmx-record").get_attribute("d")
    (first,), (last,) = line.split("H")[0].split(",")[1:], line.split("V")[1:]
    assert float(last.split("H")[0]) < float(first)


def test_a_narrow_dark_page_fits(browser, usual_page):
    tab = Tab(browser, width=380, color_scheme="dark")
    tab.page.goto(usual_page.as_uri())
    explorer = ExplorerOnPage(tab.page)
    explorer.wait_for(48)
    expect(explorer.root).to_have_attribute("data-theme", "dark")
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= 380
    expect(explorer.axis("score")).to_be_in_viewport()
    tab.close()


def test_constraints_are_marked_and_the_front_is_drawn_against_any_column(show):
    facts = [(0.1, 900, 0.5), (0.2, 500, 0.6), (0.3, 700, 0.9), (0.4, 100, 0.8)]
    table = [
        Row(number=n, params={"n": n}, metrics={"val_loss": a, "val_recall": c}, weight_count=b)
        for n, (a, b, c) in enumerate(facts)
    ]
    explorer = show(table, constraints=(Constraint.parse("weight_count < 800"),))
    assert explorer.listed() == [1, 2, 3, 0]
    assert "trial 1, lowest wins if weight_count < 800" in explorer.text(".tmx-stat-winner")
    assert "weight_count < 800" in explorer.text('tr[data-trial="0"]')
    panel = explorer.find(".tmx-trade-off")
    assert panel.get_attribute("data-front") == "1 3"
    assert explorer.ink("trade-off") > 0
    panel.get_by_label("Column", exact=True).select_option("val_recall")
    explorer.settle()
    assert panel.get_attribute("data-front") == "1 2"


def test_the_confirmed_winner_s_curve_is_among_those_drawn(visit, tmp_path):
    table = rows(150)
    completed = [trial for trial in table if trial.status == "completed"]
    best, second, *others = sorted(completed, key=lambda trial: trial.metrics["val_loss"])
    confirmation = finalists([trial.number for trial in (second, best, *others[:2])])
    finished(table, confirmation).to_html(tmp_path / "scan.html")
    explorer = visit(tmp_path / "scan.html", len(table))
    assert "50 of" in explorer.text(".tmx-curves .tmx-hint")
    assert explorer.find(".tmx-curves .tmx-highlight").count() > 0


def test_without_a_direction_the_page_names_no_best_trial(show):
    explorer = show(rows(6), direction=None)
    assert "trial" not in explorer.text(".tmx-stat-winner")
    assert explorer.find("td.tmx-score").count()
