"""Times a decode step of sequences that share a prefix, and of sequences that each have their own.

The CPU kernels share whole segments of 256 tokens by design, and the rest through the core's cache.
"""

import json
import statistics
import time

from benchmarks.engine import Bench
from benchmarks.workload import MODEL
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.options import EngineOptions
from gpu_worker.engine.request import Request

SEQUENCES, STEPS = 64, 12


def decoding(prefix: int, *, is_shared: bool) -> Engine:
    engine = Bench(MODEL, EngineOptions(prompt_lookup=False, kv_cache_mb=1024)).engine
    for n in range(SEQUENCES):
        prompt = [*range(100, 100 + prefix), 1000 + n]
        engine.add(Request(str(n), prompt, 200, cache_salt="" if is_shared else str(n)))
    while len(engine.step()) < SEQUENCES:
        pass
    return engine


def milliseconds_a_step(engine: Engine) -> float:
    start = time.perf_counter()
    engine.step()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    engines = {
        "no prefix": decoding(0, is_shared=True),
        "256 tokens, shared": decoding(256, is_shared=True),
        "240 tokens, shared": decoding(240, is_shared=True),
        "240 tokens each": decoding(240, is_shared=False),
    }
    rounds = [list(map(milliseconds_a_step, engines.values())) for _ in range(STEPS)]
    medians = (round(statistics.median(times), 1) for times in zip(*rounds, strict=True))
    print(json.dumps(dict(zip(engines, medians, strict=True))))


if __name__ == "__main__":
    main()
