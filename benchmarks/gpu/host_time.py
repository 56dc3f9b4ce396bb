"""Times the host's share of an engine step on a steady backlog. It needs no GPU.

The time is that of Python and NumPy: admitting, scheduling, planning, and reading the results. It
leaves out the calls of torch and Triton that would launch work on the GPU.
"""

import argparse
import gc
import json
import os
import site
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu.meta_device import DeviceWork, meta_engine, pretending
from benchmarks.gpu.plan import ANSWER_TOKENS, FULL, PROMPT_TOKENS
from benchmarks.gpu.steady_backlog import SteadyBacklog
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.options import EngineOptions, StepLimits

TIMED_STEPS = 200
# The first of these has a repetition penalty by default, and the second has none.
MODELS = ("qwen2.5-7B", "8B")
SEQUENCES = (256, 1024)


def host_milliseconds(engine: Engine, backlog: SteadyBacklog, work: DeviceWork) -> float:
    """Return the mean time of a step, once the engine is full."""
    while len(engine.scheduler.running) < 0.95 * engine.capacity.slots:
        backlog.note(backlog.step(backlog.arrivals()))
    # The engine's process does the same.
    gc.freeze()
    gc.set_threshold(20_000)
    seconds = 0.0
    for _ in range(TIMED_STEPS):
        arrivals = backlog.arrivals()
        start = time.perf_counter() - work.seconds
        outputs, _activity = backlog.step(arrivals), engine.activity
        seconds += time.perf_counter() - work.seconds - start
        backlog.note(outputs)
    return 1000 * seconds / TIMED_STEPS


def measure(name: str, sequences: int) -> float:
    model = FULL.models[name]
    with pretending(model.spec.vocab_size) as work:
        engine = meta_engine(model.spec, EngineOptions(), StepLimits(sequences, 8192, 128))
        backlog = SteadyBacklog(engine, model.sampling, PROMPT_TOKENS, ANSWER_TOKENS)
        return host_milliseconds(engine, backlog, work)


def measure_in(checkout: Path, name: str, sequences: int) -> float:
    """Run this benchmark in a new process, on the engine of a checkout."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "benchmarks").symlink_to(Path(__file__).parents[1])
        Path(folder, "gpu_worker").symlink_to(checkout.resolve() / "gpu_worker")
        code = f"from {__spec__.name} import measure; print(measure({name!r}, {sequences}))"
        # Without -S, an editable install would import its own checkout's engine.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
        command = [sys.executable, "-S", "-c", code]
        return float(subprocess.check_output(command, cwd=folder, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="Another checkout, to time in turn")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = {"ms": Path(__file__).parents[2], "other_ms": arguments.against}
    for name in MODELS:
        for sequences in SEQUENCES:
            rounds = [
                {key: measure_in(path, name, sequences) for key, path in checkouts.items() if path}
                for _ in range(arguments.rounds)
            ]
            row = {key: round(statistics.median(r[key] for r in rounds), 2) for key in rounds[0]}
            if arguments.against:
                row["ratio"] = round(row["ms"] / row["other_ms"], 3)
            print(json.dumps({"model": name, "sequences": sequences} | row), flush=True)


if __name__ == "__main__":
    main()
