import random
from dataclasses import replace

import numpy as np
from support.made_up_scans import heading, rows

from tpu_magic.explorer import Row
from tpu_magic.explorer.board import Board
from tpu_magic.explorer.importance import rank_parameters


def ranked(score_of, count=120):
    draw = random.Random(0)
    table = []
    for number in range(count):
        params = {"noise": draw.random(), "kind": draw.choice([None, "a", int]), "flag": number % 2}
        metrics = {"val_loss": score_of(params, draw)}
        table.append(Row(number=number, params=params, metrics=metrics))
    return rank_parameters(Board(heading(count), table))


def test_it_finds_the_parameters_that_made_the_scores():
    state = np.random.get_state()[1:3]
    shares = rank_parameters(Board(heading(96), rows(96))).shares
    assert list(shares)[:2] == ["lr", "units"]
    assert "batch_size" not in shares
    assert np.isclose(sum(shares.values()), 1)
    np.testing.assert_equal(np.random.get_state()[1:3], state)


def test_a_parameter_that_no_trial_read_has_no_share():
    table = [replace(row, unread=["units"]) for row in rows(96)]
    assert "units" not in rank_parameters(Board(heading(96), table)).shares


def test_a_category_beats_a_continuous_decoy_and_an_exploded_loss():
    def score(params, draw):
        return 1e30 if params["noise"] > 0.98 else (params["kind"] == "a") + draw.random() / 4

    assert ranked(score).shares["kind"] > 0.6


def test_too_few_trials_give_no_ranking():
    importance = ranked(lambda params, _: params["flag"], count=9)
    assert importance.shares == {}
    assert "Too few trials" in importance.note


def test_scores_that_are_noise_or_all_equal_give_no_ranking():
    noise, equal = ranked(lambda _, draw: draw.random()), ranked(lambda *_: 0.5)
    assert noise.shares == equal.shares == {}
    assert "do not predict" in noise.note
    assert "same score" in equal.note
