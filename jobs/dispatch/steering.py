"""Gives the worker that holds a prefix the first claim on its jobs.

It is only a hint. The jobs are on the broker like any others, and the other workers look there a
moment later.
"""

from collections import deque
from collections.abc import Mapping

from jobs.broker import Message, Queue
from jobs.database import Database
from jobs.fleet import Fleet
from jobs.policies.holders import Holders, Seats, can_take
from jobs.policies.messages import Candidate
from jobs.signals import Signals, Topic

MOST_UNREAD = 1_000  # claims; a round stands still while they are read


class Steering:
    def __init__(self, database: Database, signals: Signals) -> None:
        self._fleet = Fleet(database)
        self._holders = Holders()
        # Read only when needed, which is never with one worker or behind a backlog.
        self._unread: deque[str] = deque(maxlen=MOST_UNREAD)
        signals.listen(Topic.CLAIMED, self._unread.extend)

    def hints(
        self, queue: Queue, messages: list[Message], jobs: Mapping[str, Candidate]
    ) -> list[str]:
        """For `Topic.STEERED`. All or none, since the head start holds up the whole queue."""
        self._read_claims()
        firsts = (jobs[message[0]] for message in messages)
        found = (self._holders.find((queue.model, job.tenant), job.prefix) for job in firsts)
        holders = list(filter(None, found))
        if len(holders) < len(messages):
            return []
        fleet, hints = self._seats(queue.model), []
        for holder, message in zip(holders, messages, strict=True):
            if not can_take(holder, len(message), fleet):
                return []
            fleet[holder] = Seats(fleet[holder].slots, fleet[holder].taken + len(message))
            hints.append(f"{holder} {','.join(message)} {queue.name}")
        return hints

    def _read_claims(self) -> None:
        for _ in range(len(self._unread)):
            worker, tenant, prefix, model = self._unread.popleft().split(maxsplit=3)
            self._holders.note((model, tenant), prefix, worker)

    def _seats(self, model: str) -> dict[str, Seats]:
        return {w.id: Seats(w.slots, w.running) for w in self._fleet.workers() if w.model == model}
