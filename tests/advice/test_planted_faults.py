"""The advice against simulated scans whose truth is known."""

import pytest
from support.planted_scans import FAULTS, planted

pytestmark = pytest.mark.once

# Optuna takes most of the time, so it draws fewer scans.
SCANS = [
    (seed, search)
    for search, count in {"grid": 20, "sample": 20, "random": 6, "tpe": 4}.items()
    for seed in range(count)
]


def findings_of(scan):
    return {(finding.kind, finding.parameter) for finding in scan.advice().findings}


@pytest.mark.parametrize("fault", FAULTS)
def test_nine_in_ten_planted_faults_are_found(fault):
    scans = [planted(seed, fault, search) for seed, search in SCANS]
    found = [(fault, scan.parameter) in findings_of(scan) for scan in scans]
    assert sum(found) >= 0.9 * len(scans)


def test_at_most_one_in_ten_healthy_scans_raises_an_alarm():
    alarms = [findings_of(planted(seed, None, search)) for seed, search in SCANS]
    assert sum(map(bool, alarms)) <= 0.1 * len(alarms), alarms
