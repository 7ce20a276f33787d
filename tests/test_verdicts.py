"""A job that cannot run here shows as skipped, with the reason, and never as passed."""

import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.once
VERDICTS = Path(__file__).parent / "environments" / "verdicts.sh"


@pytest.mark.parametrize(
    ("job", "is_named", "expected"),
    [
        ("true", 0, "passed"),
        ("false", 0, "FAILED"),
        ("unavailable $'refused:\\n  403'", 0, "SKIPPED: refused: 403"),
        ("unavailable refused", 1, "FAILED"),
    ],
)
def test_verdict(job, is_named, expected):
    script = f"source {VERDICTS}; ({job}) >log 2>&1; verdict $? log {is_named}"
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == expected
