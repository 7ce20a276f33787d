"""The one order of trials."""

import math

import pytest

from tpu_magic.storage import Confirmation, Ranking, TrialRecord

pytestmark = pytest.mark.once

ROWS = [
    ("failed", 0, 0),
    ("pruned", 0.1, 2),
    ("completed", math.nan, 9),
    ("completed", 3, 9),
    ("pruned", 0.2, 5),
    ("completed", 1, 9),
    ("completed", 2, 9),
    ("completed", 3, 9),
]
TRIALS = [
    TrialRecord(number=n, status=status, metrics={"m": score}, epochs=epochs, params={}, keys={})
    for n, (status, score, epochs) in enumerate(ROWS)
]


def confirmation(numbers, mean):
    return Confirmation("m", numbers, mean, mean, mean, [2] * len(mean), [False] * len(mean))


@pytest.mark.parametrize(
    ("ranking", "contenders"),
    [
        (Ranking("m", "min"), [5, 6, 3, 7]),
        (Ranking("m", "max"), [3, 7, 6, 5]),
        (Ranking("m", "min", confirmation([3, 6, 5], [1, 2, math.nan])), [3, 6, 7, 5]),
        (Ranking("m", "min", confirmation([6, 5], [math.nan] * 2)), [5, 6, 3, 7]),
    ],
    ids=["lowest", "highest", "confirmed", "all finalists failed"],
)
def test_contenders_lead_and_the_pruned_follow_by_how_far_they_got(ranking, contenders):
    assert [trial.number for trial in ranking.contenders(TRIALS[::-1])] == contenders
    assert [trial.number for trial in ranking.order(TRIALS[::-1])] == [*contenders, 4, 1, 0, 2]
