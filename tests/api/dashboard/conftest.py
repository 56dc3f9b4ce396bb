import contextlib

import pytest
from playwright.sync_api import sync_playwright

from tests.support.dashboard import DashboardTab
from tests.support.servers import program


@pytest.fixture(scope="module")
def browser():
    """Share a browser among a module's tests.

    It cannot outlive the module, because `asyncio.run` fails in a thread that runs Playwright.
    """
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def new_tab(browser, client):
    """Give the test a function that makes tabs. Any problem in one of them fails the test."""
    tabs = []
    with contextlib.ExitStack() as pages:

        def new_tab(url=f"{client.base_url}/", width=1280, clock_error=0):
            page = browser.new_page(viewport={"width": width, "height": 900})
            tabs.append(DashboardTab(pages.enter_context(page), url, clock_error))
            return tabs[-1]

        yield new_tab
    assert [problem for tab in tabs for problem in tab.problems] == []


@pytest.fixture
def tab(new_tab):
    return new_tab()
