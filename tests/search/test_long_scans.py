"""A time budget, starting points, parameters that depend on others, and models worth keeping."""

import shutil
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from optuna.distributions import FloatDistribution
from support.scans import GRID, Calls, formula, linear_model, noticing, points, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError
from tpu_magic.scanning import forecast
from tpu_magic.search import limits

pytestmark = [pytest.mark.usefixtures("runtime"), pytest.mark.once]
ENDLESS = {"a": FloatDistribution(0, 4), "b": [10]}
BRANCHES = [{"kind": ["sgd"], "a": [1, 2], "momentum": [0, 0.9]}, {"kind": ["adam"], "a": [2, 3]}]


class Minutes(Calls):
    """Each call takes a minute, on a clock that nothing else moves."""

    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        return {"val_loss": arguments[4]["a"] + np.random.rand() / 100}

    def now(self):
        return datetime(2030, 1, 1).timestamp() + 60 * len(self.params)


@pytest.fixture
def minutes(monkeypatch):
    calls = Minutes()
    for module in (limits, forecast):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=calls.now, monotonic=calls.now))
    return calls


@pytest.mark.parametrize(
    "limit", ["4m", "0h 4min", timedelta(minutes=4), datetime(2030, 1, 1, 0, 4), "2030-01-01 00:04"]
)
def test_no_trial_starts_after_the_time(limit, minutes):
    result, said = noticing(minutes, time_limit=limit)
    assert len(result.data) == 4
    assert "`time_limit` has passed, with 2 trials not run" in said


def test_a_duration_counts_from_each_call_and_is_all_that_a_sampler_needs(minutes):
    for trials in (7, 14):
        assert len(quick_scan(minutes, ENDLESS, search="tpe", time_limit="7m").data) == trials
    assert "14 of 14 trials" in repr(tpu_magic.load("quick"))


@pytest.mark.parametrize(("limit", "trials", "each"), [(100, 60, 20), (40, 20, 10)])
def test_the_search_leaves_time_for_confirm(limit, trials, each, minutes):
    result = quick_scan(minutes, ENDLESS, search="random", time_limit=f"{limit}m", confirm=2)
    assert (len(result.data), len(minutes.params)) == (trials, limit)
    assert result.confirmation["evaluations"].tolist() == [each] * 2


@pytest.mark.parametrize("option", [{"confirm": 5}, {"cv": 5}], ids=list)
def test_the_last_round_or_trial_leaves_time_for_the_refit(option, minutes):
    options = {"search": "random", "time_limit": "40m", "refit": True, **option}
    assert "no time for `refit`" not in noticing(minutes, ENDLESS, **options)[1]
    assert len(minutes.params) == 7 * 5 + 1


def test_a_lone_trial_is_no_reason_to_stop_searching(minutes):
    result = quick_scan(minutes, ENDLESS, search="random", time_limit="4m", confirm=2, repeats=2)
    assert len(result.data) == 2


@pytest.mark.parametrize("search", ["grid", "tpe"])
def test_starting_points_come_first_and_once_also_partial_or_off_the_grid(search):
    calls, starts = Calls(), [{"a": 3.0, "b": 20}, {"a": 2.5}, {"b": 20, "a": 3}]
    for _ in range(2):
        result = quick_scan(calls, search=search, start_with=starts)
        assert points(result)[:2] in ([(3, 20), (2.5, 10)], [(3, 20), (2.5, 20)])
        assert len(set(points(result))) == len(calls.params) == 7
    assert type(calls.params[0]["a"]) is int
    assert len(quick_scan(calls, GRID | {"b": [5, 10, 20]}, start_with=starts).data) == 10
    assert len(quick_scan(search=search, start_with=starts, round_limit=3, fresh=True).data) == 3


def test_an_earlier_result_s_best_points_are_scored_afresh():
    def shifted(*call):
        return {"val_loss": formula(*call)[0]["val_loss"][-1] + 1}

    params = {"a": [1, 2, 3, 4], "b": [10, 20], "f": [abs, lambda value: value]}
    earlier = quick_scan(params=params, name="earlier")
    best = [(2, 10), (2, 10), (2, 20), (2, 20), (1, 10)]
    for start in earlier, tpu_magic.load("earlier"):
        result = quick_scan(
            shifted, params | {"c": [7]}, start_with=start, round_limit=6, fresh=True
        )
        assert points(result)[:5] == best
        assert result.data["f"].tolist()[:2] == params["f"]
        assert result.data["val_loss"][0] == pytest.approx(1.1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"search": "random"},
        {"search": "tpe"},
        {"round_limit": 6},
        {"reduction_method": lambda scan: scan, "reduction_interval": 2},
    ],
    ids=list,
)
def test_a_trial_gets_only_its_own_branch_s_parameters(options):
    calls = Calls()
    quick_scan(calls, BRANCHES[0], **options)
    for result in quick_scan(calls, BRANCHES, **options), tpu_magic.load("quick"):
        assert result.data["momentum"].isna().tolist() == [False] * 4 + [True] * 2
    assert sorted((*each.values(),) for each in calls.params) == [
        *[("adam", 2), ("adam", 3)],
        *[("sgd", a, momentum) for a in (1, 2) for momentum in (0, 0.9)],
    ]


def test_a_point_that_two_branches_share_runs_once():
    assert points(quick_scan(params=[{"a": [1, 2]}, {"a": [2, 3]}]), "a") == [(1,), (2,), (3,)]


def test_tpe_finds_the_better_branch_and_resumes():
    params = [{"a": [2]}, {"a": FloatDistribution(5, 9), "c": [0]}, {"a": FloatDistribution(0, 4)}]
    options = {"params": params, "search": "tpe", "seed": 0}
    quick_scan(round_limit=15, **options)
    result = quick_scan(round_limit=40, **options)
    assert points(result, "a") == points(quick_scan(round_limit=40, name="whole", **options), "a")
    assert (result.data["a"][20:] < 5).mean() > 0.7


class Saving(Calls):
    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        return {"val_loss": [arguments[4]["a"]]}, linear_model()


def stored_models(result):
    return sorted(int(path.stem) for path in result.path.glob("models/*"))


def test_only_the_best_models_stay_and_it_starts_no_new_run():
    calls, params = Saving(), {"a": [3, 1, 4, 2, 5]}
    assert stored_models(quick_scan(calls, params, keep_models=3)) == [0, 1, 3]
    result = quick_scan(calls, params, keep_models=1)
    assert (stored_models(result), len(calls.params)) == ([1], 5)
    assert result.best_model().count_params() == 4
    with pytest.raises(TpuMagicError, match="keep_models"):
        tpu_magic.load("quick").best_models(2)
    assert quick_scan(calls, params).details["reused"] == 5


def test_a_better_trial_without_a_model_takes_none_away():
    def model(*call):
        return {"val_loss": [call[4]["a"]]}, linear_model() if call[4]["a"] > 1 else None

    assert stored_models(quick_scan(model, {"a": [2, 1, 3]}, keep_models=1)) == [0]


def test_the_confirmed_winner_keeps_all_its_fold_models():
    def model(*call):
        is_search = "confirm" not in tpu_magic.trial().folder.name
        a = call[4]["a"]
        return ({"val_loss": [a]}, linear_model()) if is_search else {"val_loss": -a}

    result = quick_scan(model, {"a": [1, 2, 3]}, cv=2, confirm=2, keep_models=1)
    assert result.best_params == {"a": 2}
    assert len(stored_models(result)) == 2
    assert result.best_model().count_params() == 8


def test_a_model_that_never_arrived_whole_is_trained_again():
    calls, params = Saving(), {"a": [1, 2, 3]}
    models = quick_scan(calls, params).path / "models"
    (models / "0.keras").unlink()
    (models / "2.keras").write_bytes((models / "2.keras").read_bytes()[:5000])
    result, said = noticing(calls, params)
    assert [each["a"] for each in calls.params] == [1, 2, 3, 1, 3]
    assert "2 stored trials will be trained again" in said
    assert len(result.best_models(3)) == 3


def test_models_that_will_not_fit_are_announced_after_the_first(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200_000))
    options = {"params": {"a": range(99)}, "performance_target": ["val_loss", 0, True]}
    assert "`keep_models=3`" in noticing(Saving(), **options)[1]
    assert "MB free" not in noticing(Saving(), keep_models=3, fresh=True, **options)[1]


def test_save_weights_best_points_to_keep_models():
    assert "`keep_models=1`" in noticing(save_weights="best")[1]
