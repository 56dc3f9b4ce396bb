"""Runs the whole service, like `headrace serve`, with a runtime that returns embeddings at once."""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from benchmarks.batches.no_op import MODEL, NoOpRuntime
from headrace.options import (
    AuthOptions,
    QueueOptions,
    RetentionOptions,
    StorageOptions,
    WebhookOptions,
)
from headrace.process import Process
from headrace.sockets import listen
from jobs.model.attempt import Claim, Outcome
from jobs.model.limits import Limits
from jobs.policies.scaling import ScalingConfig

# As JSON, 500 such vectors take about 2.3 MB.
VECTOR = [round(random.uniform(-1, 1), 8) for _ in range(400)]


class EmbeddingRuntime(NoOpRuntime):
    slots = 4

    def submit(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            count = len(claim.body["input"])
            data = [{"object": "embedding", "index": n, "embedding": VECTOR} for n in range(count)]
            usage = {"prompt_tokens": count, "total_tokens": count}
            result = {"object": "list", "data": data, "model": self.model, "usage": usage}
            self._outcomes.append(Outcome(claim.attempt, result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--database-url")
    parser.add_argument("--broker-url", default=QueueOptions.broker_url)
    arguments = parser.parse_args()
    storage = StorageOptions(arguments.data_dir, arguments.database_url)
    process = Process(storage, QueueOptions(arguments.broker_url))
    process.start_standalone([MODEL])
    listener = listen("127.0.0.1", arguments.port)
    process.add_api(listener, AuthOptions(), WebhookOptions(), Limits(), sources=[])
    process.add_tasks(RetentionOptions(), WebhookOptions(), Limits(), ScalingConfig())
    process.add_runtime(EmbeddingRuntime())
    process.run()


if __name__ == "__main__":
    main()
