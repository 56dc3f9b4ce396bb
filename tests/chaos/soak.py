"""Runs many jobs through the service with no faults, and fails if a process leaks memory."""

import argparse
import json
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.chaos.deployment import KEY, STACKS, Deployment
from tests.support.api_client import Client, chat
from tests.support.batches import Batches, line
from tests.support.receiver import Receiver

ROUND, SAMPLES = 1000, 10
# A process may grow by this much between the second memory sample and the last. The first sample is
# skipped because pools and caches are still filling.
TOLERANCE_MIB = 8
# The tests' usual PYTHONPATH makes garbage collection rare, and uncollected garbage looks like a
# leak. The soak clears it, so that the processes collect as they do for users.
SETTINGS = {"HEADRACE_KV_CACHE_MB": "16", "PYTHONPATH": ""}


def run_round(client, batches, receiver, threads):
    """Run `ROUND` jobs: half as a batch, and half singly, every tenth of those with a webhook."""

    def submit(number):
        webhook_url = None if number % 10 else receiver.url
        return client.submit(chat(uuid.uuid4().hex, max_tokens=4), webhook_url=webhook_url)

    batch = batches.create([line(n, uuid.uuid4().hex, max_tokens=4) for n in range(ROUND // 2)])
    jobs = list(threads.map(submit, range(ROUND // 2)))
    assert all(client.ended(job)["status"] == "completed" for job in jobs[::10])
    assert len(batches.files(batches.ended(batch))[0]) == ROUND // 2


def resident_mib(deployment):
    processes = {}
    for number, member in enumerate(deployment.members):
        processes[f"{member.name} {number}"] = psutil.Process(member.command.process.pid)
        if member in deployment.named("worker"):
            processes[f"engine {number}"] = member.command.engine()
    return {f"{n} ({p.pid})": p.memory_info().rss // 2**20 for n, p in processes.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
    parser.add_argument("--stack", choices=STACKS, default="redis")
    parser.add_argument("--jobs", type=int, default=200_000)
    arguments, samples = parser.parse_args(), []
    rounds = max(1, arguments.jobs // ROUND // SAMPLES)
    with (
        Deployment(arguments.stack, SETTINGS) as deployment,
        Receiver() as receiver,
        ThreadPoolExecutor(4) as threads,
    ):
        client = Client(deployment.port, KEY)
        batches = Batches(client.openai())
        for number in range(1, SAMPLES + 1):
            for _ in range(rounds):
                run_round(client, batches, receiver, threads)
            samples.append(resident_mib(deployment))
            print(json.dumps({"jobs": number * rounds * ROUND, **samples[-1]}), flush=True)
    # A process that was restarted has another pid in its name, and so counts as grown.
    grown = [n for n, mib in samples[-1].items() if mib > samples[1].get(n, 0) + TOLERANCE_MIB]
    sys.exit(f"These have grown: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
