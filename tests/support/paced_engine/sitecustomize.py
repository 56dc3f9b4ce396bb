"""With this folder on PYTHONPATH, no answer grows by more than 2,000 tokens a second.

Tests that catch a job half way then do not depend on how fast the machine and the engine are.
"""

import time
from collections import Counter

from gpu_worker.engine.core.scheduler import Scheduler


def update(scheduler, chunks, tokens, update=Scheduler.update):
    outputs = update(scheduler, chunks, tokens)
    time.sleep(max(Counter(output.request_id for output in outputs).values(), default=0) / 2000)
    return outputs


Scheduler.update = update
