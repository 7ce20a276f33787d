"""One real scan in real JupyterLab. The tests are its chapters, and run in this order."""

import json

import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect
from support.browser import ExplorerOnPage, Tab
from support.lab import jupyter_lab

pytestmark = pytest.mark.slow

SET_UP = """
%load_ext tpu_magic
import os, time
import keras, numpy as np, talos, tpu_magic

def wait_at(gate):
    while not os.path.exists(gate):
        time.sleep(0.05)

class Gates(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if len(started) == 5 and epoch == 1:
            time.sleep(2.5)  # Longer than the view's throttle can last, so this epoch is sent.
        if len(started) == 5 and epoch == 2:
            wait_at("go-on")

def model(x_train, y_train, x_val, y_val, params):
    started.append(params)
    # The same start for all, so that the learning rate alone decides the ranking.
    net = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    net.compile(keras.optimizers.SGD(params["lr"]), "mse")
    history = net.fit(x_train, y_train, validation_data=(x_val, y_val), batch_size=14,
                      epochs=params["epochs"], verbose=0, callbacks=[Gates()])
    return history, net

started = []
x = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
p = {"epochs": [3, 4, 5, 6], "lr": [0.001, 0.01, 0.1]}
"""
SCAN = """%%tpu_scan
(result := talos.Scan(x, x @ [[1.0], [2.0]], p, model, experiment_name="line", seed=0))
"""
SELECTION = "sorted(result.selection.index.tolist())"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture(scope="module")
def tab(browser):
    return Tab(browser, width=1400)


@pytest.fixture(scope="module")
def notebook(lab, tab):
    notebook = lab.new_notebook(tab.page, "scan")
    notebook.run(SET_UP)
    return notebook


@pytest.fixture(scope="module")
def busy(notebook):
    """The scan, held in the fifth trial after its second epoch."""
    notebook.start(SCAN)
    notebook.wait_for_text("trial 4, epoch 2")
    return ExplorerOnPage(notebook.page)


@pytest.fixture(scope="module")
def done(busy, lab, notebook):
    """The scan after its end, with a brush that was drawn while it ran."""
    busy.brush("lr", "0.01", "0.01")
    (lab.folder / "go-on").touch()
    notebook.wait()
    busy.wait_for(12)
    return busy


def test_the_view_is_live_while_the_cell_is_busy(busy):
    busy.wait_for(4)
    assert "4 / 12" in busy.text(".tmx-stat-done")
    assert "12 combinations in the grid, 12 trials planned" in busy.text(".tmx-identity")
    assert "lowest wins" in busy.text(".tmx-stat-winner")
    assert busy.text(".tmx-stat-left .tmx-value").endswith(" s")
    assert sorted(busy.listed()) == [0, 1, 2, 3]
    growing = busy.find("path.tmx-running").evaluate_all("ps => ps.map(p => p.getAttribute('d'))")
    assert [path.count("L") + 1 for path in growing] == [2, 2]


def test_a_brush_filters_table_and_curves_while_the_cell_is_busy(busy):
    ink = busy.ink("curves")
    busy.brush("lr", "0.01", "0.01")
    kept = len(busy.listed())
    assert 0 < kept < 4
    assert busy.text(".tmx-curves .tmx-hint").startswith(f"{kept} trial")
    assert busy.ink("curves") < ink
    busy.button("Clear").click()


def test_the_brush_takes_in_later_trials_and_reaches_python(done, notebook):
    brushed = notebook.value("result.data.index[result.data.lr == 0.01].tolist()")
    assert len(brushed) == 4
    assert sorted(done.listed()) == brushed
    notebook.wait_for_value(SELECTION, brushed)


def test_with_no_match_the_selection_is_empty_and_with_no_selection_whole(done, notebook):
    done.find(".tmx-filter").press_sequentially("add")  # In JupyterLab "dd" deletes a cell.
    notebook.wait_for_value(SELECTION, [])
    done.button("Clear").click()
    notebook.wait_for_value(SELECTION, list(range(12)))


def test_browser_and_python_agree_on_the_winner(done, notebook):
    assert done.listed()[0] == notebook.value("int(result.data.val_loss.idxmin())")


def test_the_ranking_arrives_once_the_kernel_is_free(done):
    expect(done.find(".tmx-shares > :first-child")).to_have_text("lr")


def test_results_show_once_though_the_cell_ends_in_the_result(done, notebook):
    expect(notebook.page.locator(".tmx")).to_have_count(1)
    expect(notebook.page.locator(".tpu-magic-summary")).to_have_count(1)
    expect(notebook.page.locator(".tpu-magic-summary")).to_be_hidden()
    expect(notebook.page.locator(".widget-hprogress")).to_have_count(0)


def test_it_follows_the_notebooks_theme(done, notebook):
    expect(done.root).to_have_attribute("data-theme", "light")
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(done.root).to_have_attribute("data-theme", "dark")


def test_a_saved_notebook_and_nbconvert_show_the_final_leaderboard(done, notebook):
    saved = notebook.save()
    assert "page_count" not in json.dumps(saved)
    for kind in ("text/html", "text/plain"):
        shown = [out.get("data", {}).get(kind, "") for out in saved.cells[-1].outputs]
        (summary,) = filter(None, shown)
        assert "12 of 12 trials done" in summary
        assert "compile time" in summary
    page, _ = HTMLExporter(template_name="basic").from_notebook_node(saved)
    assert page.count("12 of 12 trials done") == 1


def test_a_loaded_run_shows_the_same_explorer(done, notebook):
    notebook.run("loaded = tpu_magic.load(result.path)\nloaded")
    loaded = ExplorerOnPage(notebook.page, index=1)
    loaded.wait_for(12)
    assert loaded.listed() == done.listed()
    loaded.brush("epochs", "6", "6")
    notebook.wait_for_value("loaded.selection.epochs.tolist()", [6, 6, 6])
    assert len(notebook.value(SELECTION)) == 12


def test_a_reloaded_page_gets_every_trial_and_the_selection_back(done, lab, notebook):
    done.brush("lr", "0.1", "0.1")
    notebook.wait_for_value("result.selection.lr.tolist()", [0.1] * 4)
    notebook.save()
    lab.open(notebook.page, "scan")
    done.wait_for(12)
    expect(done.find(".tmx-count")).to_have_text("4 of 12 trials selected")


@pytest.mark.once
def test_a_later_scan_in_another_cell_leaves_the_views_of_a_finished_one(done, notebook):
    expect(notebook.page.locator(".tmx-alert")).to_have_count(0)
    notebook.run(SCAN.replace("seed=0", "seed=0, disable_progress_bar=True").strip() + ";")
    assert notebook.value("len(result.data)") == 12
    expect(notebook.page.locator(".tmx-alert")).to_have_count(0)


@pytest.mark.once
def test_an_interrupt_is_told_in_a_few_lines_with_advice_that_runs(done, notebook):
    notebook.run(
        "def stalling(*call):\n"
        "    if call[-1]['n'] == 2:\n"
        "        print('now', 'stalled'); wait_at('never')\n"
        "    return {'val_loss': 1.0}"
    )
    cell = notebook.start("%%tpu_scan\ntalos.Scan(x, x, {'n': [1, 2]}, stalling, 'stalled')")
    expect(cell).to_contain_text("now stalled")
    notebook.command("notebook:interrupt-kernel")
    traceback = cell.locator(".jp-OutputArea-output", has_text="KeyboardInterrupt")
    expect(traceback).to_contain_text("wait_at")
    assert "tpu_magic/" not in traceback.inner_text()
    said = cell.locator(".jp-OutputArea-output", has_text="1 finished trial kept").inner_text()
    notebook.command("notebook:clear-cell-output")
    code = said.split("`")[1].replace("tpu_magic.load", "kept = tpu_magic.load")
    notebook.run(f"del tpu_magic; {code}")
    assert notebook.value("kept.data.n.tolist()") == [1]


def test_without_anywidget_in_the_front_end_progress_and_summary_show(browser, lab):
    tab = Tab(browser)
    tab.context.route("**/lab/extensions/anywidget/**", lambda route: route.abort())
    notebook = lab.new_notebook(tab.page, "plain")
    notebook.start(
        "import os, time\n"
        "from support.made_up_scans import *\n"
        "explorer = Explorer(heading(4)); explorer.show(); play(explorer, row(0))\n"
        "while not os.path.exists('plain-go-on'): time.sleep(0.05)\n"
        "play(explorer, row(1))\n"
        "for n in 2, 3: play(explorer, scored(n, None, status='failed', error=f'Fault {n}'))\n"
        "explorer.finish()"
    )
    summary = tab.page.locator(".tpu-magic-summary")
    progress = tab.page.locator(".widget-hbox:has(.widget-hprogress)")
    expect(progress).to_contain_text("1 of 4 trials done")
    expect(progress).to_contain_text("left")
    expect(progress).to_be_visible()
    expect(summary.locator("tbody tr")).to_have_count(1)
    (lab.folder / "plain-go-on").touch()
    notebook.wait()
    expect(summary).to_contain_text("4 of 4 trials done, 2 failed")
    for line in "trial 2 failed: Fault 2", "trial 3 failed: Fault 3":
        expect(summary).to_contain_text(line)
    expect(summary.locator("tbody tr")).to_have_count(2)
    expect(progress).to_have_count(0)
    expect(summary).to_be_visible()
    expect(tab.page.locator(".tmx")).to_have_count(0)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):  # The harness sees failures.
        notebook.run("1 / 0")
    tab.close()


def test_no_request_left_the_machine_and_our_script_never_failed(done, tab):
    assert tab.outside_requests == []
    assert [error for error in tab.errors if "blob:" in error] == []
