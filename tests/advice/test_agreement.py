"""The advice agrees with its scan, whatever the space, and never gets in the scan's way."""

import json
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import replace

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from support.old_runs import as_format_1
from support.planted_scans import record
from support.scans import GRID, noticing, quick_scan

import tpu_magic
from tpu_magic.advice import advise
from tpu_magic.common.interval import Interval
from tpu_magic.common.notices import recording
from tpu_magic.identity.fingerprint import digest_of
from tpu_magic.scanning.view import advice_of
from tpu_magic.search.space import Dimension, Point, Space, as_distribution
from tpu_magic.storage import Confirmation, Ranking, read_run

pytestmark = pytest.mark.once

# Values as the advice gets them, and some that only `start_with` could try.
DIMENSIONS = [
    (["relu", "elu", "tanh", "gelu"], ["silu", None]),
    ([None, 2, 4], [3]),
    ([1e-4, 1e-3, 1e-2, 1e-1], [3e-3, 1.0, None]),
    ([64, 16, 32, 16], [24, 8]),
    ([0.5], [0.7]),
    ((2, 12, 5), [3, 40]),
    (range(1, 6), [0, 2.5]),
    (range(500, 0, -5), [7, 600, 10**6]),
    (range(2**64), [-1]),
    (Interval(1e-5, 1e-1, log=True), [1.0, 0.0, None]),
    (Interval(0.99, 0.9999), [0.9]),
    (Interval(-3.0, 3.0), [4.0]),
    (Interval(-0.3, 0.5, step=0.1), [0.25, 0.7]),
    (Interval(16, 256, log=True, step=1), [512, 20.5]),
    (Interval(8, 40, step=8), [12, 48]),
]


def made_up_scan(chance):
    """Trials, their `params` and their ranking, with slopes, cliffs and failures at random."""
    dicts, trials = [], []
    for number in range(chance.choice([1, 1, 2, 3])):
        chosen = {
            name: chance.choice(DIMENSIONS) for name in chance.sample("abc", chance.randint(1, 3))
        }
        dicts.append({"kind": [number]} | {name: values for name, (values, _) in chosen.items()})
        dimensions = {name: Dimension.of(values) for name, values in dicts[-1].items()}
        slopes = {name: chance.choice([-1, 0, 1]) for name in dimensions}
        safe = {n: (chance.choice([0, 0, 0, 0.2]), chance.choice([1, 1, 0.7])) for n in chosen}
        fate, mishaps = (
            chance.choice(["failed", "diverged", "exploded"]),
            chance.choice([0, 0, 0.1, 1]),
        )
        for _ in range(chance.choice([3, 12, 40])):
            along = {name: chance.random() for name in dimensions}
            params = {name: value_along(dimensions[name], along[name]) for name in dimensions}
            score = 9 + sum(slopes[name] * along[name] for name in along) + chance.gauss(0, 0.01)
            is_safe = all(low <= along[name] <= high for name, (low, high) in safe.items())
            status = chance.choice(["completed"] * 9 + ["pruned"])
            if chance.random() < 0.04:
                name = chance.choice(list(chosen))
                params[name] = chance.choice(chosen[name][1])
                score -= chance.choice([0, 3])
            if not is_safe or chance.random() < mishaps:
                status, score = ("completed", 2e6) if fate == "exploded" else (fate, score)
            keys = {name: digest_of(value) for name, value in params.items()}
            trials.append(record(len(trials), params, [score], status, keys=keys))
    ranking = Ranking()
    if chance.random() < 0.5 and len(best := ranking.contenders(trials)[:3]) == 3:
        numbers = chance.sample([trial.number for trial in best], 3)
        tied = [True, chance.random() < 0.5, False]
        table = Confirmation("val_loss", numbers, [1, 2, 3], [0] * 3, [4] * 3, [5] * 3, tied)
        ranking = replace(ranking, confirmation=table)
    return trials, dicts, ranking


def value_along(dimension, share):
    values = dimension.values
    if not isinstance(values, Interval):
        return values[int(share * dimension.size)]
    if values.log:
        value = values.low * (values.high / values.low) ** share
        return round(value) if values.step else value
    if values.step:
        return values.at(int(share * values.size))
    return values.low + share * (values.high - values.low)


def meets(condition, values):
    """Whether any of the values meets a condition as a message words it."""
    _, sign, text = condition
    if isinstance(values, Interval):
        values = [values.low, values.high]
    elif isinstance(values, range) and values[100:]:
        values = [values[0], values[-1]]
    if sign == "=":
        return any({str(v), str(v).removesuffix(".0")} & set(text.split(" or ")) for v in values)
    return any(v >= json.loads(text) if sign == "≥" else v <= json.loads(text) for v in values)


def test_next_params_are_a_space_with_the_winner_and_without_what_is_left_out():
    seen = Counter()
    for seed in range(500):
        trials, dicts, ranking = made_up_scan(random.Random(seed))
        advice = advise(trials, dicts if len(dicts) > 1 else dicts[0], ranking)
        following = advice.next_params if len(dicts) > 1 else [advice.next_params]
        real = [
            {n: as_distribution(v) if isinstance(v, Interval) else v for n, v in each.items()}
            for each in following
        ]
        space = Space(real, as_grid=False)
        for winner in ranking.contenders(trials)[:1]:
            assert space.locate(Point(winner.params, winner.keys)), seed
        by_kind = {each["kind"][0]: each for each in following}
        for kind, name, message in advice.findings:
            number = int(found[1]) if (found := re.search(r"params\[(\d)", message)) else 0
            if "leave that dict out" in message:
                assert number not in by_kind or not ranking.contenders(trials), seed
                kind = "dict"
            elif "leave that region out" in message:
                condition = re.search(rf"`({name})` (.) (.+?) (and|that|fail|diverg)", message)
                assert not meets(condition.groups()[:3], by_kind[number][name]), (seed, message)
            assert "e+" not in message, message
            seen[kind] += 1
    assert min(seen[kind] for kind in ("dict", "diverged", "edge", "irrelevant")) >= 10, seen


def rising(x_train, y_train, x_val, y_val, params):
    return {"val_loss": 1 + params["a"]}


def test_a_winner_from_off_the_grid_joins_the_next_params_of_a_short_scan():
    result = quick_scan(rising, {"a": [2, 3]}, start_with=[{"a": 1}])
    assert result.next_params == tpu_magic.load(result.path).next_params == {"a": [1, 2, 3]}


def test_the_next_params_hold_the_confirmed_winner_after_load_too():
    def lucky_once(x_train, y_train, x_val, y_val, params):
        is_search = "confirm" not in tpu_magic.trial().folder.name
        luck = (params["kind"] == "a") * (-1 if is_search else 1) * (params["size"] == "0")
        return {"val_loss": 1 + int(params["size"]) / 10 + luck / 1000}

    params = {"kind": ["a", "b"], "size": list(map(str, range(12)))}
    result = quick_scan(lucky_once, params, confirm=2, seed=0)
    for each in (result, tpu_magic.load(result.path)):
        assert each.best_params["kind"] == "b"
        assert "b" in each.next_params["kind"]


def test_trials_that_break_a_constraint_are_no_rivals_of_the_winner():
    def costly(x_train, y_train, x_val, y_val, params):
        return {"val_loss": 20 - params["a"], "cost": params["a"]}

    result = quick_scan(costly, {"a": list(range(1, 13))}, constraints=["cost <= 1"])
    assert result.best_params == {"a": 1}
    assert 1 in result.next_params["a"]
    assert "noise" not in set(result.advice["kind"])


def test_distributions_come_back_as_optunas_also_from_an_earlier_release(monkeypatch):
    params = {
        "a": FloatDistribution(1, 3, log=True),
        "b": IntDistribution(0, 8, step=2),
        "c": CategoricalDistribution(["x", "y"]),
        "d": range(2**64),
    }
    result = quick_scan(rising, params, search="random", round_limit=3)
    assert result.next_params == tpu_magic.load(result.path).next_params == params
    as_format_1(result.path, "distributions")
    assert tpu_magic.load(result.path).next_params == params
    monkeypatch.setitem(sys.modules, "optuna.distributions", None)
    assert tpu_magic.load(result.path).next_params["c"] == ["x", "y"]


def test_each_irrelevant_parameter_has_a_row_and_the_summary_has_one_line_for_all():
    def reading_all(*call):
        return {"val_loss": 1 + call[4]["a"] + 0 * sum(call[4][name] for name in "bcd")}

    result = quick_scan(reading_all, {"a": [0, 1, 2, 3]} | {name: [0, 1] for name in "bcd"})
    assert result.advice.query("kind == 'irrelevant'")["parameter"].tolist() == list("bcd")
    assert repr(result).count("advice (irrelevant)") == 1
    assert "`b`, `c` and `d` made no clear difference" in repr(result)


def test_advice_that_fails_stops_neither_the_scan_nor_load_and_says_so_once(monkeypatch):
    monkeypatch.setattr("tpu_magic.scanning.view.advise", lambda *_: 1 / 0)
    result, said = noticing()
    assert "There is no advice, as working it out raised ZeroDivisionError" in said
    with recording() as notices:
        loaded = tpu_magic.load(result.path)
    assert len(notices) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for each in (result, loaded):
            assert (len(each.data), len(each.advice), each.next_params) == (6, 0, GRID)


def test_a_scan_whose_direction_is_unknown_gets_no_advice():
    params = {"a": list(range(10, 22))}
    run = read_run(quick_scan(rising, params).path)
    known, unknown = (
        advice_of(run.session, run.shown_trials(), Ranking(direction=direction))
        for direction in ("min", None)
    )
    assert known.findings
    assert (unknown.findings, unknown.next_params) == ([], params)
