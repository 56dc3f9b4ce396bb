"""The fleet, models, routes and usage, and every page in a narrow window."""

import pytest
from playwright.sync_api import expect

from jobs.model.job import Tier
from jobs.tenants.keys import Keys
from tests.support.api_client import chat
from tests.support.batches import line, numbered
from tests.support.dashboard import MARKUP, ODD_NAME, answer, finish
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded")

TOKENS, LATENCY = "Tokens computed a second", "From submit to result, 95th percentile"


def route_of(client):
    (route,) = client.get("/v1/routes").json()["data"]
    return route


def test_the_charts_show_what_happened_before_the_page_opened_with_gaps_as_gaps(tab, queue):
    queue.submit()
    answer(queue, 1, Tier.NORMAL)
    queue.monitor.take_snapshot()
    queue.let_time_pass("history", "starts_at", 1200)
    queue.submit()
    queue.monitor.take_snapshot()
    tab.open("#fleet")
    waiting = tab.card("Waiting jobs")
    expect(waiting.locator("polyline")).to_have_count(2)
    expect(waiting.locator(".legend")).to_have_text(f"{MODEL}: 1")
    expect(tab.card(LATENCY).locator(".legend")).to_contain_text("normal: no data since")

    queue.let_time_pass("history", "starts_at", 7200)
    tab.refresh()
    expect(tab.card(TOKENS)).to_contain_text("Nothing was recorded.")
    tab.follow("Last day")
    expect(waiting.locator("polyline")).to_have_count(2)
    expect(waiting.locator(".legend")).to_contain_text(f"{MODEL}: no data since")


@pytest.mark.parametrize("clock_error", [180, pytest.param(-180, marks=pytest.mark.long)])
def test_a_wrong_browser_clock_changes_nothing(new_tab, batches, queue, clock_error):
    tab = new_tab(clock_error=clock_error)
    tab.open("#fleet")
    expect(tab.view).to_contain_text("These figures are not current. Is headrace tasks running?")
    queue.monitor.take_snapshot()
    tab.refresh()
    expect(tab.view).not_to_contain_text("not current")

    batch = batches.create(numbered(20))
    queue.step_batches()
    queue.add_worker(rate=10_000)
    queue.stats_clock.advance(60)
    tab.open(f"#batches/{batch.id}")
    # The true time is a few seconds. An error of three minutes would be shown in minutes.
    expect(tab.fact("Time left")).to_contain_text(" s")


def test_a_queue_says_why_it_waits_and_a_paused_one_can_be_resumed(tab, client, queue):
    queue.add_worker(model=MARKUP)
    queue.monitor.take_snapshot()
    tab.open()
    no_worker = f"No worker is ready to run {MODEL}."
    expect(tab.column("State")).to_have_text(["open"] * 3 + [no_worker] * 3)
    tab.expect_markup_as_text(tab.card("Workers"))
    tab.expect_markup_as_text(tab.card(TOKENS))
    expect(tab.column("Source")).to_have_text(f"org/{MARKUP}")

    tab.button("Pause").first.focus()
    tab.page.keyboard.press("Enter")
    expect(tab.column("State").first).to_have_text("paused")
    tab.settle()
    expect(tab.button("Resume")).to_be_focused()
    tab.click("Resume")
    assert not any(each["paused"] for each in client.get("/v1/queues").json()["data"])


def test_a_batch_lists_its_weights_warns_of_a_mix_and_can_be_pinned(tab, batches, queue):
    batch = batches.create(numbered(60))
    queue.step_batches()
    first = queue.add_worker(cache_tag="aaaa")
    queue.drain(first, Tier.LOW, limit=1)
    tab.open(f"#batches/{batch.id}")
    expect(tab.fact("Weights")).to_have_text(f"fp_aaaa of {MODEL}")
    expect(tab.view.locator(".warning")).to_have_count(0)
    tab.click("Pin weights")

    queue.fleet.reset([MODEL])
    second = queue.add_worker(cache_tag="bbbb")
    queue.dispatcher.repair()
    tab.refresh()
    expect(tab.fact("Waits because")).to_contain_text("pinned to the weights fp_aaaa")
    tab.click("Unpin weights")
    queue.drain(second, Tier.LOW, limit=1)
    tab.refresh()
    expect(tab.fact("Weights")).to_contain_text(f"fp_bbbb of {MODEL}")
    expect(tab.view.locator(".warning")).to_contain_text("2 different sets of weights")


def test_a_model_that_was_left_out_is_shown_and_its_batch_can_be_moved(tab, batches, queue):
    batch = batches.create(numbered(3), pin_weights=True)
    queue.step_batches()
    queue.fleet.reset([])
    worker = queue.add_worker(model=SPARE)
    tab.open("#models")
    expect(tab.column("State")).to_contain_text(
        ["open", f"droppedNo worker is ready to run {MODEL}"]
    )
    expect(tab.column("Backlog")).to_have_text(["0", "3"])

    tab.open(f"#batches/{batch.id}")
    expect(tab.fact("Waits because")).to_contain_text("No worker")
    tab.click("Move")
    expect(tab.button("Pin weights")).to_be_visible()
    queue.dispatcher.repair()
    assert len(queue.drain(worker, Tier.LOW, SPARE)) == 3


def test_a_route_can_be_made_compared_changed_and_removed(tab, client, queue):
    tab.tolerate("400")
    # An object in JavaScript would put a name like "2" first, where it would be the baseline.
    workers = {model: queue.add_worker(model=model) for model in (MODEL, "2")}
    tab.open("#models")
    tab.field("Name").fill(MODEL)
    tab.field("Baseline").select_option(MODEL)
    tab.field(f"Share of {MODEL}").fill("95")
    tab.field("Share of 2").fill("5")
    tab.page.get_by_label("Guard").check()
    tab.click("Create route")
    expect(tab.page.get_by_role("alert")).to_contain_text("cannot lead to itself")
    tab.field("Name").fill(ODD_NAME)
    tab.click("Create route")
    expect(tab.column("Share")).to_have_text(["95%", "5%"])
    route = route_of(client)
    assert (route["id"], route["baseline"], route["guard"]) == (ODD_NAME, MODEL, True)

    tab.open("#models")
    tab.field("Name").fill(ODD_NAME)
    tab.field("Share of 2").fill("1")
    tab.click("Create route")
    expect(tab.page.get_by_role("alert")).to_contain_text("exists already")
    tab.follow("Change or remove")
    expect(tab.view).to_contain_text("Remove this route")
    tab.field("Share of 2").fill("")
    tab.page.get_by_label("Guard").uncheck()
    tab.click("Save")
    for body in (chat(), chat(max_tokens=1), chat("Fail")):
        client.submit(body | {"model": ODD_NAME})
    queue.dispatcher.top_up()
    finish(workers[MODEL], workers[MODEL].claim(queue.pull_all()))
    queue.monitor.take_snapshot()
    tab.page.reload()
    expect(tab.card(f"Route {ODD_NAME}").locator("td")).to_contain_text(
        [f"{MODEL} baseline", "100%", "2", "1 (33.3%)", "1 (50%)"]
    )
    expect(tab.view).to_contain_text("The guard is off.")
    tab.click("Remove this route")
    expect(tab.column("Model")).to_have_text(["2", MODEL])


@pytest.mark.long
def test_a_rollback_is_shown_with_its_reason_and_its_delivery_links_to_the_route(
    tab, client, queue
):
    queue.add_worker()
    queue.fleet.announce(SPARE)
    route = {"shares": {MODEL: 9, SPARE: 1}, "guard": True, "webhook_url": "http://127.0.0.1:9/"}
    client.post("/v1/routes", json={"name": ODD_NAME, **route}).raise_for_status()
    queue.submit(body=chat(model=SPARE))
    queue.let_time_pass("jobs", "created_at", 3600)
    queue.monitor.take_snapshot()
    tab.open("#webhooks")
    tab.follow(ODD_NAME)
    expect(tab.view.locator(".warning")).to_contain_text("It has no worker")
    expect(tab.column("Share")).to_have_text(["100%", "0%"])


@pytest.mark.parametrize(
    ("choice", "outcome"),
    [
        (f"Move it to {MODEL}", (MODEL, "queued")),
        pytest.param("Cancel it", (ODD_NAME, "cancelled"), marks=pytest.mark.long),
    ],
)
def test_a_model_is_retired_once_its_work_is_moved_or_cancelled(
    tab, client, queue, choice, outcome
):
    for tag in ("aaaa", "bbbb"):
        queue.add_worker(model=ODD_NAME, cache_tag=tag)
    job = client.submit(chat(model=ODD_NAME))
    tab.open("#models")
    tab.follow(ODD_NAME)
    expect(tab.fact("Weights")).to_have_text("mixed: fp_aaaa fp_bbbb")
    expect(tab.fact("Workers")).to_have_text("2")
    expect(tab.view.locator("form :invalid")).to_have_count(2)
    tab.field("Its unfinished work (1)").select_option(choice)
    tab.page.get_by_label("Only a new process").check()
    tab.click("Retire this model")
    expect(tab.column("State").first).to_contain_text("retired")
    queue.dispatcher.repair()
    job = client.job(job)
    assert (job["model"], job["status"]) == outcome


def test_a_tenant_sees_its_own_usage_and_an_admin_sees_all(tab, queue):
    keys = Keys(queue.database)
    for tenant in ("acme", "acme", "rival"):
        queue.submit(tenant)
    answer(queue, 3, Tier.NORMAL)
    queue.monitor.take_snapshot()
    admin_key, tenant_key = keys.create("ops", is_admin=True), keys.create("rival")
    tab.open("#usage")
    tab.sign_in(admin_key)
    expect(tab.column("Tenant", "By day")).to_have_text(["acme", "rival"])
    tab.field("Tenant").fill("acme")
    tab.field("Tenant").press("Enter")
    expect(tab.card("Usage").locator("td")).to_have_text(["acme", MODEL, "2", "6", "2", "4"])
    tab.field("To").fill("2001-01-31")
    expect(tab.view).to_contain_text("Nothing was used")

    tab.click("Sign out")
    tab.sign_in(tenant_key)
    tab.follow("Usage")
    expect(tab.column("Tenant", "Usage")).to_have_text(["rival"])
    tab.follow("Models")
    expect(tab.column("Model")).to_have_text([MODEL])
    tab.follow(MODEL)
    expect(tab.fact("State")).to_have_text("open")
    expect(tab.view.get_by_role("button")).to_have_count(0)


def test_every_page_fits_a_window_of_800_pixels(new_tab, client, batches, queue):
    model, url = "Organisation/" + "Model" * 16, "http://127.0.0.1:9/" + "hook" * 50
    queue.add_worker(model=model, cache_tag="f" * 64)
    client.post("/v1/routes", json={"name": "r" * 90, "shares": {MODEL: 9, model: 1}})
    lines = [line("c" * 200, "w" * 300, max_tokens=1), line("d" * 200, **{"x" * 200: 1})]
    ended = batches.create(lines, model=MODEL, webhook_url=url)
    queue.step_batches()
    answer(queue, 2)
    running = batches.create(lines, model=model)
    queue.step_batches()
    job = client.submit(chat("w" * 300, model=model))
    queue.monitor.take_snapshot()
    lists = ("fleet", "models", "batches", "jobs", "webhooks", "usage")
    details = (f"batches/{ended.id}", f"batches/{running.id}", f"jobs/{job['id']}")
    tab = new_tab(width=800)
    tab.open()
    for address in (*lists, *details, f"routes/{'r' * 90}"):
        tab.page.goto(f"{tab.url}#{address}")
        tab.refresh()
        assert tab.view.locator("section").count(), address
        assert tab.page.evaluate("document.documentElement.scrollWidth") <= 800, address
