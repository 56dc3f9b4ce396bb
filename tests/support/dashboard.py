"""Drives the dashboard in Chromium, and stands in for the worker that answers its jobs."""

import time

from playwright.sync_api import expect

from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from tests.support.queue import echo

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<script><b>"
# This is a legal name for a model or a route, with every character that is special in an address.
ODD_NAME = "org/a b#c?d=%2F&<b>"
REFRESH_MS = 2000

expect.set_options(timeout=60_000)


class DashboardTab:
    """A browser tab whose clock stands still, so the page refreshes only when a test says so.

    `problems` collects console errors, script errors, dialogs and requests to other addresses.
    """

    def __init__(self, page, url, clock_error=0):
        self.page, self.url, self.problems = page, url, []
        self.view = page.locator("#view")
        self._tolerated = []
        page.on("console", lambda entry: entry.type == "error" and self._report(entry.text))
        page.on("pageerror", lambda error: self._report(str(error)))
        page.on("dialog", lambda dialog: self._report(dialog.message))
        page.on("request", lambda r: r.url.startswith((url, "blob:")) or self._report(r.url))
        page.clock.install(time=time.time() + clock_error - 1)
        page.clock.pause_at(time.time() + clock_error)

    def _report(self, problem):
        if not any(text in problem for text in self._tolerated):
            self.problems.append(problem)

    def tolerate(self, *texts):
        """Allow the console errors with which Chromium reports a request that is meant to fail."""
        self._tolerated += texts

    def open(self, address=""):
        """Load the page afresh."""
        self.page.goto("about:blank")
        self.page.goto(self.url + address)
        self.settle()

    def settle(self):
        """Wait until no refresh or action is running."""
        self.page.wait_for_selector("body:not(:has([data-loading], [aria-disabled]))")

    def refresh(self):
        self.settle()
        self.page.clock.run_for(REFRESH_MS)
        self.settle()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def click(self, name):
        self.button(name).click()
        self.settle()

    def follow(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    def field(self, label):
        return self.page.locator(f'label:has(> span:text-is("{label}")) > [name]')

    def card(self, title):
        heading = self.page.get_by_role("heading", name=title, exact=True)
        return self.view.locator("section").filter(has=heading)

    def fact(self, name):
        return self.view.locator(f'dt:text-is("{name}") + dd')

    def column(self, label, card=None):
        return (self.card(card) if card else self.view).locator(f'td[data-label="{label}"]')

    def row(self, item_id):
        return self.view.locator("tr").filter(has=self.page.get_by_title(item_id, exact=True))

    def choose_file(self, content, name="in.jsonl"):
        self.field("Batch file").set_input_files({"name": name, "mimeType": "", "buffer": content})

    def sign_in(self, key):
        self.page.get_by_label("API key").fill(key)
        self.click("Sign in")

    def expect_markup_as_text(self, locator):
        expect(locator).to_contain_text(MARKUP)
        assert self.page.locator(":is(main, aside) :is(img, script, b)").count() == 0


def finish(worker, claims):
    """Answer each job with its prompt. "Fail" fails, and a limit of one token cuts it off."""

    def outcome(claim):
        result = echo(claim.body)
        if result["text"] == "Fail":
            return Outcome(claim.attempt, error={"code": "worker_error", "message": "It broke."})
        reason = "length" if claim.body.get("max_tokens") == 1 else "stop"
        choice = {"message": {"content": result["text"]}, "finish_reason": reason}
        return Outcome(claim.attempt, result | {"choices": [choice]})

    worker.finish([outcome(claim) for claim in claims])
    return len(claims)


def answer(queue, count, tier=Tier.LOW):
    return finish(*queue.take(count, tier))
