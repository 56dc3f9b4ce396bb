"""Prefix affinity offers a job first to the worker that has its prompt's prefix cached.

An assignment is only a hint. The jobs are on the broker like any others, and any worker may
pull them after a short delay.
"""

from collections import deque
from collections.abc import Mapping

from jobs.db.database import Database
from jobs.messaging.broker import JobIds, Queue
from jobs.messaging.signals import Assignment, CachedPrefix, Claimed, SignalBus
from jobs.policies.affinity import PrefixIndex, SlotUse, can_take
from jobs.policies.grouping import Candidate
from jobs.queue.fleet import Fleet

# At most this many of the prompt prefixes that workers report wait to be indexed. Older ones are
# dropped, because indexing a long backlog would hold up dispatch.
MAX_UNINDEXED = 1_000


class PrefixAffinity:
    def __init__(self, database: Database, signals: SignalBus) -> None:
        self._fleet = Fleet(database)
        self._index = PrefixIndex()
        # Reported prefixes are only indexed in `assign`. That saves the work when `assign` is not
        # called, as with a single worker or a long backlog.
        self._unindexed: deque[CachedPrefix] = deque(maxlen=MAX_UNINDEXED)
        signals.listen(Claimed, lambda signal: self._unindexed.extend(signal.prefixes))

    def assign(
        self, queue: Queue, messages: list[JobIds], jobs: Mapping[str, Candidate]
    ) -> tuple[Assignment, ...]:
        """Assign every message to a worker that holds its prefix, or else assign none of them.

        After any assignment, the other workers wait a moment before they pull from the queue. That
        would delay an unassigned message for nothing.
        """
        for _ in range(len(self._unindexed)):
            worker_id, model, tenant, prefix = self._unindexed.popleft()
            self._index.record((model, tenant), prefix, worker_id)
        firsts = (jobs[message[0]] for message in messages)
        found = (self._index.find((queue.model, job.tenant), job.prefix) for job in firsts)
        holders = list(filter(None, found))
        if len(holders) < len(messages):
            return ()
        workers = (worker for worker in self._fleet.workers() if worker.model == queue.model)
        fleet = {worker.id: SlotUse(worker.slots, worker.running) for worker in workers}
        for holder, message in zip(holders, messages, strict=True):
            if not can_take(holder, len(message), fleet):
                return ()
            fleet[holder] = SlotUse(fleet[holder].slots, fleet[holder].taken + len(message))
        return tuple(map(Assignment, holders, map(tuple, messages)))
