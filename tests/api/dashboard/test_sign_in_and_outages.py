"""What the page keeps of a tenant, and what it says when the service is away."""

import pytest
from playwright.sync_api import expect

from jobs.tenants.keys import Keys
from tests.support.api_client import Client, chat
from tests.support.batches import jsonl, numbered
from tests.support.proxy import Proxy

pytestmark = pytest.mark.stacks("embedded")

# This has everything that a later user of the tab could read.
TRACES = """() => JSON.stringify([
    document.documentElement.outerHTML, location.href, history.state, {...sessionStorage},
    {...localStorage}, [...document.querySelectorAll("[name]")].map((field) => field.value),
])"""


@pytest.fixture
def keys(queue):
    return {tenant: Keys(queue.database).create(tenant) for tenant in ("acme", "rival")}


@pytest.fixture
def secret_job(client, keys):
    with Client(client.base_url.port, keys["acme"]) as acme:
        return acme.submit(chat("A secret plan"))


def assert_nothing_remains(tab, keys, job):
    tab.settle()
    traces = tab.page.evaluate(TRACES)
    assert [text for text in ("secret", "acme", keys["acme"], job["id"]) if text in traces] == []


def test_the_dashboard_asks_for_a_key_and_shows_only_that_tenants_jobs(tab, keys, secret_job):
    tab.open("#jobs")
    tab.sign_in("wrong")
    expect(tab.page.get_by_role("alert")).to_contain_text("wrong or revoked")
    tab.sign_in(keys["acme"])
    expect(tab.column("Prompt")).to_have_text(["A secret plan"])
    expect(tab.page.get_by_role("link", name="Fleet")).to_be_hidden()
    tab.page.reload()
    expect(tab.row(secret_job["id"])).to_be_visible()


@pytest.mark.parametrize("ending", ["signs out", "is revoked"])
def test_nothing_of_a_tenant_remains_for_the_next(tab, queue, keys, secret_job, ending):
    tab.tolerate("401")
    tab.open(f"#jobs/{secret_job['id']}")
    tab.sign_in(keys["acme"])
    expect(tab.card("Request")).to_contain_text("A secret plan")
    tab.follow("Batches")
    tab.choose_file(jsonl(numbered(1)), "secret.jsonl")
    tab.follow("Jobs")
    tab.field("Prompt").fill("A secret draft")
    tab.field("Search").fill("secret-search")
    tab.field("Search").press("Enter")
    expect(tab.view).to_contain_text("No job matches.")
    tab.field("Search").press_sequentially("-unsent")

    if ending == "signs out":
        tab.click("Sign out")
    else:
        Keys(queue.database).revoke(keys["acme"])
        tab.refresh()
        expect(tab.page.get_by_role("alert")).to_contain_text("wrong or revoked")
    assert_nothing_remains(tab, keys, secret_job)
    tab.sign_in(keys["rival"])
    for _ in range(3):
        tab.page.go_back()
        tab.refresh()
        assert_nothing_remains(tab, keys, secret_job)
    for name, text in (("Batches", "No batches yet"), ("Jobs", "No jobs yet")):
        tab.follow(name)
        expect(tab.view).to_contain_text(text)
        assert_nothing_remains(tab, keys, secret_job)


def test_an_answer_that_arrives_after_sign_out_is_dropped(tab, keys, secret_job):
    tab.open("#jobs")
    tab.sign_in(keys["acme"])
    late = []
    tab.page.route("**/cancel", lambda route: late.append(route))
    with tab.page.expect_request("**/cancel"):
        tab.button("Cancel").click()
    with tab.page.expect_event("requestfailed") as aborted:
        tab.click("Sign out")
    assert aborted.value.url.endswith("/cancel")
    tab.sign_in(keys["rival"])
    expect(tab.page.locator("#messages")).to_have_text("", use_inner_text=True)
    assert_nothing_remains(tab, keys, secret_job)


def test_the_error_of_a_button_ends_with_the_outage(tab, queue):
    tab.tolerate("ERR_INTERNET_DISCONNECTED")
    job_id = queue.submit()
    tab.open("#jobs")
    tab.page.context.set_offline(True)
    tab.click("Cancel")
    alerts = tab.page.get_by_role("alert")
    expect(alerts).to_contain_text(["may not have been done", "cannot be reached. This page shows"])
    expect(tab.row(job_id)).to_be_visible()
    tab.page.context.set_offline(False)
    tab.refresh()
    expect(alerts).to_have_count(0)


def test_a_frozen_service_is_shown_as_such_until_it_answers_again(new_tab, client):
    with Proxy(client.base_url.port) as proxy:
        tab = new_tab(f"http://127.0.0.1:{proxy.port}/")
        tab.open("#jobs")
        alerts = tab.page.get_by_role("alert")
        with proxy.silent():
            tab.page.clock.run_for(8000)
            expect(alerts).to_contain_text("The service is not answering.")
            expect(tab.view).to_have_class("stale")
        expect(alerts).to_have_count(0)


@pytest.mark.long
def test_a_request_that_is_never_answered_is_given_up(tab, queue):
    tab.open("#jobs")
    tab.page.route("**/v1/jobs?*", lambda _: None, times=1)
    with tab.page.expect_request("**/v1/jobs?*"):
        tab.page.clock.run_for(2000)
    tab.page.clock.run_for(30_000)
    job_id = queue.submit()
    tab.refresh()
    expect(tab.row(job_id)).to_be_visible()
    expect(tab.page.get_by_role("alert")).to_have_count(0)
