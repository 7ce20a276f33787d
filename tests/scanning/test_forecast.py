"""What a running scan says of itself, and its time left on a clock that the test moves."""

from types import SimpleNamespace

import pytest
from support.scans import quick_scan, regression

from tpu_magic.common.activity import Activity, doing
from tpu_magic.explorer import Explorer, summary
from tpu_magic.scanning.forecast import Forecast, TimeBudget


@pytest.fixture
def now(monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0])
    monkeypatch.setattr("tpu_magic.scanning.forecast.time", clock)
    return now


@pytest.mark.parametrize("together", [1, 8, 24])
def test_from_a_fifth_on_the_time_left_is_within_a_factor_of_two(together, now):
    said = []
    forecast = Forecast(8, refits=False)

    def spend(seconds, unasked):
        said.append((now[0], forecast.progress(0, unasked).seconds_left))
        now[0] += seconds

    groups = [range(first, first + together) for first in range(0, 24, together)]
    for group in [*groups, range(24, 32)]:
        for key in group:
            with forecast.starting(key, "search" if key < 24 else "confirmation"):
                spend(0.3, max(0, 23 - key))
        unasked = max(0, 23 - group[-1])
        for key in group:
            forecast.note_activity(Activity.COMPILING)
            spend(0.5, unasked)
            forecast.note_activity(Activity.TRAINING)
            spend(0.02, unasked)
            forecast.note_epoch(key, left=19)
        for left in reversed(range(19)):
            for key in group:
                spend(0.02, unasked)
                forecast.note_epoch(key, left)
        for key in group:
            forecast.note_end(key)
    ratios = [left / (now[0] - at) for at, left in said if now[0] / 5 < at < now[0] - 1]
    assert 0.5 < min(ratios) <= max(ratios) < 2


@pytest.mark.usefixtures("runtime")
def test_every_phase_is_named_and_has_a_time_left(monkeypatch):
    said, note_progress = [], Explorer.note_progress

    def listen(explorer, progress):
        note_progress(explorer, progress)
        said.append((summary.activity(explorer._board), progress))

    def function(*arguments):
        with doing(Activity.COMPUTING_FEATURES):
            pass
        return regression(*arguments)

    monkeypatch.setattr(Explorer, "note_progress", listen)
    quick_scan(function, {"rate": [0.01, 0.1]}, confirm=1, refit=True)
    assert "computing features" in dict(said)
    for phase in ("training", "confirming", "refitting"):
        last = [progress for text, progress in said if text.startswith(phase)][-1]
        assert last.seconds_left > 0
        assert 0 < last.share < 1


@pytest.mark.parametrize(
    ("waited", "shown"), [(3, Activity.WAITING_FOR_DATA), (0.1, Activity.TRAINING)]
)
def test_between_two_chunks_the_activity_is_the_one_that_takes_longer(waited, shown, now):
    forecast = Forecast(0, refits=False)
    for seconds, activity in [(1, Activity.WAITING_FOR_DATA), (waited, Activity.TRAINING)]:
        now[0] += seconds
        forecast.note_activity(activity)
    assert forecast.progress(0, 0).activity is shown


def test_evaluations_that_end_together_are_not_taken_to_cost_nothing(now):
    forecast = Forecast(0, refits=False)
    budget = TimeBudget(now[0] + 20 * 60, 0, forecast)

    def start(key):
        with forecast.starting(key, "search"):
            pass

    for key in range(4):
        start(key)
    now[0] += 4 * 60  # A minute each, and then all end at once.
    for key in range(4):
        forecast.note_end(key)
    start(4)
    assert budget.has_room(4, searching=True)
    assert not budget.has_room(16, searching=True)
