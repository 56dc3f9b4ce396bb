"""Finding jobs, acting on them while more arrive, and following their webhooks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from jobs.background.task_scheduler import due_deliveries
from jobs.db.leases import lease_rows
from jobs.db.tables.webhooks import deliveries
from jobs.model.job import Tier
from jobs.webhooks.delivery import Deliverer
from tests.support.api_client import chat
from tests.support.batches import line
from tests.support.dashboard import MARKUP, answer
from tests.support.queue import MODEL

pytestmark = pytest.mark.stacks("embedded")


@pytest.fixture
def deliver(queue, sender):
    """Send the due deliveries from another thread, since Playwright owns this one's event loop."""

    def deliver():
        leases = lease_rows(queue.database, deliveries, due_deliveries(queue.database), 60)
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(Deliverer(queue.database, sender).deliver, leases))

    return deliver


def listed(client, **params):
    return client.get("/v1/jobs", params={"limit": 100, **params}).json()["data"]


def cancelled_ids(client):
    return [job["id"] for job in listed(client, status="cancelled")]


def click_in_place(tab, clicks=1):
    """Press the mouse button wherever the pointer is. `clicks=2` ends a double click."""
    tab.page.mouse.down(click_count=clicks)
    tab.page.mouse.up(click_count=clicks)
    tab.settle()


def test_three_failed_jobs_are_found_among_134_and_the_filter_is_kept_in_the_address(tab, queue):
    ids = [queue.submit(body=chat("Fail" if n % 50 == 7 else f"Task {n}")) for n in range(134)]
    answer(queue, 134, Tier.NORMAL)
    tab.open("#jobs")
    expect(tab.column("Prompt").first).to_have_text("Task 133")
    tab.field("Status").select_option("failed")
    expect(tab.column("Answer")).to_have_text(["It broke."] * 3)
    tab.page.reload()
    expect(tab.column("Prompt")).to_have_text(["Fail"] * 3)
    expect(tab.field("Status")).to_have_value("failed")

    tab.field("Status").select_option("completed")
    tab.follow("Older")
    expect(tab.column("Prompt").first).to_have_text("Task 113")
    expect(tab.column("Status")).to_have_text(["completed"] * 20)
    tab.field("Search").fill(f"job_…{ids[130][-8:]}")
    tab.field("Search").press("Enter")
    expect(tab.column("Prompt")).to_have_text(["Task 130"])
    tab.page.go_back()
    expect(tab.field("Search")).to_have_value("")


def test_a_prompt_is_submitted_once_and_its_job_says_why_it_waits(tab, queue):
    tab.open("#jobs")
    tab.field("Prompt").fill(MARKUP)
    tab.refresh()
    tab.button("Submit").dblclick()
    expect(tab.fact("Waits because")).to_have_text(f"No worker is ready to run {MODEL}.")
    tab.follow("Jobs")
    expect(tab.column("Answer")).to_have_text([f"No worker is ready to run {MODEL}."])
    assert answer(queue, 2, Tier.NORMAL) == 1
    tab.refresh()
    tab.expect_markup_as_text(tab.column("Answer"))


def test_trying_again_after_a_lost_answer_creates_no_second_job(tab, client):
    tab.tolerate("ERR_FAILED")
    tab.open("#jobs")
    tab.page.route("**/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    tab.field("Prompt").fill("Once")
    tab.click("Submit")
    expect(tab.page.get_by_role("alert")).to_contain_text("It is safe to try again.")
    tab.click("Submit")
    (job,) = listed(client)
    assert tab.page.url.endswith(job["id"])


def test_the_second_click_of_a_double_click_does_not_undo_the_first(tab, client):
    job = client.cancel(client.submit(chat()))
    tab.open(f"#jobs/{job['id']}")
    tab.click("Run again")
    tab.button("Cancel").hover()
    click_in_place(tab, clicks=2)
    assert [job["status"] for job in listed(client)] == ["queued", "cancelled"]


@pytest.mark.parametrize("arrivals", [3, pytest.param(25, marks=pytest.mark.long)])
def test_cancel_stops_the_job_that_was_pointed_at_while_others_arrive(tab, client, queue, arrivals):
    meant = [queue.submit() for _ in range(5)][2]
    tab.open("#jobs")
    tab.row(meant).get_by_role("button").hover()
    newest = [queue.submit() for _ in range(arrivals)][-1]
    tab.refresh()
    expect(tab.page.get_by_text("keep their places")).to_be_visible()
    click_in_place(tab)
    assert cancelled_ids(client) == [meant]
    tab.page.mouse.move(0, 0)
    expect(tab.row(newest)).to_be_visible()
    expect(tab.page.get_by_text("keep their places")).to_be_hidden()


def test_a_button_that_takes_the_place_of_another_ignores_the_first_click(tab, batches, queue):
    batch = batches.create([line("only", "Fail")])
    queue.step_batches()
    tab.open("#batches")
    tab.button("Cancel").hover()
    answer(queue, 1)
    tab.refresh()
    click_in_place(tab)
    expect(tab.page.get_by_role("status")).to_contain_text("nothing was done")
    assert batches.now(batch).retried_by is None
    click_in_place(tab)
    assert batches.now(batch).retried_by


@pytest.mark.parametrize("arrivals", [3, pytest.param(25, marks=pytest.mark.long)])
def test_the_keyboard_focus_stays_on_its_job_while_others_arrive(tab, client, queue, arrivals):
    meant = [queue.submit() for _ in range(5)][2]
    tab.open("#jobs")
    tab.row(meant).get_by_role("link").focus()
    tab.page.keyboard.press("Tab")
    for _ in range(arrivals):
        queue.submit()
    tab.refresh()
    # The rows wait only if the focused one would otherwise drop off the page.
    expect(tab.column("Job")).to_have_count(8 if arrivals == 3 else 5)
    for _ in range(2):
        tab.page.keyboard.press("Enter")
        tab.settle()
    assert cancelled_ids(client) == [meant]
    expect(tab.fact("Status")).to_be_visible()  # The second Enter followed a link.


def test_run_again_keeps_the_model_that_the_batch_chose(tab, client, batches, queue):
    batch = batches.create([line("only", model="gpt-4o-mini")], model=MODEL)
    queue.step_batches()
    answer(queue, 1)
    tab.open(f"#batches/{batch.id}")
    tab.follow("1")
    tab.click("Run again")
    expect(tab.fact("Status")).to_have_text("queued")
    assert [job["model"] for job in listed(client)] == [MODEL]


def test_run_again_keeps_the_priority_the_metadata_and_the_webhook(tab, client):
    url = "http://127.0.0.1:9/" + MARKUP.replace(" ", "/")
    first = client.submit(chat(), priority="high", metadata={MARKUP: "1"}, webhook_url=url)
    tab.open(f"#jobs/{first['id']}")
    for name in ("Cancel", "Run again", "Cancel"):
        tab.click(name)
    assert first["id"] not in tab.page.url
    expect(tab.fact("Priority")).to_have_text("high")
    tab.expect_markup_as_text(tab.fact("Metadata"))
    tab.follow("Webhooks")
    expect(tab.column("To")).to_have_text([url, url])


def test_a_delivery_shows_its_tries_its_next_time_and_what_a_replay_did(
    new_tab, client, queue, receivers, deliver
):
    receiver = receivers(status=500, headers={"Retry-After": "72000"})
    client.cancel(client.submit(chat(), webhook_url=receiver.url))
    deliver()
    tab = new_tab(clock_error=3600)
    tab.open("#webhooks")
    expect(tab.column("Tries")).to_have_text("1 made, 9 left")
    expect(tab.column("Last answer")).to_have_text("HTTP 500")
    expect(tab.column("Next try")).to_have_text("in 20 h")

    receiver.status = 204
    tab.click("Replay")
    expect(tab.column("Last answer")).to_contain_text("Replay queued")
    deliver()
    tab.refresh()
    expect(tab.column("Last answer")).to_contain_text("Replayed: HTTP 204")
    tab.follow("job.cancelled")
    expect(tab.column("Answer")).to_have_text(["HTTP 500", "HTTP 204"])
    expect(tab.fact("Status")).to_have_text("delivered")
