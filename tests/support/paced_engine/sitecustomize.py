"""Limits each answer to 2,000 tokens a second, in any engine with this folder on PYTHONPATH.

A test can then catch a job half way, even on a fast machine.
"""

import gc
import time
from collections import Counter

from gpu_worker.engine.core.scheduler import Scheduler

# Collecting garbage less often saves a sixth of the time that a process spends on its imports.
gc.set_threshold(200_000)


def update(scheduler, chunks, tokens, update=Scheduler.update):
    outputs = update(scheduler, chunks, tokens)
    time.sleep(max(Counter(output.request_id for output in outputs).values(), default=0) / 2000)
    return outputs


Scheduler.update = update
