"""The response cache answers a job that opts in with the stored result of an identical job."""

import hashlib
import json
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from jobs.db.bulk import BulkUpdate, in_list
from jobs.db.columns import byte_length
from jobs.db.database import Database
from jobs.db.groups import split_by_bytes
from jobs.db.tables.fleet import ALIVE, workers
from jobs.db.tables.jobs import BODY_BYTES, CACHE_SOURCE, QUEUED, has_status, jobs
from jobs.messaging.signals import SignalBus
from jobs.model.bodies.base import Body
from jobs.model.job import Json, Status, Transition
from jobs.model.usage import Usage
from jobs.queue.finish import Ending, LockedJob, finish_transaction, lock_jobs

SERVED = sa.select(*workers.c["cache_tag", "fingerprint"]).where(
    ALIVE, workers.c.model == sa.bindparam("model")
)
# A job that is answered from this source has the same request, and so comes to the same size.
SOURCE = (
    sa.select(jobs.c.id, jobs.c.cache_tag, (BODY_BYTES + byte_length(jobs.c.result)).label("size"))
    .where(CACHE_SOURCE, jobs.c.digest == sa.bindparam("digest"), has_status(Status.COMPLETED))
    .where(in_list(jobs.c.cache_tag, "tags"))
    .limit(1)
)
_RESULT_TEXT = sa.type_coerce(jobs.c.result, sa.Text).label("result")
RESULTS = sa.select(jobs.c.id, _RESULT_TEXT).where(in_list(jobs.c.id, "ids"))
LOCK_QUEUED = lock_jobs(QUEUED & in_list(jobs.c.id, "ids"))
# If an earlier attempt's `cache_tag` stayed, the copy could pass for an answer from those weights.
SET_WEIGHTS = BulkUpdate(jobs.update().values(cache_tag=sa.null()), "weights")


class CacheHit(NamedTuple):
    source_id: str
    fingerprint: str | None
    size: int


def digest_of(tenant: str, endpoint: str, body: Body) -> str | None:
    """Return the request's cache key, or None if its answer may be random or is streamed."""
    if not body.may_be_cached:
        return None
    request = body.model_dump(exclude_defaults=True, exclude={"model"})
    key = [tenant, endpoint, request, *([version] if (version := body.cache_version) else [])]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


class ResponseCache:
    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._database = database
        self._signals = signals

    def answer(
        self, model: str, digests: dict[str, str], pin: str | None = None
    ) -> Collection[str]:
        """Return the ids of the jobs with a cached result, and complete those still queued.

        `digests` maps each job's id to its cache key. With `pin`, only results from the weights
        with that fingerprint are reused.
        """
        found: dict[str, CacheHit] = {}
        with self._database.read() as connection:
            served = connection.execute(SERVED, {"model": model})
            tags = {tag: weights for tag, weights in served if pin in (None, weights)}
            for digest in set(digests.values()):
                if row := connection.execute(SOURCE, {"digest": digest, "tags": [*tags]}).first():
                    found[digest] = CacheHit(row.id, tags[row.cache_tag], row.size)
        hits = [(job_id, found[digest]) for job_id, digest in digests.items() if digest in found]
        answered: set[str] = set()
        for group in split_by_bytes(hits, lambda pair: pair[1].size):
            answered |= self._complete(model, dict(group))
        return answered

    def _complete(self, model: str, hits: dict[str, CacheHit]) -> set[str]:
        """Give each job the result of its source. Return the jobs whose source is still stored."""
        with finish_transaction(self._database, self._signals) as transaction:
            connection, endings = transaction.connection, []
            rows = connection.execute(
                RESULTS, {"ids": list({hit.source_id for hit in hits.values()})}
            )
            results = {row.id: row.result for row in rows}
            job_ids = [job_id for job_id, hit in hits.items() if hit.source_id in results]
            for job in map(LockedJob._make, connection.execute(LOCK_QUEUED, {"ids": job_ids})):
                source_id, weights, _ = hits[job.id]
                result = _copy_result(job.id, model, source_id, results[source_id])
                endings.append((job._replace(weights=weights), Ending(Transition.REUSE, result)))
            if endings:
                SET_WEIGHTS.run(connection, [(job.id, job.weights) for job, _ in endings])
            transaction.end(endings)
        return set(job_ids)


def _copy_result(job_id: str, model: str, source_id: str, result: str) -> Json:
    old_id, new_id = (each.removeprefix("job_") for each in (source_id, job_id))
    # Ids inside the stored result contain the source job's id, so the copy gets the new job's id.
    copy: Json = json.loads(result.replace(old_id, new_id))
    if prompt_tokens := Usage.of(copy).prompt:
        for name in ("prompt_tokens_details", "input_tokens_details"):
            if isinstance(details := copy["usage"].get(name), dict):
                details["cached_tokens"] = prompt_tokens
    return copy | {"model": model, "cached": True}
