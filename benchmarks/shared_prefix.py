"""Times a decode step when sequences share a prefix, and when each has its own prefix.

The CPU attention kernel reads each full 256-token segment of a shared prefix once for a group of
sequences. A shorter shared prefix benefits only from the CPU's hardware caches.
"""

import json
import statistics
import time

from benchmarks.engine import BareEngine
from benchmarks.workload import MODEL
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request

SEQUENCES, STEPS = 64, 12


def prefilled_engine(prefix: int, *, is_shared: bool) -> Engine:
    engine = BareEngine(MODEL, EngineOptions(prompt_lookup=False, kv_cache_mb=1024)).engine
    for n in range(SEQUENCES):
        prompt = [*range(100, 100 + prefix), 1000 + n]
        engine.add(Request(str(n), prompt, 200, cache_salt="" if is_shared else str(n)))
    while len(engine.step()) < SEQUENCES:
        pass
    return engine


def time_step_ms(engine: Engine) -> float:
    start = time.perf_counter()
    engine.step()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    engines = {
        "no prefix": prefilled_engine(0, is_shared=True),
        "256 tokens, shared": prefilled_engine(256, is_shared=True),
        "240 tokens, shared": prefilled_engine(240, is_shared=True),
        "240 tokens each": prefilled_engine(240, is_shared=False),
    }
    rounds = [list(map(time_step_ms, engines.values())) for _ in range(STEPS)]
    medians = (round(statistics.median(times), 1) for times in zip(*rounds, strict=True))
    print(json.dumps(dict(zip(engines, medians, strict=True))))


if __name__ == "__main__":
    main()
