"""The response cache answers a job that opts in with the stored result of an identical job."""

import hashlib
import json
from collections.abc import Collection

import sqlalchemy as sa

from jobs.db.bulk import in_list
from jobs.db.database import Database
from jobs.db.tables.fleet import workers
from jobs.db.tables.jobs import CACHE_SOURCE, QUEUED, has_status, jobs
from jobs.messaging.signals import SignalBus
from jobs.model.bodies.base import Body
from jobs.model.job import Json, Status, Transition
from jobs.model.strict_json import to_json
from jobs.model.usage import Usage
from jobs.queue.finish import Ending, LockedJob, finish_transaction, lock_jobs
from jobs.queue.fleet import ALIVE

_SERVED = sa.select(workers.c.revision).where(ALIVE, workers.c.model == sa.bindparam("model"))
STORED = (
    sa.select(jobs.c.id, jobs.c.result)
    .where(CACHE_SOURCE, jobs.c.digest == sa.bindparam("digest"), has_status(Status.COMPLETED))
    .where(jobs.c.revision.in_(_SERVED))
    .limit(1)
)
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
            stored = {
                digest: connection.execute(STORED, {"model": model, "digest": digest}).first()
                for digest in set(digests.values())
            }
        hits = {job_id: row for job_id, digest in digests.items() if (row := stored[digest])}
        if hits:
            with finish_transaction(self._database, self._signals) as transaction:
                rows = transaction.connection.execute(LOCK_QUEUED, {"ids": list(hits)}).all()
                results = {row.id: _copy_result(row.id, model, *hits[row.id]) for row in rows}
                transaction.end(
                    [(LockedJob(*r), Ending(Transition.REUSE, results[r.id])) for r in rows]
                )
        return hits.keys()


def _copy_result(job_id: str, model: str, source_id: str, result: Json) -> Json:
    old_id, new_id = (each.removeprefix("job_") for each in (source_id, job_id))
    # Ids inside the stored result contain the source job's id, so the copy gets the new job's id.
    copy: Json = json.loads(to_json(result).replace(old_id, new_id))
    if prompt_tokens := Usage.of(copy).prompt:
        for name in ("prompt_tokens_details", "input_tokens_details"):
            if isinstance(details := copy["usage"].get(name), dict):
                details["cached_tokens"] = prompt_tokens
    return copy | {"model": model, "cached": True}
