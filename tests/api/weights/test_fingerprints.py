"""Which weights a model has, and which answered a job or a batch."""

import pytest

from jobs.model.job import Tier
from tests.support.api_client import chat
from tests.support.batch_paths import answered_by, drain, lines_of, replace_worker
from tests.support.batches import numbered
from tests.support.queue import MODEL, SPARE

pytestmark = [pytest.mark.stacks("embedded", "redis"), pytest.mark.usefixtures("fresh_counts")]
embedded_only = pytest.mark.stacks("embedded", long=["redis"])


@embedded_only
def test_models_and_workers_give_their_weights(client, queue, command):
    queue.add_worker()
    weights = {"source": "org/tiny", "revision": "c0ffee", "fingerprint": "fp_1"}
    for path in ("/v1/models", "/v1/workers"):
        (listed,) = client.get(path).json()["data"]
        assert listed.items() >= weights.items()
    queue.add_worker(cache_tag="2")
    client.submit(chat())
    (model,) = command("models", "list", "--json")["data"]
    assert (model["fingerprint"], model["fingerprints"]) == (None, ["fp_1", "fp_2"])
    row = command("models", "list").splitlines()[1]
    assert row.split() == ["tiny", "open", "org/tiny", "c0ffee", "fp_1", "fp_2", "2", "1", "-"]


def test_a_batch_lists_the_weights_that_answered_it(client, queue, start, command):
    batch, old = start(numbered(6)), queue.add_worker()
    drain(queue, old, limit=2)
    assert answered_by(client, batch) == [(MODEL, "fp_1")]
    assert "Warning" not in command("status", batch.rpartition("/")[2])
    drain(queue, replace_worker(queue, old, "2"))
    assert answered_by(client, batch) == [(MODEL, "fp_1"), (MODEL, "fp_2")]
    assert [job["fingerprint"] for job in lines_of(client, batch)] == ["fp_1"] * 2 + ["fp_2"] * 4
    warning = "Warning: the answers come from different weights under one name: "
    assert f"{warning}tiny (fp_1), tiny (fp_2)" in command("status", batch.rpartition("/")[2])


@embedded_only
def test_a_copied_answer_is_not_taken_for_that_of_an_earlier_attempt(client, queue):
    old, spare = queue.add_worker(), queue.add_worker(model=SPARE, cache_tag="2")
    copy = client.submit(chat("Same", model=MODEL), cache=True)
    queue.dispatcher.top_up()
    old.requeue([claim.attempt for claim in old.claim([copy["id"]])], has_crashed=False)
    client.submit(chat("Same", model=SPARE), cache=True)
    queue.drain(spare, Tier.NORMAL, SPARE)
    client.delete(f"/v1/models/{MODEL}", params={"move_to": SPARE})
    queue.settle()
    assert client.job(copy)["fingerprint"] == "fp_2"
    queue.add_worker(model="third", cache_tag="1")
    assert client.job(client.submit(chat("Same", model="third"), cache=True))["status"] == "queued"
