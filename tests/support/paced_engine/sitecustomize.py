"""Limits each answer to 2,000 tokens a second, in any engine with this folder on PYTHONPATH.

A test can then catch a job half way, even on a fast machine.
"""

import time
from collections import Counter

from gpu_worker.engine.core.scheduler import Scheduler


def update(scheduler, chunks, tokens, update=Scheduler.update):
    outputs = update(scheduler, chunks, tokens)
    time.sleep(max(Counter(output.request_id for output in outputs).values(), default=0) / 2000)
    return outputs


Scheduler.update = update
