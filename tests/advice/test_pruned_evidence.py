"""Scans of a formula under halving and under constraints, whose truth is known."""

import math
import random
from dataclasses import replace
from itertools import product

import pytest
from support.made_up_scans import heading
from support.planted_scans import record

from tpu_magic.advice import advise
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.importance import rank_parameters
from tpu_magic.search.halving import Halving
from tpu_magic.storage import Constraint, Ranking

pytestmark = pytest.mark.once

GRID = {
    "rate": [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2],
    "dropout": [0.1, 0.2, 0.3, 0.4, 0.5],
    "units": [16, 32, 64, 128],
}
EPOCHS = 20


def halved(seed, count):
    """Trials that the real pruner has judged, and the parameter whose higher values decide."""
    draw, pruner, trials = random.Random(seed), Halving(Ranking()), []
    decisive = list(GRID)[seed % 3]
    points = [dict(zip(GRID, values, strict=True)) for values in product(*GRID.values())]
    for number, params in enumerate(draw.sample(points, count)):
        lack = {n: 1 - GRID[n].index(value) / (len(GRID[n]) - 1) for n, value in params.items()}
        final = 0.2 + lack[decisive] + 0.1 * sum(lack.values()) + draw.gauss(0, 0.05)
        speed = draw.uniform(0.3, 0.5)
        curve = [final + math.exp(-speed * epoch) for epoch in range(EPOCHS)]
        pruner.start(number, None)
        for epoch, loss in enumerate(curve):
            if pruner.after_epoch(number, 0, epoch, {"val_loss": loss}, EPOCHS - epoch - 1):
                break
        status = "completed" if epoch == EPOCHS - 1 else "pruned"
        trials.append(record(number, params, curve[: epoch + 1], status))
        pruner.finish(trials[-1])
    return trials, decisive


@pytest.mark.parametrize("count", [30, 120])
def test_under_halving_the_parameter_that_decides_comes_first(count):
    ranked = advised = 0
    for seed in range(12):
        trials, decisive = halved(seed, count)
        assert sum(trial.status == "pruned" for trial in trials) > count / 2
        ranked += list(rank_parameters(Board(heading(count), trials)).shares)[:1] == [decisive]
        findings = advise(trials, GRID, Ranking()).findings
        advised += [(each.kind, each.parameter) for each in findings[:1]] == [("edge", decisive)]
        assert ("irrelevant", decisive) not in [each[:2] for each in findings]
    assert min(ranked, advised) >= 11, (ranked, advised)


@pytest.mark.parametrize(
    ("limit", "widest"),
    [("weight_count < 1e9", 512), ("weight_count < 30000", 256), ("units <= 128", 128)],
)
def test_advice_proposes_no_width_that_would_break_a_constraint(limit, widest):
    grid = {"units": GRID["units"], "dropout": GRID["dropout"]}
    trials = [
        record(
            n, {"units": u, "dropout": d}, [1 / u + (d - 0.3) ** 2 / 9], weight_count=75 * u + 10
        )
        for n, (u, d) in enumerate(product(*grid.values()))
    ]
    advice = advise(trials, grid, Ranking(constraints=(Constraint.parse(limit),)))
    assert max(advice.next_params["units"]) == widest


def test_an_error_is_not_blamed_on_a_rate_that_diverges():
    grid = {"rate": [0.01, 0.1, 1, 10], "act": ["relu", "elu", "tanh", "rleu"], "n": [1, 2]}
    trials = []
    for number, (rate, act, n) in enumerate(product(*grid.values())):
        status = "failed" if act == "rleu" else "diverged" if rate >= 1 else "completed"
        trial = record(number, {"rate": rate, "act": act, "n": n}, [1 + number / 99], status)
        trials.append(replace(trial, error="ValueError: unknown rleu") if trial.error else trial)
    said = {each.parameter: each.message for each in advise(trials, grid, Ranking()).findings}
    assert "8 of 8 trials with `act` = rleu failed (ValueError: unknown rleu)" in said["act"]
    assert "12 of 12 trials with `rate` ≥ 1 that raised no error diverged, so leave" in said["rate"]


def test_trials_with_names_of_their_own_get_advice_on_those_that_they_share():
    trials, decisive = halved(0, 120)
    for trial in trials[::2]:
        trial.params["extra"], trial.keys["extra"] = 1, "1"
    findings = advise(trials, GRID | {"extra": [1, 2], "unused": [1]}, Ranking()).findings
    assert findings[0][:2] == ("edge", decisive)
