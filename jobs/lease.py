"""Lets one of several copies of a process act, and another take over if it dies."""

import time

from jobs.database import Database, now
from jobs.ids import new_id
from jobs.tables import leases


class Lease:
    def __init__(self, database: Database, name: str, seconds: float) -> None:
        self._database = database
        self._name = name
        self._seconds = seconds
        self._holder = new_id("holder_")
        self._renew_at = 0.0

    def hold(self) -> bool:
        """Take or renew the lease, unless another holds it. Cheap enough to call in a loop."""
        asked_at = time.monotonic()
        if asked_at < self._renew_at:
            return True
        mine = {"holder": self._holder, "expires_at": now() + self._seconds}
        free = (leases.c.holder == self._holder) | (leases.c.expires_at < now())
        insert = self._database.insert(leases).values(name=self._name, **mine)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=mine, where=free)
        with self._database.write() as connection:
            if connection.execute(upsert.returning(leases.c.name)).first() is None:
                return False
        self._renew_at = asked_at + self._seconds / 3
        return True

    def release(self) -> None:
        self._renew_at = 0.0
        with self._database.write() as connection:
            connection.execute(leases.delete().where(leases.c.holder == self._holder))
