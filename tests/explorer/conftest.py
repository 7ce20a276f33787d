import pytest
from support.browser import chromium


# Not for the whole session: Playwright keeps an event loop running, which other tests would meet.
@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started
