"""Each finding's words, and the `params` that follows it."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from support.planted_scans import FAULTS, planted, record
from support.scans import quick_scan

from tpu_magic.advice import advise, condensed
from tpu_magic.advice.values import values_beyond
from tpu_magic.common.interval import Interval
from tpu_magic.explorer import Advice, Finding
from tpu_magic.search.space import without_optuna
from tpu_magic.storage import Confirmation, Ranking

pytestmark = pytest.mark.once

OTHER = {"other": ["a", "b", "c", "d"]}
LOSS = Ranking("val_loss", "min")
CONFIRMED = Ranking("val_loss", "min", Confirmation("val_loss", [0], [1], [0], [2], [4], [True]))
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


def advice_for(params, outcome, ranking=LOSS):
    params = {**params, **OTHER}
    return advise(grid(params, outcome), params, ranking)


def kinds(advice):
    return [(finding.kind, finding.parameter) for finding in advice.findings]


def test_an_edge_moves_the_range_and_keeps_its_better_half():
    advice = advice_for({"lr": [1e-4, 3e-4, 1e-3, 3e-3]}, lambda p: -math.log(p["lr"]))
    assert [finding.message for finding in advice.findings] == [
        "`val_loss` still improves towards the top of `lr`'s range, 0.003, with each of the 3 "
        "best trials in that half, so try higher values."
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
def test_every_kind_of_range_is_extended(given, values, following):
    trials = grid({"p": values, **OTHER}, lambda p: 9.0 - values.index(p["p"]))
    params = {"p": without_optuna(given), **OTHER}
    found = advise(trials, params, LOSS).next_params["p"]
    assert found == without_optuna(following) if following else found[-1] > given[-1]


def test_a_cliff_beside_the_best_trial_is_cut_off_and_is_no_edge():
    advice = advice_for(
        {"lr": [0.001, 0.01, 0.1, 1.0]}, lambda p: "diverged" if p["lr"] == 1 else 1 / p["lr"]
    )
    assert [finding.message for finding in advice.findings] == [
        "4 of 4 trials with `lr` ≥ 1 diverged, so leave that region out, or try gradient "
        "clipping or a warm-up."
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
    assert "8 of 8 trials with" in finding.message
    assert "`lr` ≥ 0.1" in finding.message
    assert "`optimizer` = sgd" in finding.message
    assert "failed (ValueError: no good)" in finding.message
    assert advice.next_params == {**params, "optimizer": ["adam"], **OTHER}


def test_a_finite_loss_that_exploded_counts_as_diverged():
    params = {"lr": [0.01, 0.1, 1.0], **OTHER}
    trials = [
        replace(trial, history={"loss": [2.0, 1e9 if trial.params["lr"] == 1 else 1.0]})
        for trial in grid(params, lambda p: p["lr"])
    ]
    assert advise(trials, params, LOSS).next_params["lr"] == [0.01, 0.1]


def test_undertrained_trials_get_twice_the_epochs_and_no_edge_as_well():
    advice = advice_for({"epochs": [6, 12, 24]}, lambda p: 3 - 2 * TIME[: p["epochs"]])
    assert kinds(advice) == [("undertrained", "epochs")]
    assert advice.next_params["epochs"] == [48]


def test_overfit_trials_stop_near_their_best_epoch_unless_its_weights_were_kept():
    params = {"epochs": [24], "seed": [1, 2], **OTHER}
    trials = grid(params, lambda p: p["seed"] + abs(TIME - TIME[9]))
    advice = advise(trials, params, LOSS)
    assert kinds(advice) == [("overfit", "epochs")]
    assert advice.next_params["epochs"] == [10]
    kept = [replace(t, metrics={"val_loss": min(t.history["val_loss"])}) for t in trials]
    assert kinds(advise(kept, params, LOSS)) == []


def test_an_irrelevant_parameter_is_fixed_at_the_value_of_the_best_trial():
    advice = advice_for({"act": [math.sin, math.cos, math.tan]}, lambda p: 1, ranking=CONFIRMED)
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

    def found(spread, ranking=LOSS):
        folded = [replace(t, spread={"val_loss": spread}, evaluations=places) for t in trials]
        return advise(folded, params, ranking).findings

    assert [finding.message for finding in found(0.5)] == [
        "The 3 best trials are within 0.22 of each other in `val_loss`, while it varies by ±0.5 "
        "among one trial's folds and repeats, so pass `confirm=3` to see whether the winner is "
        "better or lucky."
    ]
    assert found(0.1) == found(0.5, CONFIRMED) == []


def test_each_dict_of_a_list_is_judged_by_its_own_trials():
    sgd = {"optimizer": ["sgd"], "lr": [0.1, 0.3, 1.0], **OTHER}
    adam = {"optimizer": ["adam"], "lr": [1e-5, 1e-4, 1e-3], **OTHER}
    trials = grid(sgd, lambda p: "diverged" if p["lr"] == 1 else 99 + p["lr"])
    trials += grid(adam, lambda p: -math.log(p["lr"]))
    advice = advise(trials, [sgd, adam], LOSS)
    assert kinds(advice) == [("diverged", "lr"), ("edge", "lr")]
    assert advice.next_params == [{**sgd, "lr": [0.1, 0.3]}, {**adam, "lr": [1e-4, 1e-3, 1e-2]}]


def test_a_winner_from_off_the_grid_joins_the_dict_that_has_its_constants():
    sgd, adam = (
        {"optimizer": ["sgd"], "lr": [0.1, 1.0]},
        {"optimizer": ["adam"], "lr": [0.01, 0.03]},
    )
    trials = [record(0, {"optimizer": "adam", "lr": 0.1})]
    assert advise(trials, [sgd, adam], LOSS).next_params == [sgd, {**adam, "lr": [0.01, 0.03, 0.1]}]


def test_a_dict_whose_trials_all_fail_is_left_out():
    good, bad = {"kind": ["dense", "conv"], **OTHER}, {"kind": ["lsmt"], "cells": [8, 16]}
    trials = grid(bad, lambda p: "failed") + grid(good, lambda p: len(p["kind"]))
    advice = advise(trials, [bad, good], LOSS)
    assert [finding.message for finding in advice.findings] == [
        "2 of 2 trials of `params[0]` failed (ValueError: no good), so mend the error or leave "
        "that dict out."
    ]
    assert advice.next_params == [good]
    assert advise(trials[1:], [bad, good], LOSS).next_params == [bad, good]  # One may be chance.


@pytest.mark.parametrize("typos", [["rleu"], ["rleu", "than"], ["rleu", "than", "eul", "gleu"]])
@pytest.mark.parametrize("units", [[8, 16, 32], [8, 16, 32, 64]])
def test_every_value_that_always_fails_is_left_out_among_many_constants(typos, units):
    params = {"act": ["relu", *typos, "elu"], "units": units} | {f"c{n}": [n] for n in range(12)}
    trials = grid(params, lambda p: "failed" if p["act"] in typos else len(p["act"]))
    advice = advise(trials, params, LOSS)
    count = len(typos) * len(units)
    assert advice.findings[0].message.startswith(
        f"{count} of {count} trials with `act` = {' or '.join(typos)} failed"
    )
    assert advice.next_params["act"] == ["relu", "elu"]


def test_two_faults_in_one_small_scan_do_not_hide_each_other():
    def outcome(p):
        return "failed" if p["act"] == "rleu" else "diverged" if p["lr"] == 1 else 2 - p["lr"]

    params = {"act": ["relu", "rleu", "elu"], "lr": [0.001, 0.01, 0.1, 1.0]}
    advice = advise(grid(params, outcome), params, LOSS)
    assert advice.next_params == {"act": ["relu", "elu"], "lr": [0.001, 0.01, 0.1]}


def test_regions_at_both_ends_of_one_parameter_are_both_left_out():
    advice = advice_for(
        {"p": list(range(9))}, lambda p: "diverged" if p["p"] > 5 else p["p"] or "failed"
    )
    assert advice.next_params["p"] == [1, 2, 3, 4, 5]


def test_of_values_that_read_alike_only_the_one_that_fails_is_left_out():
    values = [lambda: 1, lambda: "failed", lambda: 2]
    assert advice_for({"f": values}, lambda p: p["f"]()).next_params["f"] == values[::2]


def test_a_narrow_range_is_cut_between_the_best_trial_and_the_first_to_diverge():
    values = np.linspace(0.99, 0.9999, 23).tolist()
    trials = grid({"p": values}, lambda p: "diverged" if p["p"] > 0.997 else 2 - p["p"])
    advice = advise(trials, {"p": Interval(0.99, 0.9999)}, LOSS)
    assert "`p` ≥ 0.997 diverged" in advice.findings[0].message
    assert advice.next_params["p"].low == 0.99
    assert values[15] <= advice.next_params["p"].high < 0.997 < values[16]


def test_a_cut_keeps_the_steps_of_a_range_exact():
    steps = Interval(-0.3, 0.5, step=0.1)
    values = [steps.at(place) for place in range(9)]
    trials = grid({"p": values}, lambda p: "diverged" if p["p"] < 0 else 2 - p["p"])
    assert advise(trials, {"p": steps}, LOSS).next_params["p"] == Interval(0.0, 0.5, step=0.1)


def with_wild_scores(rates, wild, seed, start=()):
    """A rate of 1 or more scores `wild`. Elsewhere, "b" costs a steady 8 to 19%."""
    random = np.random.default_rng(seed)
    params = {"lr": rates, "units": [16, 32, 64], "act": ["a", "b"]}
    cost = random.uniform(0.08, 0.19)

    def outcome(p):
        tame = (1 + p["lr"] + abs(p["units"] - 32) / 100) * (1 + cost * (p["act"] == "b"))
        return [*start, wild(random) if p["lr"] >= 1 else tame * random.normal(0.3, 0.003)]

    return advise(grid(params, outcome), params, LOSS)


def test_scores_that_exploded_within_the_first_epoch_make_a_region():
    rates = [0.001, 0.01, 0.1, 1.0]
    advice = with_wild_scores(rates, lambda random: random.normal(2e6, 1e3), 0)
    assert "6 of 6 trials with `lr` ≥ 1 diverged" in advice.findings[0].message
    sizes = iter([20, 1e3, 3e4, 1e5, 1e6, 1e7])  # No leap sets these apart.
    scattered = with_wild_scores(rates, lambda _: next(sizes), 0, start=[0.7])
    assert advice.next_params["lr"] == scattered.next_params["lr"] == rates[:3]


def test_trials_that_merely_learnt_nothing_have_not_exploded():
    advice = advice_for({"p": ["quick", "slow"]}, lambda p: [90, 80 if p["p"] == "slow" else 0.1])
    assert "diverged" not in dict(kinds(advice))


@pytest.mark.parametrize("rates", [[3.0, 1.0, 0.1, 0.01], [0.001, 0.01, 0.1, 1.0], [1.0, 0.01]])
@pytest.mark.parametrize("powers", [(6, 6.5), (0, 7), (0.5, 1.3)])
def test_wild_scores_do_not_make_a_steady_effect_irrelevant(rates, powers):
    for seed in range(10):
        advice = with_wild_scores(rates, lambda random: 10 ** random.uniform(*powers), seed)
        assert ("irrelevant", "act") not in kinds(advice)


@pytest.mark.parametrize(("epochs", "following"), [(120, 50), (60, 60)])
def test_the_best_epoch_is_counted_in_epochs_and_not_in_validations(epochs, following):
    """The second function fits its model twice, so 50 is no value for its parameter."""
    params = {"epochs": [epochs], "seed": [1, 2], **OTHER}
    trials = grid(params, lambda p: p["seed"] + abs(TIME - TIME[9]))
    advice = advise([replace(trial, epochs=120) for trial in trials], params, LOSS)
    assert "best near epoch 50 " in advice.findings[0].message
    listed = {"val_loss": [*range(1, 10), *range(106, 121)]}
    trials = [replace(trial, epochs=120, logged_epochs=listed) for trial in trials]
    assert "best near epoch 106 " in advise(trials, params, LOSS).findings[0].message
    assert advice.next_params["epochs"] == [following]


@pytest.mark.parametrize("tied", [True, False])
def test_the_confirmation_decides_what_is_fixed_and_what_is_irrelevant(tied):
    table = Confirmation("val_loss", [4, 0], [1, 1.1], [0, 0], [2, 2], [4, 4], [True, tied])
    ranking = Ranking("val_loss", "min", table)
    params = {"q": list("stuvw"), "p": ["x", "y"]}
    advice = advice_for(params, lambda p: ord(p["q"]), ranking)
    assert advice.next_params["p"] == (["y"] if tied else ["x", "y"])


def test_large_numbers_are_written_out():
    advice = advice_for({"epochs": [12, 24]}, lambda p: 3000 - 800 * TIME[: p["epochs"]])
    assert "improved by about 210 over" in advice.findings[0].message
    advice = advice_for(
        {"units": [256, 512, 1024]}, lambda p: 1 / p["units"] + 9 * (p["units"] < 999)
    )
    assert "range, 1024, " in advice.findings[0].message


@pytest.mark.parametrize(("idle", "lines"), [(2, 2), (3, 1), (40, 1)])
def test_many_irrelevant_parameters_share_one_short_line(idle, lines):
    edge = Finding("edge", "rate", "Try higher values.")
    findings = [edge, *(Finding("irrelevant", f"p{n}", "Fix it.") for n in range(idle))]
    shown = condensed(Advice(findings)).findings
    assert (shown[0], len(shown)) == (edge, 1 + lines)
    assert len(shown[1].message) < 300


@pytest.mark.parametrize("case", ["few", "all failed", "no such metric"])
def test_nothing_is_said_without_evidence(case):
    scan = planted(0, "undertrained", "grid")
    failed = [record(t.number, t.params, status="failed") for t in scan.trials]
    trials = {"few": scan.trials[:7], "all failed": failed}.get(case, scan.trials)
    metric = "other" if case == "no such metric" else scan.metric
    advice = advise(trials, scan.params, Ranking(metric))
    assert (advice.findings, advice.next_params) == ([], scan.params)


@pytest.mark.parametrize("search", ["grid", "random"])
def test_the_next_params_run_as_they_are(search):
    for seed, fault in enumerate(FAULTS):
        scan = planted(seed, fault, search)
        following = scan.advice().next_params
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
            advice = advise(trials, params, Ranking("val_loss", random.choice(["min", "max"])))
        assert advice.next_params.keys() == params.keys()
        assert all(len(values) for values in advice.next_params.values())
