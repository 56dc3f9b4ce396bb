"""Uploading a batch, finding what went wrong in it, and controlling it."""

import gzip
import json

import pytest
from playwright.sync_api import expect

from tests.support.batches import jsonl, line, numbered
from tests.support.dashboard import MARKUP, answer
from tests.support.prefix_proxy import prefix_proxy
from tests.support.queue import MODEL, SPARE

pytestmark = pytest.mark.stacks("embedded")


def upload(tab, content, name="in.jsonl"):
    tab.open("#batches")
    tab.choose_file(content, name)
    tab.click("Upload and run")


def all_batches(client):
    return client.get("/v1/batches").json()["data"]


def test_a_batch_goes_from_upload_to_download_behind_a_proxy_with_a_path_prefix(
    new_tab, client, queue
):
    lines = [line(f"{n} {MARKUP}", MARKUP) for n in range(20)] + [line(MARKUP, **{MARKUP: 1})]
    with prefix_proxy("/tools/llm", client.base_url.port) as url:
        tab = new_tab(url)
        upload(tab, jsonl(lines), f"{MARKUP}.jsonl")
        expect(tab.fact("Status")).to_have_text("validating")
        queue.step_batches()
        done = answer(queue, 1)
        tab.refresh()
        expect(tab.fact("Progress")).to_have_text(f"{done} of 21, 1 failed")
        answer(queue, 30)
        tab.refresh()
        with tab.page.expect_download() as download:
            tab.click("Results")
        results = map(json.loads, download.value.path().read_text().splitlines())
        assert [each["custom_id"] for each in results] == [f"{n} {MARKUP}" for n in range(20)]

        for label in ("Custom id", "Prompt", "Answer", "First", "Message"):
            tab.expect_markup_as_text(tab.column(label).first)
        tab.expect_markup_as_text(tab.fact("File"))
        tab.follow("1")
        tab.expect_markup_as_text(tab.card("Answer"))
        assert tab.page.url.startswith(f"{url}#jobs/job_")
    assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]


def test_lines_are_in_file_order_with_numbers_and_each_cause_links_to_its_lines(tab, queue):
    lines = numbered(60)
    lines[16] = line("request-17", temprature=1)
    lines[29] = line("request-30", "Fail")
    lines[54] = line("request-55", "Fail")
    upload(tab, jsonl(lines))
    queue.step_batches()
    answer(queue, 60)
    tab.refresh()
    expect(tab.column("Line")).to_have_text([str(number) for number in range(1, 51)])
    expect(tab.column("Custom id").nth(16)).to_have_text("request-17")
    expect(tab.column("Answer").nth(16)).to_contain_text("temprature")
    expect(tab.column("Prompt").first).to_have_text("Say request-1")
    tab.follow("Next")
    expect(tab.column("Line")).to_have_text([str(number) for number in range(51, 61)])

    expect(tab.column("Cause")).to_have_text(["worker_error", "unsupported_parameter"])
    tab.follow("worker_error")
    expect(tab.column("Line")).to_have_text(["30", "55"])
    tab.follow("unsupported_parameter")
    expect(tab.column("Line")).to_have_text(["17"])
    tab.field("Cause").select_option("any")
    tab.field("Search").fill("request-42")
    tab.field("Search").press("Enter")
    expect(tab.column("Line")).to_have_text(["42"])


@pytest.mark.long
def test_a_refused_file_says_why(tab, queue):
    upload(tab, b"[1]")
    queue.step_batches()
    tab.refresh()
    expect(tab.card("Why the file was refused")).to_contain_text("The line is not an object")


def test_a_batch_is_retried_once_and_then_links_to_its_retry(new_tab, client, batches, queue):
    batch = batches.create(numbered(3))
    client.post(f"/v1/batches/{batch.id}/cancel")
    queue.step_batches()
    tab, other_tab = new_tab(), new_tab()
    for each in (tab, other_tab):
        each.open(f"#batches/{batch.id}")
    tab.button("Retry").dblclick()
    expect(tab.fact("Retry of")).to_be_visible()
    other_tab.click("Retry")
    retry, _ = all_batches(client)
    assert retry["status"] == "validating"
    assert other_tab.page.url == tab.page.url

    tab.page.go_back()
    expect(tab.fact("Retried by").get_by_title(retry["id"])).to_be_visible()
    expect(tab.button("Retry")).to_have_count(0)


def test_cancelled_and_expired_lines_are_not_called_failed(tab, batches, queue):
    cancelled = batches.create([*numbered(39), line("bad", n=0)])
    queue.step_batches()
    done = answer(queue, 1)
    tab.open(f"#batches/{cancelled.id}")
    tab.card(cancelled.id).get_by_role("button", name="Cancel").click()
    expect(tab.fact("Status")).to_have_text("cancelling")
    expired = batches.create(numbered(5), "1h")
    queue.let_time_pass("batches", "expires_at", 3601)
    queue.step_batches()
    tab.follow("Batches")
    expect(tab.row(cancelled.id)).to_contain_text(f"{done} of 40, 1 failed, {39 - done} cancelled")
    expect(tab.row(expired.id)).to_contain_text("0 of 5, 5 expired")
    tab.field("Status").select_option("expired")
    expect(tab.column("Progress")).to_have_text(["0 of 5, 5 expired"])


def test_only_a_batch_without_failures_is_green(tab, batches, queue):
    for prompts in (["Fail", "Fail"], ["Fail", "Hi"], ["Hi", "Hi"]):
        batches.create([line(str(n), prompt) for n, prompt in enumerate(prompts)])
    queue.step_batches()
    answer(queue, 6)
    tab.open("#batches")
    statuses = tab.view.locator(".status")
    expect(statuses).to_have_text(["completed", "completed with failures", "every line failed"])
    expect(statuses).to_have_class(["status good", "status warn", "status bad"])


@pytest.mark.parametrize("pack", [bytes, pytest.param(gzip.compress, marks=pytest.mark.long)])
def test_the_example_file_runs_with_the_forms_defaults(tab, queue, request, pack):
    upload(tab, pack((request.config.rootpath / "examples/rivers.jsonl").read_bytes()))
    expect(tab.page.get_by_role("status")).to_contain_text(f"mini), so its lines run on {MODEL}.")
    queue.step_batches()
    answer(queue, 3)
    tab.refresh()
    expect(tab.fact("Progress")).to_have_text("3 of 3")


def test_an_upload_never_replaces_a_model_that_is_served_or_guesses_among_several(
    tab, client, queue
):
    queue.add_worker()
    queue.fleet.announce(SPARE)
    unknown = line("unknown", "Long " * 50_000, model="gpt-4o-mini")
    upload(tab, jsonl([unknown, line("known", model=SPARE)]))
    queue.step_batches()
    tab.refresh()
    expect(tab.column("Status")).to_have_text(["failed", "queued"])
    expect(tab.fact("Model")).to_have_text(SPARE)

    queue.add_worker(model=SPARE)
    upload(tab, jsonl([unknown]))
    expect(tab.page.get_by_role("alert")).to_contain_text("Choose a model to run it on.")
    assert len(all_batches(client)) == 1


def test_a_paused_batch_says_so_and_can_be_resumed(tab, batches, queue):
    batch = batches.create(numbered(2))
    queue.step_batches()
    queue.add_worker()
    tab.open("#batches")
    tab.click("Pause")
    expect(tab.column("Status")).to_have_text("paused")
    tab.open(f"#batches/{batch.id}")
    expect(tab.fact("Waits because")).to_have_text("The batch is paused.")
    tab.click("Resume")
    expect(tab.fact("Status")).to_have_text("in progress")
    assert answer(queue, 2) == 2


def test_cut_off_answers_are_marked_and_can_be_run_again_with_a_larger_limit(tab, batches, queue):
    batch = batches.create([line("whole"), line("short", max_tokens=1)])
    queue.step_batches()
    answer(queue, 2)
    tab.open(f"#batches/{batch.id}")
    expect(tab.fact("Progress")).to_have_text("2 of 2 (1 cut off)")
    expect(tab.column("Status")).to_have_text(["completed", "cut off"])
    tab.follow("cut off by a token limit")
    expect(tab.column("Custom id")).to_have_text(["short"])
    tab.follow("2")
    expect(tab.card("Answer")).to_contain_text("reached its token limit")

    tab.page.go_back()
    tab.field("Max tokens").fill("50")
    tab.click("Retry with this limit")
    queue.step_batches()
    _, claims = queue.take(2)
    assert [claim.body["max_tokens"] for claim in claims] == [50]
