"""Optuna's samplers and pruners."""

import math
import re
from dataclasses import replace

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from support.scans import GRID, Calls, points, quick_scan

import tpu_magic
from tpu_magic import TpuMagicError, storage
from tpu_magic.common.interval import Interval
from tpu_magic.evaluation import context
from tpu_magic.evaluation.curves import Curve, Fit
from tpu_magic.evaluation.runner import EpochEnded, Outcome
from tpu_magic.explorer import Explorer
from tpu_magic.search import optuna_adapter
from tpu_magic.search.space import branches_of
from tpu_magic.storage import Ranking, Result

pytestmark = pytest.mark.usefixtures("runtime")
WIDE = {"a": list(range(-20, 21)), "b": list(range(0, 4000, 100))}
RANGES = {"a": FloatDistribution(1e-3, 10, log=True), "b": IntDistribution(0, 100, step=5)}


@pytest.mark.once
def test_tpe_learns_where_random_does_not():
    def late_scores(search, **options):
        result = quick_scan(
            params=WIDE, search=search, round_limit=40, seed=0, fresh=True, **options
        )
        return result.data["val_loss"][20:].median()

    chance = late_scores("random")
    assert late_scores("tpe") < chance / 2
    assert late_scores("tpe", direction="max") > chance * 1.3


@pytest.mark.parametrize("search", ["random", "tpe"])
@pytest.mark.parametrize("params", [WIDE, RANGES])
def test_a_resumed_search_goes_on_like_an_unbroken_one(search, params):
    options = {"params": params, "search": search, "round_limit": 16, "seed": 1}
    calls = Calls()
    calls.faults[13] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        quick_scan(calls, **options)
    resumed = quick_scan(calls, **options)
    assert len(calls.params) == 17
    assert points(resumed) == points(quick_scan(name="unbroken", **options))
    assert points(resumed) == points(tpu_magic.load("quick"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: "tpe",
        lambda: "random",
        lambda: optuna.samplers.GridSampler(GRID),
        lambda: optuna.samplers.NSGAIISampler(population_size=2, seed=0),
    ],
)
def test_a_small_space_is_covered_without_a_repeat(make):
    result = quick_scan(search=make(), round_limit=50)
    assert sorted(points(result)) == [(a, b) for a in GRID["a"] for b in GRID["b"]]


def test_a_search_obeys_boolean_limit_and_takes_any_value():
    params = GRID | {"kind": [dict, (1, 2)]}
    result = quick_scan(params=params, search="tpe", boolean_limit=lambda p: p["a"] != 2)
    assert len(set(points(result, params))) == len(result.data) == 8
    assert set(result.data["a"]) == {1, 3}


def test_a_search_builds_on_a_grids_trials():
    calls = Calls()
    quick_scan(calls, {"a": [1.0, 2.0, 99.0], "b": [10]})
    result = quick_scan(calls, RANGES, search="tpe", round_limit=5)
    assert (result.details["reused"], len(calls.params)) == (2, 6)
    assert result.data["a"].between(1e-3, 10).all()


def test_a_grid_lists_a_distribution_that_has_an_end():
    params = {"a": FloatDistribution(0.1, 0.3, step=0.1), "b": CategoricalDistribution([10])}
    assert points(quick_scan(params=params)) == [(0.1, 10), (0.2, 10), (0.3, 10)]
    with pytest.raises(TpuMagicError, match="search='tpe'"):
        quick_scan(params=RANGES)
    with pytest.raises(TpuMagicError, match="round_limit"):
        quick_scan(params=RANGES, search="tpe")


class Curves(Calls):
    """Ends epochs as `fit` does, along a curve that `a` lifts."""

    __slots__ = ()

    def __call__(self, *arguments):
        super().__call__(*arguments)
        evaluation, curve = context._current.get(), Curve(0, [], [Fit()])
        losses = []
        while len(losses) < 9 and not evaluation.is_pruned:
            losses.append(math.exp(-len(losses)) + arguments[4]["a"])
            evaluation.add_epoch(curve, {"val_loss": losses[-1]})
            evaluation.is_pruned = evaluation.is_hopeless and len(losses) < 9
        return {"val_loss": losses}, None


@pytest.mark.once
def test_a_trial_that_starts_again_starts_its_live_curve_again(monkeypatch):
    shown = []

    def wait(runner):
        for epoch in (0, 1, 0):  # As when a worker dies.
            runner._listener(0, EpochEnded(0, epoch, {"val_loss": 1.0}))
        return runner._submitted.pop().key, Outcome(Result(metrics={"val_loss": 1.0}))

    monkeypatch.setattr("tpu_magic.evaluation.evaluating.LocalRunner.wait", wait)
    monkeypatch.setattr(Explorer, "trial_started", lambda *call: shown.append("start"))
    monkeypatch.setattr(Explorer, "epoch_ended", lambda *call, **_: shown.append("epoch"))
    monkeypatch.setattr(Explorer, "evaluation_restarted", lambda *call: shown.append("start"))
    quick_scan(params={"a": [1]}, together=1)
    assert shown[-5:] == ["start", "epoch", "epoch", "start", "epoch"]


@pytest.mark.parametrize(
    "make", [lambda: "median", lambda: "hyperband", optuna.pruners.SuccessiveHalvingPruner]
)
def test_pruning_stops_hopeless_trials_and_resumes(make):
    params = {"a": [5, 3, 6, 2, 4, 9, 8, 1, 7, 10, 11, 12, 13, 14]}
    unbroken = quick_scan(Curves(), params, prune=make(), name="unbroken").data
    is_pruned = unbroken["status"] == "pruned"
    assert is_pruned.sum() >= 4
    assert (unbroken["round_epochs"] < 9).equals(is_pruned)

    calls = Curves()
    calls.faults[9] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        quick_scan(calls, params, prune=make())
    resumed = quick_scan(calls, params, prune=make())
    assert resumed.data["round_epochs"].equals(unbroken["round_epochs"])
    assert resumed.best_params == {"a": 1}

    assert set(quick_scan(calls, params).data["round_epochs"]) == {9}
    assert len(calls.params) == 15 + is_pruned.sum()


@pytest.mark.once
def test_a_long_search_reads_only_the_best_and_the_latest_trials(monkeypatch):
    monkeypatch.setattr(optuna_adapter, "_RECENT", 8)
    monkeypatch.setattr(optuna_adapter, "_BEST", 2)
    study = optuna_adapter._new_study(Ranking(), forgets=True)
    for score in [5, 1, 6, 2, *range(10, 40)]:
        study.tell(study.ask(), score)
    assert [trial.value for trial in study.trials] == [1, 2, *range(32, 40)]

    options = {"params": WIDE, "search": "tpe", "seed": 0}
    quick_scan(round_limit=20, **options)
    resumed = quick_scan(round_limit=30, **options)
    assert points(resumed) == points(quick_scan(round_limit=30, name="whole", **options))


@pytest.mark.once
def test_a_function_s_own_reports_prune_it_also_after_resuming():
    def model(*call):
        for step in range(3):
            tpu_magic.trial().report(call[4]["a"] - step, step)
        return {"val_loss": call[4]["a"]}

    quick_scan(model, {"a": [1, 2, 3, 4, 5]}, prune="median")
    result = quick_scan(model, {"a": [1, 2, 3, 4, 5, 9, 0]}, prune="median")
    assert result.data["status"].tolist()[5:] == ["pruned", "completed"]


@pytest.mark.once
def test_trials_that_a_kill_cut_short_get_their_rows_back():
    whole = quick_scan()
    journal = whole.path / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    # As when later trials, training together or on workers, had finished first.
    journal.write_text("".join(line for line in lines if not re.search('"number": [13],', line)))
    assert len(quick_scan(time_limit="2020-01-01 00:00").data) == 4
    resumed = quick_scan()
    assert resumed.details["reused"] == 4
    assert points(resumed) == points(tpu_magic.load("quick")) == points(whole)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_pruner_that_pairs_folds_gets_each_fold_s_own_score():
    scores = {"first": [1.0] * 10, "better": [1.5] + [0.9] * 9, "worse": [2.0] * 10}

    def model(*call):
        return {"val_loss": scores[call[4]["a"]][tpu_magic.trial().fold]}

    result = quick_scan(model, {"a": list(scores)}, cv=10, prune=optuna.pruners.WilcoxonPruner())
    assert result.data["status"].tolist() == ["completed", "completed", "pruned"]


@pytest.mark.once
@pytest.mark.parametrize("make", [lambda: "hyperband", optuna.pruners.SuccessiveHalvingPruner])
def test_a_resumed_pruner_has_the_rungs_of_an_unbroken_one_though_trials_differ_in_length(make):
    def model(*call):
        for step in range(1, call[4]["steps"] + 1):
            tpu_magic.trial().report(loss := call[4]["a"] * 7 % 12 + 1 / step, step)
        return {"val_loss": loss}

    def scan(name, count):
        params = [{"steps": [3], "a": [11]}, {"steps": [200], "a": list(range(count))}]
        return quick_scan(model, params, name=name, prune=make()).data[["status", "val_loss"]]

    scan("broken", 3)
    unbroken = scan("whole", 12)
    assert scan("broken", 12).equals(unbroken)
    assert set(unbroken["status"]) == {"completed", "pruned"}


@pytest.mark.once
def test_distributions_are_stored_as_numbers():
    shapes = optuna.distributions
    params = {
        "a": shapes.FloatDistribution(0.1, 4, log=True),
        "b": shapes.IntDistribution(2, 20, step=2),
        "c": shapes.CategoricalDistribution(["x", None]),
    }
    session = storage.read_run(
        quick_scan(params=params, search="random", round_limit=1).path
    ).session
    expected = [{"a": Interval(0.1, 4.0, log=True), "b": Interval(2, 20, step=2), "c": ["x", None]}]
    assert branches_of(replace(session, params=dict.fromkeys(params))) == expected


@pytest.mark.once
def test_a_range_of_any_size_can_be_sampled_and_shown():
    assert len(quick_scan(params={"b": range(2**64)}, round_limit=3).data) == 3
    assert "3 of 3 trials" in repr(tpu_magic.load("quick"))


@pytest.mark.once
def test_a_trial_that_its_function_pruned_stays_pruned_without_a_pruner():
    def function(*call):
        if call[4]["a"] == 2:
            raise optuna.TrialPruned
        return {"val_loss": 1.0}

    first = quick_scan(function, {"a": [1, 2]}, prune="median", confirm=2)
    assert storage.read_run(first.path).trials[1].pruned_by == "function"
    again = quick_scan(function, {"a": [1, 2]})
    assert (again.details["reused"], again.data["status"][1]) == (2, "pruned")
