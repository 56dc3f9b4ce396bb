"""Times shuffled work for three models under `--max-loaded 1`, against three separate runs.

Each time runs from the start of the command to its last result, so it includes every load. The work
is a file for `headrace run` or, with `--jobs`, single jobs that are sent to `headrace serve`.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.memory import pss_mib
from benchmarks.service import connect, free_port, run
from benchmarks.workload import Body

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)
WORDS = "river mill stone wheel water valley bridge meadow winter harvest market village".split()  # noqa: SIM905
SAMPLE_SECONDS = 0.5


def shuffled_bodies(count: int) -> list[Body]:
    chance, bodies = random.Random(0), list[Body]()
    for number in range(count):
        prompt = f"Write about {' '.join(chance.choices(WORDS, k=chance.randint(5, 30)))}."
        body = {"model": MODELS[number % len(MODELS)], "max_tokens": chance.randint(8, 32)}
        messages = [{"role": "user", "content": prompt}]
        bodies.append(body | {"messages": messages, "temperature": 0, "ignore_eos": True})
    chance.shuffle(bodies)
    return bodies


def measure(bodies: list[Body], options: list[str], *, as_jobs: bool) -> dict[str, float]:
    """Return the seconds, the peak memory of all the command's processes, and its loads."""
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
        port, file = free_port(), Path(name, "in.jsonl")
        lines = (json.dumps({"custom_id": n, "body": body}) for n, body in enumerate(bodies))
        file.write_text("\n".join(lines))
        command = [sys.executable, "-m", "headrace"]
        if as_jobs:
            command += ["serve", "--port", str(port), "--data-dir", name]
        else:
            command += ["run", str(file), "--output", f"{name}/out.jsonl"]
        command += [f"--model={model}" for model in sorted({body["model"] for body in bodies})]
        start, peaks = time.perf_counter(), [0]
        with subprocess.Popen([*command, *options], stderr=log) as process:
            threading.Thread(target=_sample_memory, args=(process, peaks), daemon=True).start()
            try:
                if as_jobs:
                    with connect(port, process, "/healthz") as client:
                        run(client, bodies)
                elif process.wait():
                    sys.exit(Path(log.name).read_text())
                seconds = time.perf_counter() - start
            finally:
                process.terminate()
        loads = Path(log.name).read_text().count(" Serving ")
    return {"seconds": round(seconds, 1), "peak_mib": max(peaks), "loads": loads}


def _sample_memory(process: subprocess.Popen[bytes], samples: list[int]) -> None:
    while process.poll() is None:
        try:
            samples.append(pss_mib(process.pid))
        except psutil.NoSuchProcess:
            continue  # An engine has just been unloaded.
        time.sleep(SAMPLE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--jobs", action="store_true")
    arguments, options = parser.parse_known_args()
    bodies, separate = shuffled_bodies(arguments.count), []
    for model in MODELS:
        own = [body for body in bodies if body["model"] == model]
        separate.append(measure(own, options, as_jobs=arguments.jobs))
        print(json.dumps({"model": model} | separate[-1]), flush=True)
    mixed = measure(bodies, ["--max-loaded", "1", *options], as_jobs=arguments.jobs)
    ratios = {
        "time_ratio": round(mixed["seconds"] / sum(each["seconds"] for each in separate), 3),
        "memory_ratio": round(mixed["peak_mib"] / max(each["peak_mib"] for each in separate), 3),
    }
    print(json.dumps({"model": "all three"} | mixed | ratios))


if __name__ == "__main__":
    main()
