"""With this folder on PYTHONPATH, an engine obeys the files in the folder that FAULTS names.

`generated` gets a byte for each token. While `hang` exists, the engine stops once a sequence has
generated as many tokens as that file says. A request with the seed 666 kills it as
soon as it decodes.
"""

import os
import time
from pathlib import Path

from gpu_worker.engine.core.scheduler import Scheduler

FOLDER = Path(os.environ["FAULTS"])


def hangs(scheduler):
    try:
        limit = int((FOLDER / "hang").read_text())
    except FileNotFoundError:
        return False
    return any(len(sequence.generated) == limit for sequence in scheduler.running)


def is_deadly(sequence):
    request = sequence.request
    return request.sampling.seed == 666 and len(sequence.generated) > len(request.generated)


def update(scheduler, chunks, tokens, update=Scheduler.update):
    while hangs(scheduler):
        time.sleep(0.02)
    if any(map(is_deadly, scheduler.running)):
        os._exit(1)
    outputs = update(scheduler, chunks, tokens)
    with (FOLDER / "generated").open("a") as file:
        file.write("." * len(outputs))
    return outputs


Scheduler.update = update
