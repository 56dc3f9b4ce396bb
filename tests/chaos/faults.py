"""The faults that a chaos trial inflicts, and their seeded schedule."""

import contextlib
import secrets
import sqlite3
import threading
import time
from collections import Counter
from functools import partial

import httpx
import psutil
import psycopg

from jobs.messaging.connector import TIMEOUT_SECONDS as BROKER_SECONDS
from tests.chaos.deployment import KEY
from tests.support.api_client import Client
from tests.support.postgresql import open_snapshot
from tests.support.waiting import eventually

LEASE_SECONDS, DATABASE_SECONDS = 3, 2
# A worker that waits for a silent broker must not take its engine for hung.
STALL_SECONDS = BROKER_SECONDS + 1
# A long outage outlasts every lease, and the deadline of every query that it interrupts.
OUTAGE_SECONDS = LEASE_SECONDS + 1
FULL_DISK_SECONDS, SNAPSHOT_SECONDS, HEAD_START_SECONDS = 2, 20, 0.5
# A smaller upload might fit into pages that the database already has.
PROBE_BYTES = 2**19
SHORTENED = {
    "HEADRACE_LEASE_SECONDS": str(LEASE_SECONDS),
    "HEADRACE_STALL_SECONDS": str(STALL_SECONDS),
    "HEADRACE_DATABASE_TIMEOUT": str(DATABASE_SECONDS),
    "HEADRACE_CHECKPOINT_SECONDS": "0.3",
    "HEADRACE_GRACE_SECONDS": "0.3",
    "HEADRACE_WEBHOOK_TIMEOUT": "3",
    "HEADRACE_MAX_BATCH_SIZE": "32",
    "HEADRACE_KV_CACHE_MB": "32",
}
EMBEDDED = (
    *(f"{action} {target}" for action in ("kill", "freeze") for target in ("serve", "engine")),
    *("terminate serve", "drop client", "fill disk", "open snapshot"),
)
ACTIONS = ("kill", "terminate", "freeze")
TARGETS = ("api", "tasks", "worker", "engine")
CLUSTER = (
    *(f"{action} {target}" for action in ("kill", "freeze") for target in TARGETS),
    *(f"drop {target}" for target in ("client", "database", "broker")),
    *("terminate worker", "flush broker", "restart broker", "restart database"),
    *("supersede worker", "silence database", "silence broker", "promote standby"),
    *("fill disk", "open snapshot"),
)
UPSTREAM = (
    *(f"{action} upstream-{part}" for action in ACTIONS for part in ("worker", "server")),
    *("drop database", "kill worker"),
)
# Only one stack has poolers, so that direct connections meet every other fault too.
KINDS = {
    "embedded": EMBEDDED,
    "redis": CLUSTER,
    "rabbitmq": (*CLUSTER, "restart pooler"),
    "upstream": UPSTREAM,
}

# A worker locks a job's row and waits for the reply before it sends any change to the job. If a
# stopped worker has a commit on its way, the row is therefore locked, and this query skips it.
HELD_JOB = """
    SELECT 1 FROM jobs
    WHERE status = 'in_progress' AND starts_with(worker_id, %s) AND coalesce(batch_id, id) = ANY(%s)
    LIMIT 1 FOR UPDATE SKIP LOCKED
"""
RUNNING_JOBS = "SELECT id FROM jobs WHERE status = 'in_progress' AND starts_with(worker_id, %s)"
RIVAL_PID = """
    SELECT split_part(worker_id, '_', 2)::integer FROM jobs
    WHERE status = 'in_progress' AND NOT starts_with(worker_id, %s) AND id = ANY(%s)
"""


def schedule(kinds, rounds, random):
    """Return a list of faults that holds every kind once per round, shuffled within each round."""
    return [kind for _ in range(rounds) for kind in random.sample(kinds, len(kinds))]


def parts_needed_by(faults):
    return {"has_standby": "promote standby" in faults, "has_poolers": "restart pooler" in faults}


def is_halted(process):
    """Say whether every thread of the process is stopped or dead. A signal takes time to act."""
    halted = psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE
    try:
        return all(psutil.Process(thread.id).status() in halted for thread in process.threads())
    except psutil.NoSuchProcess:
        return not process.is_running()  # The process lives on if only one thread has ended.


def resume(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()


class Faults:
    """Inflicts faults. A fault is named "action target", and each action is a method here."""

    def __init__(self, deployment, random):
        self._deployment, self._random, self._thaws = deployment, random, []
        self._snapshots, self._ending = [], threading.Event()
        self.effective = Counter()  # This counts only the kinds that may pass without effect.

    def inflict(self, fault):
        action, target = fault.split()
        if action in (*ACTIONS, "supersede"):
            member = self._random.choice(self._deployment.named(target.replace("engine", "worker")))
            # The process may be down, so this waits for its restart.
            eventually(lambda: self._signal(member, action, target))
        else:
            getattr(self, action)(target)

    def can_aim(self, fault):
        """Say whether the fault hits one of several workers, or what runs that worker's jobs."""
        targets = "worker", "engine", "upstream-worker", "upstream-server"
        return self._deployment.stack != "embedded" and fault.split()[1] in targets

    def inflict_on_busy_worker(self, fault, kept):
        """Inflict the fault where a job is running, or return False if no worker holds one now.

        Only the jobs and batches in `kept` count. The worker is suspended from before the check
        until the fault, so it cannot finish the job in between.
        """
        action, target = fault.split()
        named = self._deployment.named
        workers = named("upstream-worker" if target.startswith("upstream") else "worker")
        for member in self._random.sample(workers, len(workers)):
            with contextlib.suppress(psutil.NoSuchProcess), contextlib.ExitStack() as afterwards:
                worker = psutil.Process(member.command.process.pid)
                if is_halted(worker):
                    continue  # Resuming this worker would cut an earlier freeze short.
                worker.suspend()
                afterwards.callback(resume, worker)
                eventually(partial(is_halted, worker), pause=0.001)
                victim = named(target)[0] if target == "upstream-server" else member
                if self._holds_job(worker, kept) and self._signal(victim, action, target):
                    if action == "freeze" and target.endswith("worker"):
                        afterwards.pop_all()
                    return True
        return False

    def close(self):
        """Close the open snapshots, and wait until no process is frozen."""
        self._ending.set()
        for thread in self._snapshots + self._thaws:
            thread.join()

    def kill(self, process):
        process.kill()

    def terminate(self, process):
        process.terminate()

    def freeze(self, process):
        """Suspend a process, usually for longer than a lease lasts. A timer resumes the process."""
        seconds = self._random.choice([1, OUTAGE_SECONDS, STALL_SECONDS + 2])
        # Nothing takes over from the only API process, so a longer freeze would test nothing more.
        if process.pid in [member.command.process.pid for member in self._deployment.named("api")]:
            seconds = min(seconds, OUTAGE_SECONDS)
        self._suspend(process, seconds)

    def supersede(self, worker):
        """Suspend a worker until a rival runs one of its jobs, and then let it finish first."""
        worker.suspend()
        try:
            if rival := self._wait_for_rival(f"worker_{worker.pid}_"):
                self._suspend(rival, HEAD_START_SECONDS)
                self.effective["supersede worker"] += 1
        finally:
            resume(worker)
        time.sleep(HEAD_START_SECONDS)  # The next fault could otherwise suspend the worker again.

    def drop(self, target):
        # Drop the connections many times, so that a drop is likely to fall between a commit and its
        # reply.
        for _ in range(20):
            for proxy in self._deployment.proxies[target]:
                proxy.drop()
            time.sleep(0.05)

    def silence(self, target):
        with contextlib.ExitStack() as silence:
            for proxy in self._deployment.proxies[target]:
                silence.enter_context(proxy.silent())
            time.sleep(BROKER_SECONDS + 1 if target == "broker" else OUTAGE_SECONDS)

    def flush(self, _):
        self._deployment.broker.flush()

    def restart(self, target):
        if target == "broker":
            server = self._deployment.broker
        elif target == "pooler":
            server = self._deployment.database.pooler
        else:
            server = self._deployment.database.primary
        server.kill()
        time.sleep(self._random.choice([0, OUTAGE_SECONDS]))
        server.start()

    def promote(self, _):
        pair = self._deployment.database.pair
        pair.wait_for_standby()
        pair.primary.kill()
        time.sleep(self._random.choice([0, 1]))
        pair.promote()

    def fill(self, _):
        disk, database = self._deployment.disk, self._deployment.database
        deadline, is_felt = time.monotonic() + FULL_DISK_SECONDS, False
        # Fill the disk many times, to take any room that the service frees meanwhile.
        while time.monotonic() < deadline:
            disk.fill()
            is_felt = is_felt or self._is_upload_held_up()
            time.sleep(FULL_DISK_SECONDS / 10)
        disk.release()
        self.effective["fill disk"] += is_felt
        # PostgreSQL restarts if a checkpoint finds no room, and then exits if it still finds none.
        if database:
            eventually(database.primary.revive)

    def open(self, _):
        """Hold a snapshot through the next few faults, unless one of them ends its server."""
        snapshot = contextlib.ExitStack()
        if database := self._deployment.database:
            snapshot.enter_context(open_snapshot(database.primary.url()))
        else:
            file = self._deployment.data_dir / "headrace.db"
            connection = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
            snapshot.callback(connection.close)
            connection.executescript("BEGIN; SELECT count(*) FROM leases")

        def hold():
            with snapshot:
                self._ending.wait(SNAPSHOT_SECONDS)

        self._snapshots.append(threading.Thread(target=hold))
        self._snapshots[-1].start()

    def _is_upload_held_up(self):
        """Say whether the service refuses an upload, or keeps it waiting."""
        form = {
            "data": {"purpose": "batch"},
            "files": {"file": secrets.token_hex(PROBE_BYTES // 2)},
        }
        with Client(self._deployment.port, KEY) as client:
            try:
                response = client.post("/v1/files", timeout=FULL_DISK_SECONDS / 2, **form)
            except httpx.TransportError as error:
                return isinstance(error, httpx.TimeoutException)
        return response.status_code == 503

    def _suspend(self, process, seconds):
        process.suspend()
        self._thaws.append(threading.Timer(seconds, resume, [process]))
        self._thaws[-1].start()

    def _signal(self, member, action, target):
        """Signal the member's process or its engine. Return False if that process is down."""
        command = member.command
        if action in ("kill", "terminate") and target != "engine":
            member.doomed = command
        try:
            victim = command.engine() if target == "engine" else psutil.Process(command.process.pid)
            getattr(self, action)(victim)
        except (psutil.NoSuchProcess, ValueError):
            return False
        return True

    def _holds_job(self, worker, kept):
        with self._connect() as connection:
            rows = connection.execute(HELD_JOB, (f"worker_{worker.pid}_", list(kept)))
            return rows.fetchone() is not None

    def _wait_for_rival(self, name):
        """Return the process that takes over a job of the named worker, or None if none does."""
        deadline = time.monotonic() + 3 * LEASE_SECONDS
        with self._connect() as connection:
            held = [job_id for (job_id,) in connection.execute(RUNNING_JOBS, [name])]
            while time.monotonic() < deadline:
                if row := connection.execute(RIVAL_PID, [name, held]).fetchone():
                    return psutil.Process(*row)
                time.sleep(0.005)
        return None

    def _connect(self):
        return psycopg.connect(self._deployment.database.primary.url(), autocommit=True)
