import pytest
from support.browser import ExplorerOnPage, Tab, chromium
from support.made_up_scans import finished


# Not for the whole session: Playwright keeps an event loop running, which other tests would meet.
@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def tab(browser):
    return Tab(browser, offline=True, permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def visit(tab):
    def visit(path, trials):
        tab.page.goto(path.as_uri())
        explorer = ExplorerOnPage(tab.page)
        explorer.wait_for(trials)
        return explorer

    tab.errors.clear()
    yield visit
    assert tab.errors == tab.outside_requests == []
    # SVG takes a NaN for a coordinate without raising.
    assert tab.page.locator('.tmx svg [d*="NaN"], .tmx svg [y*="NaN"]').count() == 0


@pytest.fixture
def show(visit, tmp_path):
    def show(table, **changes):
        finished(table, **changes).to_html(tmp_path / "scan.html")
        return visit(tmp_path / "scan.html", len(table))

    return show
