"""The dashboard in Chromium. The tests act as the worker, and answer each job with its prompt."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from jobs.model.attempt import Outcome
from jobs.model.job import Tier
from jobs.tenants.keys import Keys
from tests.support.api_client import Client, chat
from tests.support.queue import echo
from tests.support.servers import program

pytestmark = pytest.mark.stacks("embedded")

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<script><b>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, client):
    """Open the dashboard in a new page, with a clock that the test can advance.

    A console error, script error, dialog or request to another origin fails the test.
    """
    page, problems, origin = browser.new_page(), [], str(client.base_url)
    page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("request", lambda r: r.url.startswith((origin, "blob:")) or problems.append(r.url))
    page.problems = problems
    page.clock.install()
    page.goto(origin)
    yield page
    page.close()
    assert problems == []


def answer(queue, count, tier):
    worker, claims = queue.take(count, tier)
    results = (echo(claim.body) for claim in claims)
    reasons = ("length" if claim.body.get("max_tokens") == 1 else "stop" for claim in claims)
    chats = [
        result | {"choices": [{"message": {"content": result["text"]}, "finish_reason": reason}]}
        for result, reason in zip(results, reasons, strict=True)
    ]
    worker.finish([Outcome(c.attempt, result) for c, result in zip(claims, chats, strict=True)])
    return len(claims)


def assert_markup_is_text(page, times):
    expect(page.locator("#view").get_by_text(MARKUP)).to_have_count(times)
    assert page.locator("main img, main script, main b").count() == 0


def refresh(page):
    """Advance the browser's clock to the dashboard's next periodic refresh."""
    page.clock.fast_forward(2000)


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_batch_can_be_uploaded_watched_downloaded_and_retried(page, queue):
    page.get_by_role("link", name="Batches").click()
    expect(page.get_by_text("No batches yet")).to_be_visible()
    bodies = [*(chat(f"{n} {MARKUP}") for n in range(20)), chat(**{MARKUP: 1})]
    bodies[19]["max_tokens"] = 1
    lines = (json.dumps({"custom_id": f"{n} {MARKUP}", "body": b}) for n, b in enumerate(bodies))
    file = {"name": f"{MARKUP}.jsonl", "mimeType": "text/html", "buffer": "\n".join(lines).encode()}
    page.get_by_label("Batch file").set_input_files(file)
    click(page, "Upload and run")
    expect(page.get_by_text("validating")).to_be_visible()
    queue.step_batches()
    done = answer(queue, 1, Tier.LOW)
    queue.add_worker(rate=10)
    queue.stats_clock.advance(60)
    refresh(page)
    expect(page.get_by_text(f"{done} of 21, 1 failed")).to_be_visible()
    expect(page.get_by_text("Time left")).to_be_visible()
    answer(queue, 30, Tier.LOW)
    refresh(page)
    with page.expect_download() as download:
        click(page, "Results")
    results = list(map(json.loads, download.value.path().read_text().splitlines()))
    assert [line["custom_id"] for line in results] == [f"{n} {MARKUP}" for n in range(20)]
    expect(page.get_by_text("20 of 21 (1 cut off), 1 failed")).to_be_visible()
    expect(page.get_by_role("row", name="cut off by a token limit")).to_contain_text("19 <img")
    expect(page.get_by_role("row", name="unsupported_parameter")).to_contain_text("20 <img")
    # The markup appears in the file's name, in the answers of the 20 lines that are listed, and in
    # the custom ids of the two examples and the message of one.
    assert_markup_is_text(page, 24)

    page.locator("tbody a").last.click()
    expect(page.get_by_role("heading", name="Answer")).to_be_visible()
    assert_markup_is_text(page, 3)
    page.go_back()
    click(page, "Retry")
    expect(page.get_by_text("Retry of")).to_be_visible()
    click(page, "Cancel")
    expect(page.get_by_text("cancel", exact=False).and_(page.locator(".status"))).to_be_visible()


def test_the_job_webhook_and_fleet_views_work_and_show_markup_as_text(page, queue, client):
    page.get_by_role("link", name="Jobs").click()
    page.get_by_label("Prompt").fill(MARKUP)
    expect(page.locator("#prompt option", has_text="tiny")).to_be_attached()
    click(page, "Submit")
    click(page, "Cancel")
    click(page, "Run again")
    expect(page.get_by_text("queued")).to_be_visible()
    answer(queue, 1, Tier.NORMAL)
    refresh(page)
    assert_markup_is_text(page, 3)

    hook = {
        "webhook_url": "http://127.0.0.1:9/" + MARKUP.replace(" ", "/"),
        "metadata": {MARKUP: 1},
    }
    client.cancel(client.submit(chat(), **hook))
    page.get_by_role("link", name="Webhooks").click()
    expect(page.get_by_text(hook["webhook_url"])).to_be_visible()
    click(page, "Replay")
    page.locator("tbody a").click()
    assert_markup_is_text(page, 1)

    queue.add_worker(model=MARKUP)
    queue.monitor.take_snapshot()
    page.get_by_role("link", name="Fleet").click()
    # The model's name appears in a chart legend, three queues, a worker and the worker count.
    assert_markup_is_text(page, 6)
    expect(page.locator("polyline")).to_have_count(3)
    page.get_by_role("button", name="Pause").first.click()
    expect(page.get_by_text("paused")).to_have_count(1)


def test_the_dashboard_asks_for_a_key_and_shows_only_that_tenants_jobs(page, queue, client):
    keys = {tenant: Keys(queue.database).create(tenant) for tenant in ("acme", "rival")}
    jobs = {name: Client(client.base_url.port, key).submit(chat()) for name, key in keys.items()}
    page.goto("about:blank")
    # The dashboard was already open when the keys were created, so it may have logged a 401.
    page.problems.clear()
    page.goto(f"{client.base_url}/#jobs")
    for key in ("wrong", keys["acme"]):
        page.get_by_label("API key").fill(key)
        click(page, "Sign in")
        expect(page.get_by_text("wrong or revoked" if key == "wrong" else "acme")).to_be_visible()
    expect(page.locator("tbody a")).to_have_attribute("title", jobs["acme"]["id"])
    expect(page.get_by_role("link", name="Fleet")).to_be_hidden()
    click(page, "Sign out")
    expect(page.locator("tbody")).to_have_count(0)


def test_the_dashboard_reports_stale_figures_bad_files_and_outages(page, queue, client):
    expect(page.get_by_text("Is headrace tasks running?")).to_be_visible()
    page.get_by_role("link", name="Batches").click()
    page.get_by_label("Batch file").set_input_files({"name": "f", "mimeType": "", "buffer": b"[1]"})
    click(page, "Upload and run")
    expect(page.get_by_text("validating")).to_be_visible()
    queue.step_batches()
    refresh(page)
    expect(page.get_by_text("The line is not an object")).to_be_visible()
    page.context.set_offline(True)
    refresh(page)
    expect(page.get_by_text("cannot be reached")).to_be_visible()
    page.context.set_offline(False)
    refresh(page)
    expect(page.get_by_text("cannot be reached")).to_be_hidden()
    assert all("ERR_INTERNET_DISCONNECTED" in problem for problem in page.problems)
    page.problems.clear()
    assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
