"""The response cache answers a job that opts in with the stored result of an identical job."""

import hashlib
import json
from collections.abc import Collection

import sqlalchemy as sa

from jobs.db.bulk import in_list
from jobs.db.columns import byte_length
from jobs.db.database import Database
from jobs.db.groups import split_by_bytes
from jobs.db.tables.fleet import workers
from jobs.db.tables.jobs import BODY_BYTES, CACHE_SOURCE, QUEUED, has_status, jobs
from jobs.messaging.signals import SignalBus
from jobs.model.bodies.base import Body
from jobs.model.job import Json, Status, Transition
from jobs.model.usage import Usage
from jobs.queue.finish import Ending, LockedJob, finish_transaction, lock_jobs
from jobs.queue.fleet import ALIVE

_SERVED = sa.select(workers.c.revision).where(ALIVE, workers.c.model == sa.bindparam("model"))
# A job that is answered from this source has the same request, and so comes to the same size.
SOURCE = (
    sa.select(jobs.c.id, (BODY_BYTES + byte_length(jobs.c.result)).label("size"))
    .where(CACHE_SOURCE, jobs.c.digest == sa.bindparam("digest"), has_status(Status.COMPLETED))
    .where(jobs.c.revision.in_(_SERVED))
    .limit(1)
)
_RESULT_TEXT = sa.type_coerce(jobs.c.result, sa.Text).label("result")
RESULTS = sa.select(jobs.c.id, _RESULT_TEXT).where(in_list(jobs.c.id, "ids"))
LOCK_QUEUED = lock_jobs(QUEUED & in_list(jobs.c.id, "ids"))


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

    def answer(self, model: str, digests: dict[str, str]) -> Collection[str]:
        """Return the ids of the jobs with a cached result, and complete those still queued.

        `digests` maps each job's id to its cache key.
        """
        with self._database.read() as connection:
            sources = {
                digest: connection.execute(SOURCE, {"model": model, "digest": digest}).first()
                for digest in set(digests.values())
            }
        hits = [(job_id, row) for job_id, digest in digests.items() if (row := sources[digest])]
        answered: set[str] = set()
        for group in split_by_bytes(hits, lambda hit: hit[1].size):
            answered |= self._complete(model, {job_id: source.id for job_id, source in group})
        return answered

    def _complete(self, model: str, source_ids: dict[str, str]) -> set[str]:
        """Give each job the result of its source. Return the jobs whose source is still stored."""
        with finish_transaction(self._database, self._signals) as transaction:
            connection, endings = transaction.connection, []
            rows = connection.execute(RESULTS, {"ids": list(set(source_ids.values()))})
            results = {row.id: row.result for row in rows}
            job_ids = [job_id for job_id, source_id in source_ids.items() if source_id in results]
            for job in map(LockedJob._make, connection.execute(LOCK_QUEUED, {"ids": job_ids})):
                source_id = source_ids[job.id]
                result = _copy_result(job.id, model, source_id, results[source_id])
                endings.append((job, Ending(Transition.REUSE, result)))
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
