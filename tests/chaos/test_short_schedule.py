import contextlib
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import pytest

from tests.chaos.faults import KINDS, UPSTREAM, schedule
from tests.chaos.trial import JOBS_PER_FAULT, run_trial
from tests.chaos.user import User
from tests.support.proxy import Proxy

SAMPLE = ["kill worker", "flush broker"]
EVERY_KIND = schedule(KINDS["rabbitmq"], 1, Random(0))


@pytest.mark.parametrize(
    ("stack_name", "faults"),
    [
        pytest.param("redis", SAMPLE, id="sample"),
        pytest.param("rabbitmq", EVERY_KIND, id="every-kind", marks=pytest.mark.long),
        pytest.param("upstream", UPSTREAM, id="upstream", marks=pytest.mark.long),
    ],
)
def test_no_job_is_lost_under_faults(stack_name, faults):
    checker = run_trial(stack_name, faults, seed=0)
    assert checker.problems == {}
    assert checker.counts["submitted"] >= len(faults) * JOBS_PER_FAULT
    assert checker.counts["run again"]
    assert bool(checker.counts["answered upstream"]) == (stack_name == "upstream")


@pytest.mark.parametrize("has_fault", [False, True])
def test_a_request_with_no_answer_is_reported_unless_a_fault_explains_it(receivers, has_fault):
    server = receivers(hangs=True)
    with Proxy(server.port) as proxy, ThreadPoolExecutor(1) as thread:
        service = SimpleNamespace(port=proxy.port, has_been_reachable_since=lambda _: not has_fault)
        with contextlib.closing(User(service, webhook_url=None)) as user:
            call = thread.submit(user.call, "POST", "/v1/files")
            server.wait_for(1)
            proxy.drop()
            server.answering.set()
            assert call.result().is_success
    assert len(user.unanswered) == (0 if has_fault else 1)
