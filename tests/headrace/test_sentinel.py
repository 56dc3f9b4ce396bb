import pytest

from tests.support.batches import Batches, numbered
from tests.support.secure_brokers import SentinelGroup, new_certificate
from tests.support.waiting import eventually


@pytest.fixture
def broker(tmp_path):
    with SentinelGroup(new_certificate(tmp_path, "redis")) as group:
        yield group


@pytest.mark.stacks(long=["redis"])
def test_a_cluster_runs_batches_across_a_failover(service, broker):
    batches = Batches(service.stock)

    def run_batch():
        return batches.ended(batches.create(numbered(3, max_tokens=2))).request_counts.completed

    assert run_batch() == 3
    broker.start_failover()
    assert run_batch() == 3
    eventually(lambda: broker.master.call("ROLE")[0] == "slave")
    assert run_batch() == 3
    assert "secret" not in service.tasks.output + service.worker.output
