"""How fast the explorer paints and brushes, and what the live view costs a scan.

Usage: python benchmarks/explorer.py [--trials N] [--runs N] [--scan-trials N] [--pairs N]

It drives Chromium and JupyterLab, so it needs the test environment.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.browser import ExplorerOnPage, Tab, chromium
from support.lab import jupyter_lab
from support.made_up_scans import finished, rows

# A message posted from an animation frame is handled right after that frame is painted.
STOPWATCH = """
const afterPaint = (then) => {
  const channel = new MessageChannel();
  channel.port1.onmessage = () => then(performance.now());
  channel.port2.postMessage(0);
};
Object.assign(window, { paints: [], brushes: [] });
new MutationObserver((records) => {
  if (records.some((record) => record.oldValue === null)) afterPaint((now) => paints.push(now));
}).observe(document, { subtree: true, attributeFilter: ["data-drawn"], attributeOldValue: true });
addEventListener("pointermove", (event) => {
  if (!event.buttons) return;
  requestAnimationFrame(() => afterPaint((now) => brushes.push(now - event.timeStamp)));
});
"""

SCAN_SET_UP = """
%load_ext tpu_magic
import sys, time
sys.path.append({benchmarks!r})
import tpu_magic, workloads
from tpu_magic.explorer import Explorer

def timed(method):
    def wrapper(*args, **kwargs):
        global in_view
        before, start = in_view, time.perf_counter()
        method(*args, **kwargs)
        in_view = before + time.perf_counter() - start  # One method may call another.
    return wrapper

events = ["trial_started", "epoch_ended", "evaluation_ended", "trial_finished"]
for name in ["show", "update_heading", *events, "_update", "conclude", "finish"]:
    setattr(Explorer, name, timed(getattr(Explorer, name)))

def time_scan(view):
    global in_view
    x, y, x_val, y_val, params, model = workloads.digits()
    in_view, start = 0, time.perf_counter()
    tpu_magic.scan(x, y, params, model, "digits", x_val=x_val, y_val=y_val, seed=0, fresh=True,
                   round_limit={trials}, disable_progress_bar=not view)
    return time.perf_counter() - start, in_view
"""

# 64 trials in flight, each ending an epoch 80 times a second: 5,120 events a second.
FLOOD = """
import time
from support.made_up_scans import Explorer, heading, row

explorer, in_view, start = Explorer(heading(64)), 0, time.perf_counter()
explorer.show()
with explorer.batch():
    for number in range(64):
        explorer.trial_started(number, row(number).params)
for epoch in range(400):
    time.sleep(max(0, start + epoch / 80 - time.perf_counter()))
    began = time.perf_counter()
    for number in range(64):
        loss = 1 / (epoch + number + 1)
        logs = {"loss": loss, "accuracy": 1 - loss, "val_loss": loss, "val_accuracy": 1 - loss}
        explorer.epoch_ended(number, logs)
    in_view += time.perf_counter() - began
explorer.finish()
times = time.perf_counter() - start, in_view
"""


def new_tab(browser):
    tab = Tab(browser, width=1400, height=1500)
    tab.page.add_init_script(STOPWATCH)
    return tab


def paint_time(page, index=0):
    page.wait_for_function(f"paints.length > {index}", polling=50)
    return page.evaluate(f"paints[{index}]")


def drag_times(page):
    """Each step of a drag down the whole score axis, until nearly every trial is selected."""
    explorer = ExplorerOnPage(page)
    grip = explorer.axis("score").locator(".tmx-grip").bounding_box()
    x, steps = grip["x"] + grip["width"] / 2, 20
    page.mouse.move(x, grip["y"] + 2)
    page.mouse.down()
    for step in range(1, steps + 1):
        page.mouse.move(x, grip["y"] + grip["height"] * step / steps)
        page.wait_for_function(f"brushes.length >= {step}")
    page.mouse.up()
    if "selected" not in explorer.text(".tmx-count"):
        raise RuntimeError("The drag selected nothing, so its times mean nothing.")
    return page.evaluate("brushes")


def measure_file(browser, folder, trials, runs):
    path = folder / "scan.html"
    finished(rows(trials)).to_html(path)
    paints, brushes = [], []
    for _ in range(runs):
        tab = new_tab(browser)
        tab.page.goto(path.as_uri())
        paints.append(paint_time(tab.page))
        brushes += drag_times(tab.page)
        tab.close()
    return paints, brushes


def measure_widget(browser, lab, trials, runs):
    tab = new_tab(browser)
    notebook = lab.new_notebook(tab.page, "paint")
    notebook.run(
        "from support.made_up_scans import finished, rows\n"
        f"explorers = [finished(rows({trials})) for _ in range({runs})]"
    )
    paints = []
    for run in range(runs):
        started = tab.page.evaluate("performance.now()")
        notebook.start(f"explorers[{run}].show()")
        paints.append(paint_time(tab.page, run) - started)
        tab.page.wait_for_function("!document.body.innerText.includes('has a moment')", polling=200)
        notebook.command("notebook:clear-all-cell-outputs")
    tab.close()
    return paints


def measure_flood(browser, lab):
    tab = new_tab(browser)
    notebook = lab.new_notebook(tab.page, "flood")
    notebook.run(FLOOD)
    times = notebook.value("times")
    tab.close()
    return times


def measure_scans(browser, lab, trials, pairs):
    """Seconds in all and inside the view: for a kernel's first scan, then with and without it."""
    tab = new_tab(browser)
    notebook = lab.new_notebook(tab.page, "scan")
    notebook.run(SCAN_SET_UP.format(benchmarks=str(Path(__file__).resolve().parent), trials=trials))

    def scan(view):
        notebook.run(f"times = time_scan({view})")
        times = notebook.value("times")
        notebook.command("notebook:clear-all-cell-outputs")
        return times

    first, timings = scan(True), {True: [], False: []}
    for pair in range(pairs):
        for view in (False, True) if pair % 2 else (True, False):
            timings[view].append(scan(view))
    tab.close()
    return first, timings[True], timings[False]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=5000, help="made-up trials to draw")
    parser.add_argument("--runs", type=int, default=3, help="paints and drags to time")
    parser.add_argument("--scan-trials", type=int, default=48, help="of the digits scan, up to 48")
    parser.add_argument("--pairs", type=int, default=3, help="scans with and without the view")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        paints, brushes = measure_file(browser, Path(name), options.trials, options.runs)
        with jupyter_lab(name, {"KERAS_BACKEND": "jax", "XDG_CACHE_HOME": name}) as lab:
            widget_paints = measure_widget(browser, lab, options.trials, options.runs)
            flood = measure_flood(browser, lab)
            first, shown, hidden = measure_scans(browser, lab, options.scan_trials, options.pairs)

    print(f"| {options.trials:,} trials | Median | Slowest | Target |\n|---|---|---|---|")
    for what, times, target in [
        ("First paint, HTML file", paints, 1000),
        ("First paint, JupyterLab", widget_paints, 1000),
        ("Brush", brushes, 100),
    ]:
        print(f"| {what} | {statistics.median(times):.0f} ms | {max(times):.0f} ms | {target} ms |")

    with_view, without = (statistics.median(t for t, _ in scans) for scans in (shown, hidden))
    inside = statistics.median(part / total for total, part in shown)
    print(f"\n| Digits scan, {options.scan_trials} trials | Scan | Cost of the view | Target |")
    print("|---|---|---|---|")
    for what, seconds, cost in [
        ("Time inside the view, first scan of a kernel", first[0], first[1] / first[0]),
        ("Time inside the view, later scans", with_view, inside),
        (f"Whole scan, against {without:.1f} s with no view", with_view, with_view / without - 1),
        ("Made up: 64 running trials, 5,120 epochs a second", flood[0], flood[1] / flood[0]),
    ]:
        print(f"| {what} | {seconds:.1f} s | {cost:.1%} | 5% |")


if __name__ == "__main__":
    main()
