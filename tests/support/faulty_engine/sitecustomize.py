"""Injects faults into any engine that starts with this folder on PYTHONPATH.

The FAULTS variable names a folder of control files. The engine appends one byte to `generated` for
each token. If `hang` exists, the engine pauses while a sequence has generated exactly the number of
tokens in that file. A request with the seed 666 kills the process at its first decode.
"""

import gc
import os
import time
from pathlib import Path

from gpu_worker.engine.core.scheduler import Scheduler

# Collecting garbage less often saves a sixth of the time that a process spends on its imports.
gc.set_threshold(200_000)

FOLDER = Path(os.environ["FAULTS"])


def should_hang(scheduler):
    try:
        limit = int((FOLDER / "hang").read_text())
    except FileNotFoundError:
        return False
    return any(len(sequence.generated) == limit for sequence in scheduler.running)


def should_crash(sequence):
    request = sequence.request
    return request.sampling.seed == 666 and len(sequence.generated) > len(request.generated)


def update(scheduler, chunks, tokens, update=Scheduler.update):
    while should_hang(scheduler):
        time.sleep(0.02)
    if any(map(should_crash, scheduler.running)):
        os._exit(1)
    outputs = update(scheduler, chunks, tokens)
    with (FOLDER / "generated").open("a") as file:
        file.write("." * len(outputs))
    return outputs


Scheduler.update = update
