"""What the live view sends and how often, counted in a real kernel or against a made-up clock."""

import base64
import json
import os
import struct
from types import SimpleNamespace

import pytest
from support.kernel import Kernel
from support.made_up_scans import heading, row, rows

from tpu_magic.explorer import notebook
from tpu_magic.explorer.board import Board, LiveTrial
from tpu_magic.explorer.explorer import Throttle
from tpu_magic.explorer.feed import PageFeed
from tpu_magic.explorer.importance import Importance

WIDGET = "application/vnd.jupyter.widget-view+json"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_a_flood_of_events_is_held_to_the_rate():
    clock, sent = Clock(), 0
    throttle = Throttle(reserve=3, clock=clock)
    for step in range(20_000):
        clock.now = step * 0.005
        sent += throttle.allows(milestone=step % 30 == 0)
    assert 198 <= sent <= 204


def test_a_long_scan_gets_fewer_updates_as_each_costs_more():
    clock, sent = Clock(), 0
    throttle = Throttle(reserve=3, clock=clock)
    for step in range(1000):
        clock.now = step * 0.1
        sent += throttle.allows(milestone=True, rows=5000)
    assert 40 <= sent <= 44


def test_milestones_pass_right_after_an_epoch():
    throttle = Throttle(reserve=3, clock=Clock())
    events = [False, False, True, True]
    assert [throttle.allows(milestone=kind) for kind in events] == [True, False, True, True]


def test_ranking_the_parameters_keeps_to_its_share(monkeypatch):
    clock, ranked_at = Clock(), []

    def rank(board):
        clock.now += 0.3
        ranked_at.append(clock.now)
        return Importance()

    monkeypatch.setattr(notebook, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(notebook, "rank_parameters", rank)
    board = Board(heading(30), rows(30))
    shown = notebook.ExplorerWidget(board, "fallback")
    for _ in range(500):
        clock.now += 1.5
        board.finish_trial(row(0))
        shown.send_news()
        assert 0.3 * len(ranked_at) <= 0.016 * clock.now
    assert 0.3 * len(ranked_at) > 0.01 * clock.now


def test_a_page_holds_only_what_is_new():
    board = Board(heading(500), rows(300))
    feed = PageFeed(board)
    board.running[301] = LiveTrial({"lr": 1})
    epochs = board.running[301].curves[0].epochs
    epochs += [{"loss": 3}, {"loss": 2}]
    feed.next_page(Importance())
    board.finish_trial(row(300))
    epochs.append({"loss": float("-inf")})
    page = json.loads(feed.next_page(Importance()))
    assert [new["number"] for new in page["rows"]] == [300]
    ((curve,),) = [trial["curves"] for trial in page["running"]]
    ((name, packed),) = curve["values"]
    assert (curve["first"], name) == (2, "loss")
    assert struct.unpack("<f", base64.b64decode(packed)) == (float("-inf"),)
    assert "about" not in page
    assert "params" not in page["running"][0]


@pytest.fixture(scope="module")
def kernel(request):
    paths = filter(None, [str(request.config.rootpath / "tests"), os.environ.get("PYTHONPATH")])
    with Kernel(env={"PYTHONPATH": os.pathsep.join(paths)}) as started:
        started.check("from support.made_up_scans import *")
        yield started


def states_of(cell):
    states = [message["content"].get("data", {}).get("state", {}) for message in cell.messages]
    return [state for state in states if "page_count" in state]


def newest_page(state):
    return json.loads(state[f"page_{state['page_count'] - 1 - state['first_page']}"])


def pages_of(cell):
    return list(map(newest_page, states_of(cell)))


@pytest.mark.slow
def test_the_widgets_state_does_not_grow_with_the_number_of_updates(kernel):
    # In several cells, because a kernel drops messages once a thousand are unread.
    epochs = "for n in range(250): explorer.epoch_ended(20, {'loss': n}); explorer._view.update()"
    cells = [
        "explorer = Explorer(heading(21), rows(20)); explorer.show()",
        "explorer.trial_started(20, {})",
        *[epochs] * 6,
        "explorer.trial_finished(row(20)); explorer.finish()",
    ]
    state, sizes = {}, []
    for change in (change for cell in cells for change in states_of(kernel.check(cell))):
        state |= {key: value for key, value in change.items() if "page" in key}
        sizes.append(sum(len(str(value)) for value in state.values()))
    assert len(sizes) > 1500
    assert max(sizes) < 250_000
    assert len(state) < 500
    # A browser that reads nothing until the end still finds every row.
    slots = range(state["page_count"] - state["first_page"])
    pages = [json.loads(state[f"page_{slot}"]) for slot in slots]
    assert [new["number"] for page in pages for new in page["rows"]] == list(range(21))


@pytest.mark.slow
def test_a_fast_scan_sends_each_row_once_in_few_pages_from_the_cells_thread(kernel):
    cell = kernel.check(
        "import sys, threading, time\n"
        "session, senders, start = get_ipython().kernel.session, set(), time.monotonic()\n"
        "def send(stream, kind, *args, _send=session.send, **kwargs):\n"
        "    if kind == 'comm_msg': senders.add(threading.current_thread().name)\n"
        "    return _send(stream, kind, *args, **kwargs)\n"
        "session.send = send\n"
        "explorer = Explorer(heading(200)); explorer.show()\n"
        "for trial in rows(200): play(explorer, trial)\n"
        "explorer.finish()\n"
        "seconds = time.monotonic() - start"
    )
    pages = pages_of(cell)
    assert [new["number"] for page in pages for new in page["rows"]] == list(range(200))
    assert len(pages) <= 7 + 2 * kernel.value("seconds")
    assert pages[-1]["head"]["finished"]
    assert pages[-1]["importance_due"]
    assert kernel.value("[list(senders), 'sklearn' in sys.modules]") == [["MainThread"], False]


@pytest.mark.slow
def test_a_later_cell_shows_the_result_again_and_an_interrupted_trial_is_gone(kernel):
    cell = kernel.check(
        "explorer = Explorer(heading(9), rows(2)); explorer.show()\n"
        "explorer.trial_started(2, {}); explorer.finish()"
    )
    assert [len(page["running"]) for page in pages_of(cell)] == [0, 1, 0]
    view, summary = kernel.check("explorer.show()").outputs
    assert view["data"][WIDGET] == cell.outputs[0]["data"][WIDGET]
    assert "2 of 9 trials done" in summary["data"]["text/html"]


@pytest.mark.slow
def test_a_wait_is_announced_before_it_begins_however_many_updates_came_before(kernel):
    cell = kernel.check(
        "explorer = Explorer(heading(50)); explorer.show()\n"
        "for trial in rows(40): play(explorer, trial)\n"
        "explorer.note_progress(Progress(Activity.COMPILING, 0.5, 60))"
    )
    heads = [page["head"] for page in pages_of(cell)]
    assert heads[0]["activity"] == "starting"
    assert (heads[-1]["activity"], heads[-1]["left"]) == ("compiling", "1 min 00 s")


@pytest.mark.slow
def test_after_an_interrupted_rerun_the_earlier_result_has_no_selection(kernel):
    cell = (
        "new = Explorer(heading(2), rows(2)); new.replace_earlier(); new.show()\n"
        "new.update_heading(interrupted=stops); new.finish()\n"
        "if not stops: result = new"
    )
    for stops in (False, True):
        kernel.check(f"stops = {stops}")
        kernel.check(cell)
    assert "result of an earlier scan" in kernel.run("result.selected()").error
    kernel.check("result.show(); result.selected()")
