"""Claims, and the fencing that keeps a stale attempt from changing a job."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs.model.attempt import Checkpoint, ChoiceProgress, Delta, Outcome
from jobs.model.errors import Refusal
from jobs.model.job import DEFAULT_TENANT
from jobs.queue.fleet import WorkerStatus
from jobs.queue.store import JobFilter

pytestmark = pytest.mark.stacks("embedded", "redis", long=["rabbitmq"])


def test_each_job_is_claimed_once_however_many_workers_ask(queue):
    job_ids = [queue.submit() for _ in range(20)]
    workers = [queue.add_worker() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        groups = list(threads.map(lambda worker: worker.claim(job_ids * 2), workers))
    assert sorted(claim.attempt for group in groups for claim in group) == [(i, 1) for i in job_ids]


def test_results_and_errors_are_stored_together(queue):
    worker = queue.add_worker()
    good, bad = worker.claim([queue.submit(), queue.submit()])
    error = {"code": "c", "message": "nul \0"}
    worker.finish(
        [Outcome(good.attempt, result={"text": "\0🙂"}), Outcome(bad.attempt, error=error)]
    )
    completed, failed = (queue.job(claim.attempt.job_id) for claim in (good, bad))
    assert (completed.status, completed.result, completed.error) == (
        "completed",
        {"text": "\0🙂"},
        None,
    )
    assert (failed.status, failed.result, failed.error) == ("failed", None, error)
    assert completed.created_at <= completed.started_at <= completed.finished_at
    assert worker.held() == set()


def test_a_cancelled_job_is_neither_claimed_nor_finished(queue):
    waiting, running, worker = queue.submit(), queue.submit(), queue.add_worker()
    (claim,) = worker.claim([running])
    for job_id in (waiting, running):
        queue.store.cancel(DEFAULT_TENANT, job_id)
    worker.finish([Outcome(claim.attempt, result={"late": True})])
    assert worker.claim([waiting]) == []
    assert (queue.job(running).status, queue.job(running).result) == ("cancelled", None)


@pytest.mark.parametrize("same_worker", [False, True])
def test_a_worker_that_wakes_after_its_lease_changes_nothing(queue, same_worker):
    job_id, sleeper = queue.submit(), queue.add_worker(lease_seconds=-1)
    (stale,) = sleeper.claim([job_id])
    queue.dispatcher.repair()
    successor = sleeper if same_worker else queue.add_worker()
    queue.fleet.heartbeat(sleeper.worker_id, WorkerStatus("tiny", 1), 600)
    (current,) = successor.claim([job_id])
    sleeper.finish([Outcome(stale.attempt, result={"from": "stale"})])
    assert queue.job(job_id).status == "in_progress"
    successor.finish([Outcome(current.attempt, result={"from": "current"})])
    successor.finish([Outcome(current.attempt, result={"from": "again"})])
    assert (queue.job(job_id).result, queue.job(job_id).attempts) == ({"from": "current"}, 2)


def test_tenants_share_neither_jobs_nor_keys(queue):
    mine, theirs = queue.submit(key="k"), queue.submit(tenant="other", key="k")
    assert [job.id for job in queue.store.page(DEFAULT_TENANT, 10, None, JobFilter())] == [mine]
    for action in (queue.store.get, queue.store.cancel, queue.store.delete):
        with pytest.raises(Refusal, match="no job"):
            action(DEFAULT_TENANT, theirs)
    assert queue.store.get("other", theirs).status == "queued"


def test_a_checkpoint_reaches_the_next_attempt_and_a_stale_one_does_not(queue):
    job_id, sleeper = queue.submit(), queue.add_worker(lease_seconds=-1)
    saved = Checkpoint("fp_1", 2**64 - 1, [ChoiceProgress(0, [5, 0, 7], [])])
    (stale,) = sleeper.claim([job_id])
    sleeper.save_checkpoints({stale.attempt: saved})
    queue.dispatcher.repair()
    # The repair removed `sleeper`, whose lease had expired. It can claim nothing until it sends
    # another heartbeat.
    assert sleeper.claim([job_id]) == []

    successor = queue.add_worker()
    (current,) = successor.claim([job_id])
    sleeper.save_checkpoints({stale.attempt: Checkpoint("fp_1", 1, [])})
    sleeper.requeue([stale.attempt], has_crashed=True)
    successor.requeue([current.attempt], has_crashed=False)
    assert queue.job(job_id).attempts == 1
    assert successor.claim([job_id]) == [current]
    assert (current.checkpoint, current.crashes) == (saved, 1)


def test_crashes_count_from_the_last_stable_run(queue):
    job_id, worker, seen = queue.submit(), queue.add_worker(), []
    for is_stable in (False, False, True, False):
        (claim,) = worker.claim([job_id])
        seen.append(claim.crashes)
        stable = [claim.attempt] if is_stable else []
        worker.save_checkpoints({claim.attempt: Checkpoint("fp_1", 1, [])}, stable)
        worker.requeue([claim.attempt], has_crashed=True)
    assert seen == [0, 1, 2, 1]


def test_a_job_that_is_handed_back_unstarted_still_expires(queue):
    job_ids, worker = [queue.submit(expires_in=60) for _ in range(4)], queue.add_worker()
    unstarted, started, streamed, crashed = (claim.attempt for claim in worker.claim(job_ids))
    worker.save_checkpoints({started: Checkpoint("weights", 0, [])})
    worker.save_deltas({streamed: [Delta(1, {}, Checkpoint("weights", 0, []))]})
    worker.requeue([unstarted, started, streamed], has_crashed=False)
    worker.requeue([crashed], has_crashed=True)
    queue.let_time_pass("jobs", "expires_at", 61)
    assert [claim.attempt.job_id for claim in worker.claim(job_ids)] == job_ids[1:]
    queue.dispatcher.repair()
    assert queue.job(unstarted.job_id).status == "expired"


def test_a_job_that_skipped_the_dispatcher_answers_the_next_from_the_cache(queue):
    worker = queue.add_worker()
    (claim,) = worker.claim([queue.submit(priority="high", cache=True)])
    worker.finish([Outcome(claim.attempt, result={"text": "stored"})])
    second = queue.job(queue.submit(priority="high", cache=True))
    assert second.result == {"text": "stored", "model": "tiny", "cached": True}


def test_a_result_that_is_not_json_fails_only_its_job(queue):
    job_ids, worker = [queue.submit(), queue.submit()], queue.add_worker()
    bad, good = (claim.attempt for claim in worker.claim(job_ids))
    worker.finish([Outcome(bad, result={"text": b"bytes"}), Outcome(good, result={})])
    assert queue.job(bad.job_id).error["code"] == "worker_error"
    assert queue.job(good.job_id).status == "completed"
