import math

from gpu_worker import results
from gpu_worker.results import ResultWriter
from jobs.model.attempt import Outcome


def test_only_outcomes_that_closely_follow_others_may_be_delayed(queue, monkeypatch):
    job_ids, claims = [queue.submit() for _ in range(3)], queue.add_worker()
    first, second, third = (claim.attempt for claim in claims.claim(job_ids))
    writer = ResultWriter(claims)
    writer.finish(Outcome(first, result={}))
    assert not writer.may_be_delayed
    writer.flush()

    monkeypatch.setattr(results, "MAX_DELAY_SECONDS", math.inf)
    writer.finish(Outcome(second, result={}))
    assert writer.may_be_delayed
    writer.hand_back([third])
    assert not writer.may_be_delayed
    writer.flush()
    assert [queue.job(job_id).status for job_id in job_ids] == ["completed", "completed", "queued"]
