"""Headless Chromium that keeps to this machine, and the explorer as a user handles it."""

import csv
import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = int(os.environ.get("BROWSER_PATIENCE_MS", 120_000))
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    executable = next(found, None)
    if executable is None:
        raise RuntimeError("The browser tests need Chromium on PATH: apt-get install chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A page that records script errors, and stops and records requests to other machines."""

    def __init__(self, browser, width=1100, height=1300, **options):
        self.context = browser.new_context(viewport={"width": width, "height": height}, **options)
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = self.context.new_page()
        self.errors, self.outside_requests = [], []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))
        self.context.route(_leaves_the_machine, self._refuse)

    def _refuse(self, route):
        self.outside_requests.append(route.request.url)
        route.abort()

    def close(self):
        self.context.close()


def _leaves_the_machine(url):
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and parts.hostname != "127.0.0.1"


class ExplorerOnPage:
    def __init__(self, page, index=0):
        self.page = page
        self.root = page.locator(".tmx").nth(index)
        self.find = self.root.locator

    def wait_for(self, trials):
        expect(self.root).to_have_attribute("data-drawn", str(trials))

    def settle(self):
        self.page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )

    def text(self, selector):
        self.settle()
        return self.find(selector).inner_text()

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def axis(self, name):
        key = name if name == "score" else f"param:{name}"
        return self.find(f'.tmx-axis[data-key="{key}"]')

    def tick_labels(self, name):
        """From the bottom of the axis to its top."""
        return self.axis(name).locator(".tmx-tick title").all_text_contents()

    def tick_spot(self, name, label):
        axis = self.axis(name)
        axis.scroll_into_view_if_needed()
        index = self.tick_labels(name).index(label)
        return axis.evaluate(
            """(axis, index) => {
                const box = axis.querySelectorAll("line")[index + 1].getBoundingClientRect();
                return [box.x + box.width / 2, box.y];
            }""",
            index,
        )

    def brush(self, name, lowest, highest):
        """Drag along an axis, from just below one tick to just above another."""
        (x, start), (_, end) = self.tick_spot(name, lowest), self.tick_spot(name, highest)
        self.drag(x, start + 5, end - 5)

    def drag(self, x, start, end):
        self.page.mouse.move(x, start)
        self.page.mouse.down()
        self.page.mouse.move(x, end, steps=3)
        self.page.mouse.up()
        self.settle()

    def listed(self):
        """The numbers of the trials on the leaderboard's page."""
        self.settle()
        return self.find("tr[data-trial]").evaluate_all("rows => rows.map(r => +r.dataset.trial)")

    def every_page(self):
        numbers = self.listed()
        while self.button("Next page").is_enabled():
            self.button("Next page").click()
            numbers += self.listed()
        return numbers

    def filtered(self, text):
        """The numbers of the trials that a filter keeps, of those on the first page."""
        self.find(".tmx-filter").fill(text)
        return sorted(self.listed())

    def copied(self, button):
        self.button(button).click()
        expect(self.button(button)).to_have_count(0)
        return self.page.evaluate("navigator.clipboard.readText()")

    def downloaded(self):
        with self.page.expect_download() as download:
            self.button("Download CSV").click()
        with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def ink(self, panel):
        """How many pixels a panel's marks cover."""
        self.settle()
        return self.find(f".tmx-{panel} canvas[role=img]").first.evaluate(
            """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
                .data.filter((value, index) => index % 4 == 3 && value).length"""
        )
