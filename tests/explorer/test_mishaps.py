"""What befalls a live view in JupyterLab: reloads, cuts, restarts, second tabs, cleared cells.

The scans are made up, and share one kernel, which the last test restarts.
"""

import pytest
from playwright.sync_api import expect
from support.browser import ExplorerOnPage, Tab
from support.lab import jupyter_lab

pytestmark = [pytest.mark.slow, pytest.mark.once]

SET_UP = """
import os, time
import ipywidgets
from IPython.display import clear_output
from support.made_up_scans import *

def scan(*steps, planned=8):
    '''A step is a range of trials to play, a file to wait for, or a function to call.'''
    global explorer
    explorer = Explorer(heading(planned))
    explorer.replace_earlier()
    explorer.show()
    for step in steps:
        if isinstance(step, range):
            with explorer.batch():
                for n in step:
                    play(explorer, scored(n, 1 / (n + 1), {"units": 2 ** (n // 2), "odd": n % 2}))
        elif isinstance(step, str):
            while not os.path.exists(step):
                time.sleep(0.05)
            os.remove(step)
        else:
            step()
    explorer.finish()
"""
# While `isCut`, the page's sockets are closed, and the server turns new ones away.
CUTTABLE = """
window.sockets = [];
window.WebSocket = class extends WebSocket {
  constructor(url, protocols) {
    super(window.isCut ? url.replace("/api/", "/nowhere/") : url, protocols);
    sockets.push(this);
  }
};
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as started:
        yield started


@pytest.fixture(scope="module")
def first_tab(browser, lab):
    tab = Tab(browser, width=1400)
    tab.page.add_init_script(CUTTABLE)
    notebook = lab.new_notebook(tab.page, "mishaps")
    notebook.run(SET_UP)
    yield notebook
    assert [error for error in tab.errors if "blob:" in error] == []


@pytest.fixture
def notebook(first_tab):
    first_tab.command("notebook:clear-all-cell-outputs")
    return first_tab


@pytest.fixture
def explorer(notebook):
    return ExplorerOnPage(notebook.page)


@pytest.fixture
def release(lab):
    return lambda gate: (lab.folder / gate).touch()


def saved_text(notebook):
    outputs = [output for cell in notebook.save().cells for output in cell.get("outputs", [])]
    return "".join(output.get("data", {}).get("text/plain", "") for output in outputs)


def test_a_queued_cell_gets_what_the_screen_selects_in_the_end(notebook, explorer, release):
    notebook.start("scan(range(4), 'a', clear_output, range(4, 8))")
    explorer.wait_for(4)
    early = notebook.start("explorer.selected()")
    assert explorer.filtered("odd=1") == [1, 3]
    x, y = explorer.tick_spot("score", "0.6")
    explorer.drag(x, y, y - 250)
    notebook.page.wait_for_timeout(300)
    queued = notebook.start("explorer.selected()")
    release("a")
    expect(queued.locator(".jp-OutputArea-output")).to_have_text(["[1, 3, 5, 7]"])
    expect(early).to_contain_text("The selection cannot be known yet")
    notebook.wait()
    explorer.wait_for(8)
    assert explorer.listed() == [7, 5, 3, 1]
    explorer.button("Clear").click()

    # Choices made while a cell is busy all reach the cell that is started after them.
    notebook.start("while not os.path.exists('b'): time.sleep(0.05)\nos.remove('b')")
    for text in ("odd=0", "units=8", ""):
        explorer.filtered(text)
        notebook.page.wait_for_timeout(300)
    queued = notebook.start("print('it is', explorer.selected())")
    release("b")
    expect(queued.locator(".jp-OutputArea-output")).to_have_text("it is None")
    notebook.wait()


def test_a_cleared_output_selects_nothing_until_it_is_displayed_again(notebook, explorer):
    notebook.run("scan(range(8))")
    explorer.filtered("units=8")
    notebook.wait_for_value("explorer.selected()", [6, 7])
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.wait_for_value("explorer.selected()", None)
    expect(notebook.run("explorer.selected()")).to_contain_text("output was cleared")
    expect(notebook.run("explorer.show(); explorer.selected()")).to_contain_text("[6, 7]")
    expect(explorer.find(".tmx-count")).to_have_text("2 of 8 trials selected")


def test_a_click_on_the_highest_value_takes_in_no_larger_one(notebook, explorer, release):
    notebook.start("scan(range(4), 'a', range(4, 8))")
    explorer.wait_for(4)
    explorer.page.mouse.click(*explorer.tick_spot("units", "2"))
    release("a")
    explorer.wait_for(8)
    assert explorer.listed() == [3, 2]
    notebook.wait()


def test_64_running_trials_all_show_at_once(notebook, explorer, release):
    notebook.start(
        "def start():\n"
        "    with explorer.batch():\n"
        "        for n in range(64):\n"
        "            explorer.trial_started(n, {'n': n})\n"
        "            for epoch in range(100):\n"
        "                explorer.epoch_ended(n, {'val_loss': n + 1 / (epoch + 1)}, epoch % 2)\n"
        "        explorer.note_progress(Progress(Activity.TRAINING))\n"
        "scan(start, 'a', planned=64)"
    )
    expect(explorer.find(".tmx-stat-left")).to_contain_text("training 64 trials")
    assert explorer.ink("curves") > 10_000
    release("a")
    notebook.wait()


def test_the_view_follows_a_scan_whose_pages_start_afresh(notebook, explorer, release):
    notebook.start(
        "def idle():\n"
        "    for _ in range(12):\n"
        "        explorer.update_heading(phase='x' * 50_000); explorer._view.update()\n"
        "    explorer.update_heading(phase='Rested'); explorer._view.update()\n"
        "scan(range(4), 'a', idle, 'b', range(4, 8))"
    )
    explorer.wait_for(4)
    details = explorer.find(".tmx-lists").element_handle()
    release("a")
    expect(explorer.find(".tmx-stat-left")).to_contain_text("Rested")
    assert details.evaluate("element => element.isConnected")
    release("b")
    explorer.wait_for(8)
    expect(explorer.find(".tmx-alert")).to_have_count(0)
    notebook.wait()
    assert notebook.value("explorer._view._widget.get_state()['first_page']") > 0


def test_clearing_the_cell_or_displaying_again_leaves_one_explorer(notebook, explorer):
    for code in [
        "scan(range(4), clear_output, range(4, 8), lambda: clear_output(wait=True))",
        "log = ipywidgets.Output(); scan(range(4), log.clear_output, range(4, 8))",
        "scan(range(8)); explorer.show()",
        "scan(range(7)); explorer.give_way_to(finished(rows(8)))",
    ]:
        notebook.command("notebook:clear-all-cell-outputs")
        notebook.run(code)
        explorer.wait_for(8)
        expect(notebook.page.locator(".tmx")).to_have_count(1)
        assert saved_text(notebook).count("trials done") == 1, code
    assert not notebook.value("'clear_output' in vars(get_ipython().display_pub)")


def test_control_s_saves_from_inside_the_explorer(notebook, explorer):
    notebook.run("scan(range(8))  # Saved by the keyboard.")
    explorer.find(".tmx-filter").press("Control+s")
    notebook.page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    assert "Saved by the keyboard" in notebook.path.read_text()


def test_a_second_tab_shows_in_the_first_and_a_cut_is_made_good(
    browser, lab, notebook, explorer, release
):
    notebook.run("scan(range(8))")
    notebook.save()
    tab = Tab(browser)
    other = lab.open(tab.page, "mishaps", workspace="other")
    assert ExplorerOnPage(tab.page).filtered("units=8") == [6, 7]
    expect(explorer.find(".tmx-count")).to_have_text("2 of 8 trials selected")
    notebook.wait_for_value("explorer.selected()", [6, 7])

    # With a second window open, the server keeps nothing for the one that is cut off.
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.start("scan(range(2), 'a', range(2, 4), 'b', range(4, 6), 'c', range(6, 8))")
    explorer.wait_for(2)
    alert = explorer.find(".tmx-alert")
    notebook.page.evaluate("isCut = true; sockets.forEach(socket => socket.close(4000))")
    expect(alert).to_contain_text("the connection to the kernel is down")
    release("a")
    while (lab.folder / "a").exists():
        notebook.page.wait_for_timeout(100)
    notebook.page.wait_for_timeout(500)
    notebook.page.evaluate("isCut = false")
    expect(alert).to_have_count(0)
    release("b")
    expect(alert).to_contain_text("trials were missed")
    release("c")
    explorer.wait_for(8)
    expect(alert).to_have_count(0)
    other.wait()
    tab.close()


def test_after_a_reload_the_page_catches_up_saves_the_end_and_marks_what_was_replaced(
    notebook, explorer, release
):
    notebook.run("size = 2")
    notebook.run("scan(range(size), planned=size); size += 1")
    notebook.start("scan(range(4), 'a', range(4, 8))")
    running = ExplorerOnPage(notebook.page, index=1)
    running.wait_for(4)
    assert "4 of 8 trials done" in saved_text(notebook)
    # The earlier cell runs again, and its new output is never saved.
    notebook.command("notebook:move-cursor-up")
    notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    expect(notebook.page.locator(".tmx")).to_have_count(1)
    notebook.page.reload()
    expect(notebook.page.get_by_text("Not final: this is how the scan stood")).to_be_visible()
    release("a")
    running.wait_for(8)
    explorer.wait_for(2)
    expect(explorer.find(".tmx-alert")).to_contain_text("a newer scan has replaced this one")
    expect(running.find(".tmx-alert")).to_have_count(0)
    text = saved_text(notebook)
    assert "8 of 8 trials done; best val_loss 0.125 (trial 7)" in text
    assert "Not final" not in text


def test_a_restart_is_told_and_a_reopened_notebook_shows_no_error(lab, notebook, explorer):
    notebook.run("scan(range(8))")
    notebook.start("scan(range(4), 'never')")
    running = ExplorerOnPage(notebook.page, index=1)
    running.wait_for(4)
    notebook.restart()
    expect(running.find(".tmx-alert")).to_contain_text("the kernel ended during the scan")
    expect(running.find(".tmx-stat-left")).to_have_count(0)
    expect(explorer.find(".tmx-alert")).to_have_count(0)

    notebook.save()
    lab.open(notebook.page, "mishaps")
    errors = notebook.page.get_by_text("Error displaying widget")
    expect(errors).to_have_count(3)
    expect(errors.filter(visible=True)).to_have_count(0)
    expect(notebook.page.locator(".tpu-magic-summary").filter(visible=True)).to_have_count(2)
