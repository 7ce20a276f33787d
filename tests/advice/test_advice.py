"""Each finding's words, and the `params` that follows it."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from support.planted_scans import FAULTS, planted, record
from support.scans import quick_scan

from tpu_magic.advice import advise
from tpu_magic.advice.extending import values_beyond
from tpu_magic.storage.values import decode, encode

pytestmark = pytest.mark.once

OTHER = {"other": ["a", "b", "c", "d"]}
TIME = np.linspace(0, 1, 24)


def grid(params, outcome):
    """`outcome` gives a score, a curve or a status. `other` matters, so it is never the topic."""
    trials = []
    for values in itertools.product(*params.values()):
        point = dict(zip(params, values, strict=True))
        result = outcome(point)
        if isinstance(result, str):
            trials.append(record(len(trials), point, status=result))
        else:
            cost = "abcd".index(point.get("other", "a")) * 0.11
            trials.append(record(len(trials), point, np.atleast_1d(result) + cost))
    return trials


def advice_for(params, outcome, **options):
    params = {**params, **OTHER}
    return advise(grid(params, outcome), params, "val_loss", "min", **options)


def kinds(advice):
    return [(finding.kind, finding.parameter) for finding in advice.findings]


def test_an_edge_moves_the_range_and_keeps_its_better_half():
    advice = advice_for({"lr": [1e-4, 3e-4, 1e-3, 3e-3]}, lambda p: -math.log(p["lr"]))
    assert [finding.message for finding in advice.findings] == [
        "`val_loss` still improves towards the top of `lr`'s range, 0.003, with each of the 3 "
        "best trials there, so try higher values."
    ]
    assert advice.next_params == {"lr": [3e-4, 1e-3, 3e-3, 0.01, 0.03], **OTHER}


@pytest.mark.parametrize(
    ("values", "sign"), [([0, 0.2, 0.4], 1), ([1, 2, 3], 1), ([0.5, 0.75, 1.0], -1), ([8, 16], -1)]
)
def test_no_edge_where_the_range_cannot_go_on_or_is_only_a_pair(values, sign):
    assert kinds(advice_for({"p": values}, lambda p: 50 + 3 * sign * p["p"])) == []


@pytest.mark.parametrize(
    ("row", "beyond"),
    [
        ([16, 32, 64], [128, 256]),
        ([4, 2, 1], []),
        ([7, 5, 3], [1]),
        ([1e-2, 1e-3, 1e-4], [1e-5]),
        ([0, 1e-4, 1e-3, 1e-2], [0.1]),
        ([0.003, 0.002, 0.001], [0.0005, 0.00025]),
        ([0.2, 0.5, 0.8], [0.9, 0.95]),
        ([0.9, 0.99, 0.999], [0.9995, 0.99975]),
        ([1.5, 2.0, 2.5], [3.0, 3.5]),
        ([-1, -2, -3], [-4, -5]),
    ],
)
def test_rows_go_on_with_valid_values(row, beyond):
    found = values_beyond(row)
    assert found == beyond
    assert list(map(type, found)) == list(map(type, beyond))


@pytest.mark.parametrize(
    ("given", "values", "following"),
    [
        (range(100, 10**12, 100), [100, 10**11, 5 * 10**11, 10**12 - 100], None),
        (range(10, 110), [10, 35, 60, 85, 109], range(60, 160)),
        ((2, 10, 4), [2, 4, 6, 8], [4, 6, 8, 10, 12]),
        (np.array([2, 4, 6]), [2, 4, 6], [4, 6, 8, 10]),
        (IntDistribution(8, 40, step=8), [8, 16, 24, 32, 40], IntDistribution(24, 56, step=8)),
        (CategoricalDistribution([2, 4, 6]), [2, 4, 6], [4, 6, 8, 10]),
        (
            FloatDistribution(1e-6, 1e-2, log=True),
            [1e-6, 1e-5, 1e-4, 1e-3, 1e-2],
            FloatDistribution(1e-4, 1e-1, log=True),
        ),
    ],
)
@pytest.mark.parametrize("stored", [False, True])
def test_every_kind_of_range_is_extended(given, values, following, stored):
    trials = grid({"p": values, **OTHER}, lambda p: 9.0 - values.index(p["p"]))
    params = {"p": decode(encode(given)) if stored else given, **OTHER}
    found = advise(trials, params, "val_loss", "min").next_params["p"]
    assert found == following if following else found[-1] > given[-1]


def test_a_cliff_beside_the_best_trial_is_cut_off_and_is_no_edge():
    advice = advice_for(
        {"lr": [0.001, 0.01, 0.1, 1.0]}, lambda p: "diverged" if p["lr"] == 1 else 1 / p["lr"]
    )
    assert [finding.message for finding in advice.findings] == [
        "All 4 trials with `lr` = 1 diverged, and the best trial is right beside that at 0.1, so "
        "stay short of it, or try gradient clipping or a warm-up to get further."
    ]
    assert advice.next_params["lr"] == [0.001, 0.01, 0.1]


def test_a_region_of_two_parameters_loses_the_values_that_the_best_trial_does_not_need():
    def outcome(p):
        if p["optimizer"] == "sgd" and p["lr"] >= 0.1:
            return "failed"
        return abs(math.log10(p["lr"]) + 1) + (p["optimizer"] != "adam")

    params = {"lr": [0.001, 0.01, 0.1, 1.0], "optimizer": ["adam", "sgd"]}
    advice = advice_for(params, outcome)
    (finding,) = advice.findings
    assert "All 8 trials with" in finding.message
    assert "`lr` ≥ 0.1" in finding.message
    assert "`optimizer` = sgd" in finding.message
    assert "failed (ValueError)" in finding.message
    assert advice.next_params == {**params, "optimizer": ["adam"], **OTHER}


def test_a_finite_loss_that_exploded_counts_as_diverged():
    params = {"lr": [0.01, 0.1, 1.0], **OTHER}
    trials = [
        replace(trial, history={"loss": [2.0, 1e9 if trial.params["lr"] == 1 else 1.0]})
        for trial in grid(params, lambda p: p["lr"])
    ]
    assert advise(trials, params, "val_loss", "min").next_params["lr"] == [0.01, 0.1]


def test_undertrained_trials_get_twice_the_epochs_and_no_edge_as_well():
    advice = advice_for({"epochs": [6, 12, 24]}, lambda p: 3 - 2 * TIME[: p["epochs"]])
    assert kinds(advice) == [("undertrained", "epochs")]
    assert advice.next_params["epochs"] == [48]


def test_overfit_trials_stop_near_their_best_epoch_unless_its_weights_were_kept():
    params = {"epochs": [24], "seed": [1, 2], **OTHER}
    trials = grid(params, lambda p: p["seed"] + abs(TIME - TIME[9]))
    advice = advise(trials, params, "val_loss", "min")
    assert kinds(advice) == [("overfit", "epochs")]
    assert advice.next_params["epochs"] == [10]
    kept = [replace(t, metrics={"val_loss": min(t.history["val_loss"])}) for t in trials]
    assert kinds(advise(kept, params, "val_loss", "min")) == []


def test_an_irrelevant_parameter_is_fixed_at_the_value_of_the_best_trial():
    advice = advice_for({"act": [math.sin, math.cos, math.tan]}, lambda p: 1, confirmed=True)
    assert kinds(advice) == [("irrelevant", "act")]
    assert advice.next_params["act"] == [math.sin]


def test_a_parameter_that_matters_only_with_another_is_not_irrelevant():
    params = {"a": [False, True], "b": [False, True], "c": list("vwxyz")}
    advice = advice_for(params, lambda p: 1 + 0.2 * (p["a"] != p["b"]) + ord(p["c"]))
    assert [kind for kind, name in kinds(advice) if name in ("a", "b")] == []


def test_noise_comes_from_the_folds_and_ends_with_a_confirmation():
    params = {"p": ["x", "y"], **OTHER}
    places = [[fold, 0] for fold in range(4)]
    trials = grid(params, lambda p: 1 + (p["p"] == "y"))

    def found(spread, confirmed=False):
        folded = [replace(t, spread={"val_loss": spread}, evaluations=places) for t in trials]
        return advise(folded, params, "val_loss", "min", confirmed).findings

    assert [finding.message for finding in found(0.5)] == [
        "The 3 best trials are within 0.22 of each other in `val_loss`, while it varies by ±0.5 "
        "among one trial's folds and repeats, so pass `confirm=3` to see whether the winner is "
        "better or lucky."
    ]
    assert found(0.1) == found(0.5, confirmed=True) == []


def test_each_dict_of_a_list_is_judged_by_its_own_trials():
    sgd = {"optimizer": ["sgd"], "lr": [0.1, 0.3, 1.0], **OTHER}
    adam = {"optimizer": ["adam"], "lr": [1e-5, 1e-4, 1e-3], **OTHER}
    trials = grid(sgd, lambda p: "diverged" if p["lr"] == 1 else 99 + p["lr"])
    trials += grid(adam, lambda p: -math.log(p["lr"]))
    advice = advise(trials, [sgd, adam], "val_loss", "min")
    assert kinds(advice) == [("diverged", "lr"), ("edge", "lr")]
    assert advice.next_params == [{**sgd, "lr": [0.1, 0.3]}, {**adam, "lr": [1e-4, 1e-3, 1e-2]}]


@pytest.mark.parametrize("case", ["few", "all failed", "no direction", "no such metric"])
def test_nothing_is_said_without_evidence(case):
    scan = planted(0, "undertrained", "grid")
    failed = [record(t.number, t.params, status="failed") for t in scan.trials]
    trials = {"few": scan.trials[:7], "all failed": failed}.get(case, scan.trials)
    metric = "other" if case == "no such metric" else scan.metric
    advice = advise(trials, scan.params, metric, None if case == "no direction" else "min")
    assert (advice.findings, advice.next_params) == ([], scan.params)


@pytest.mark.parametrize("search", ["grid", "random"])
def test_the_next_params_run_as_they_are(search):
    for seed, fault in enumerate(FAULTS):
        scan = planted(seed, fault, search)
        following = advise(scan.trials, scan.params, scan.metric, scan.direction).next_params
        result = quick_scan(params=following, name=fault, search=search, round_limit=3)
        assert list(result.data["status"]) == ["completed"] * 3
        assert result.data["units"].dtype.kind == "i"


ODD_VALUES = [
    [1],
    [0, 1],
    [True, False],
    [None, 2, 4],
    [1, 1, 2],
    [0, 0.5, 1],
    [-1, 0, 1],
    [1e-300, 1, 1e300],
    [10**30, 10**31, 10**32],
    [math.nan, 1.0, math.inf],
    [[64], [64, 32], (8,)],
    [{"a": 1}, {"a": 2}],
    [np.zeros(2), np.ones(2)],
    np.array([0.1, 0.2, 0.4], "float32"),
    range(100, 0, -3),
    range(0, 5),
]


def test_odd_values_and_curves_never_break_the_end_of_a_scan():
    random = np.random.default_rng(0)
    for _ in range(150):
        names = random.permutation(["epochs", "a", "b"])[: random.integers(1, 4)]
        params = {str(name): ODD_VALUES[random.integers(len(ODD_VALUES))] for name in names}
        slope, noise, bend = random.choice([-1, 0, 1]), random.choice([0, 0.1]), random.normal()
        cliff, trials = random.choice([0, 0.6, 2]), []
        for number in range(random.integers(8, 40)):
            places = {name: random.integers(len(values)) for name, values in params.items()}
            along = places[names[0]] / len(params[names[0]])
            time = np.linspace(0, 1, random.choice([1, 2, 3, 20]))
            curve = slope * along + bend * time + random.normal(0, noise, len(time))
            curve[random.random(len(time)) < 0.01] = math.nan
            status = random.choice(["completed", "pruned", "failed"], p=[0.8, 0.15, 0.05])
            point = {name: params[name][place] for name, place in places.items()}
            trials.append(record(number, point, curve, "diverged" if along > cliff else status))
        with np.errstate(all="raise", under="ignore"):
            advice = advise(trials, params, "val_loss", random.choice(["min", "max"]))
        assert advice.next_params.keys() == params.keys()
        assert all(len(values) for values in advice.next_params.values())
