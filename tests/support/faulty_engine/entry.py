"""An entry point for engine processes that injects faults as they load and take requests.

If the file `hang` is in the given folder, the next load removes it and spins for up to a minute. If
`slow` is there, reading each weight takes a tenth of a second. Adding a request with the seed 667
raises an exception.
"""

import time

from gpu_worker.engine.engine import Engine
from gpu_worker.engine.models.weights import SafetensorsWeights
from gpu_worker.runtime.engine_process import _main


def main(folder, *arguments):
    def take(*arguments, take=SafetensorsWeights.take):
        if (folder / "hang").exists():
            (folder / "hang").unlink()
            end = time.monotonic() + 60
            while time.monotonic() < end:
                pass
        if (folder / "slow").exists():
            time.sleep(0.1)
        return take(*arguments)

    def add(engine, request, add=Engine.add):
        if request.sampling.seed == 667:
            raise ZeroDivisionError
        add(engine, request)

    SafetensorsWeights.take, Engine.add = take, add
    _main(*arguments)
