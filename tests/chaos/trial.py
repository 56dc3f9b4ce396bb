"""One chaos trial: starts the service, submits jobs while inflicting faults, and checks them."""

import contextlib
import json
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import openai

from tests.chaos.checker import Checker
from tests.chaos.deployment import SECRET, Deployment
from tests.chaos.faults import SHORTENED, Faults, parts_needed_by
from tests.chaos.user import User
from tests.support.receiver import Receiver
from tests.support.small_disk import MB

JOBS_PER_FAULT = 100
LOGS = Path(__file__).parents[2] / "build" / "chaos"
# Work is added only while at most this many batches are unfinished. A backlog keeps the workers
# busy during a fault, but an ever longer one would leave most jobs to run after the last fault.
MAX_PENDING_BATCHES = 3
POLL_SECONDS = 0.3


def run_trial(stack, schedule, seed, jobs_per_fault=JOBS_PER_FAULT, without="", patience=90):
    """Run jobs under the faults in `schedule`, and return the checker with its findings.

    Unfinished jobs count as stuck once nothing has ended for `patience` seconds. If the trial finds
    a problem or breaks off, its logs are kept in `LOGS`.
    """
    settings = SHORTENED | {"WITHOUT": without}
    logs = LOGS / f"{stack}-{time.strftime('%FT%H%M%S')}"
    needs_small_disk = "fill disk" in schedule
    disk_bytes = 200 * MB + 10_000 * jobs_per_fault * len(schedule) if needs_small_disk else 0
    with (
        Deployment(stack, settings, disk_bytes, **parts_needed_by(schedule)) as deployment,
        Receiver() as receiver,
        contextlib.closing(User(deployment, receiver.url)) as user,
    ):
        trial, checker = Trial(deployment, user, seed, jobs_per_fault, patience), Checker(user)
        try:
            trial.run(schedule)
            checker.check(events_by_subject(receiver))
            submitted = len(trial.rounds) * jobs_per_fault
            checker.check_totals(schedule, submitted, trial.hits, trial.effective)
        except Exception as error:
            checker.problems["broke off"].append(repr(error))
            raise
        finally:
            crashes = [crash for member in deployment.members for crash in member.crashes]
            found = {"crashed": crashes, "unanswered": user.unanswered}
            checker.problems |= {name: items for name, items in found.items() if items}
            if checker.problems and not without:
                deployment.save_logs(logs)
                report = {"problems": checker.problems, "faults": trial.history}
                (logs / "trial.json").write_text(json.dumps(report, indent=1))
                print(f"The logs are in {logs}", file=sys.stderr)
    checker.faults, checker.retries = trial.inflicted, user.retries
    return checker


class Trial:
    def __init__(self, deployment, user, seed, jobs_per_fault, patience):
        self._user, self._patience = user, patience
        self._faults = Faults(deployment, Random(seed))
        self._submit = partial(user.submit, jobs_per_fault, Random(seed))
        self._submitter = ThreadPoolExecutor(1)
        self.rounds, self.history, self.inflicted, self.hits = [], [], Counter(), 0
        self.effective = self._faults.effective

    def run(self, schedule):
        """Inflict the faults, and wait for every job and webhook. Stop early if work is stuck."""
        user, start = self._user, time.monotonic()
        with watching(user) as self._watcher:
            with self._submitter, contextlib.closing(self._faults):
                for number, fault in enumerate(schedule, 1):
                    if is_stuck := not self._wait_for_progress(self._has_short_backlog):
                        break
                    self._add_work()
                    self._inflict(fault)
                    self.rounds[-1].result()
                    progress = f"{number}/{len(schedule)} {fault}: {len(user.first_seen)} results"
                    print(f"{time.monotonic() - start:5.0f} s  {progress}", file=sys.stderr)
            if not is_stuck:
                self._wait_for_progress(lambda: not user.pending)

        def undelivered():
            return len(list(user.each("/v1/webhook_deliveries", status="pending")))

        wait_while_changing(undelivered, self._patience)

    def _inflict(self, fault):
        """Wait until the service has recovered and is running jobs, and inflict the fault then."""
        user, faults, seen = self._user, self._faults, len(self._user.first_seen)

        def strike():
            # The workers may finish everything before one of them is caught with a job.
            if self.rounds[-1].done() and not user.pending:
                self._add_work()
            if len(user.first_seen) == seen:
                return False
            if faults.can_aim(fault):
                return faults.inflict_on_busy_worker(fault, user.pending.copy() & user.kept)
            if is_busy := any(worker["running"] for worker in user.get("/v1/workers")["data"]):
                faults.inflict(fault)
            return is_busy

        if self._wait_for_progress(strike):
            self.hits += 1
        else:
            faults.inflict(fault)  # The service may be stuck, which the checker will report.
        self.inflicted[fault] += 1
        self.history.append(f"{time.strftime('%X')} {fault}")

    def _add_work(self):
        if self.rounds:
            self.rounds[-1].result()
        self.rounds.append(self._submitter.submit(self._submit))

    def _has_short_backlog(self):
        return len(self._user.batches.keys() & self._user.pending.copy()) <= MAX_PENDING_BATCHES

    def _wait_for_progress(self, condition):
        """Wait for `condition()`. Return False once nothing has ended for `patience` seconds."""

        def results_while_waiting():
            if self._watcher.done():
                self._watcher.result()
            return 0 if condition() else 1 + len(self._user.first_seen)

        return wait_while_changing(results_while_waiting, self._patience, pause=0.05)


@contextlib.contextmanager
def watching(user):
    def watch():
        while not stopping.wait(POLL_SECONDS):
            user.poll()

    stopping = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield watcher
        finally:
            stopping.set()
        watcher.result()


def wait_while_changing(measure, patience, pause=POLL_SECONDS):
    """Return True once `measure()` is 0, or False once it stays the same for `patience` seconds."""
    last, deadline = None, None
    while value := measure():
        if value != last:
            last, deadline = value, time.monotonic() + patience
        elif time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def events_by_subject(receiver):
    """Map each job or batch id to its verified webhook events, without redeliveries."""
    events, webhooks = defaultdict(dict), openai.OpenAI(api_key="unused").webhooks
    for request in receiver.received:
        webhooks.verify_signature(request.body, request.headers, secret=SECRET, tolerance=86_400)
        events[request.event["data"]["id"]][request.headers["webhook-id"]] = request.event
    return defaultdict(list, {subject: list(found.values()) for subject, found in events.items()})
