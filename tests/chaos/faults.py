"""The faults that a chaos trial inflicts, and their seeded schedule."""

import contextlib
import threading
import time

import psutil

from tests.support.waiting import eventually

LEASE_SECONDS, STALL_SECONDS = 3, 4
SHORTENED = {
    "HEADRACE_LEASE_SECONDS": str(LEASE_SECONDS),
    "HEADRACE_STALL_SECONDS": str(STALL_SECONDS),
    "HEADRACE_CHECKPOINT_SECONDS": "0.3",
    "HEADRACE_GRACE_SECONDS": "0.3",
    "HEADRACE_WEBHOOK_TIMEOUT": "3",
    "HEADRACE_MAX_BATCH_SIZE": "16",
}
EMBEDDED = (
    *(f"{action} {target}" for action in ("kill", "freeze") for target in ("serve", "engine")),
    *("terminate serve", "drop client"),
)
TARGETS = ("api", "tasks", "worker", "engine")
CLUSTER = (
    *(f"{action} {target}" for action in ("kill", "freeze") for target in TARGETS),
    *(f"drop {target}" for target in ("client", "database", "broker")),
    *("terminate worker", "flush broker", "restart broker", "restart database"),
)


def schedule(kinds, rounds, random):
    """Return a list of faults that holds every kind once per round, shuffled within each round."""
    return [kind for _ in range(rounds) for kind in random.sample(kinds, len(kinds))]


class Faults:
    def __init__(self, deployment, random):
        self._deployment, self._random, self._thaws = deployment, random, []

    def inflict(self, fault):
        action, target = fault.split()
        getattr(self, action)(target)

    def wait_for_thaws(self):
        for thaw in self._thaws:
            thaw.join()

    def kill(self, target):
        self._signal(target, psutil.Process.kill)

    def terminate(self, target):
        self._signal(target, psutil.Process.terminate)

    def freeze(self, target):
        """Suspend a process, usually for longer than a lease lasts. A timer resumes the process."""

        def thaw():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

        seconds = self._random.choice([1, 2 * LEASE_SECONDS, 2 * STALL_SECONDS])
        process = self._signal(target, psutil.Process.suspend)
        self._thaws.append(threading.Timer(seconds, thaw))
        self._thaws[-1].start()

    def drop(self, target):
        # Drop the connections many times, so that a drop is likely to fall between a commit and its
        # reply.
        for _ in range(20):
            self._deployment.proxies[target].drop()
            time.sleep(0.05)

    def flush(self, _):
        self._deployment.broker.flush()

    def restart(self, target):
        server = getattr(self._deployment, target)
        server.kill()
        time.sleep(self._random.choice([0, 2 * LEASE_SECONDS]))
        server.start()

    def _signal(self, target, send):
        """Signal a process of the target kind, waiting for its restart if it is down."""
        member = self._random.choice(self._deployment.named(target.replace("engine", "worker")))

        def attempt():
            with contextlib.suppress(psutil.NoSuchProcess, ValueError):
                command = member.command
                victim = (
                    command.engine() if target == "engine" else psutil.Process(command.process.pid)
                )
                send(victim)
                return victim

        return eventually(attempt)
