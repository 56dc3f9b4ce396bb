"""Times a workload on the bare engine, to show what the service around it costs.

Loading and one warm-up request are outside the clock; tokenising is inside it.
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.workload import WARM_UP, Body, figures, read_bodies
from gpu_worker.answer import Answer, LoadedModel
from gpu_worker.engine.engine import Engine
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.models.spec import read_spec
from gpu_worker.engine.options import EngineOptions
from gpu_worker.model_source import ModelSource
from gpu_worker.tokenizer import Tokenizer
from jobs.claims import Attempt, Claim
from jobs.job import DEFAULT_TENANT, Tier


def run(engine: Engine, model: LoadedModel, bodies: list[Body]) -> int:
    """Returns the number of tokens generated."""
    for number, body in enumerate(bodies):
        attempt = Attempt(str(number), 1)
        claim = Claim(attempt, DEFAULT_TENANT, "/v1/chat/completions", Tier.NORMAL, body)
        engine.add(Answer(claim, model).request)
    tokens = 0
    while engine.has_work:
        tokens += len(engine.step())
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    workload = parser.parse_args().workload
    bodies = read_bodies(workload)
    folder = ModelSource.parse(bodies[0]["model"]).fetch(check_config=read_spec)
    engine = load_engine(folder, EngineOptions())
    tokenizer = Tokenizer(folder, engine.scheduler.max_context)
    model = LoadedModel("", "", tokenizer, engine.scheduler.max_length)
    run(engine, model, [WARM_UP])
    start = time.perf_counter()
    tokens = run(engine, model, bodies)
    seconds = time.perf_counter() - start
    print(json.dumps(figures("engine", workload, seconds, tokens) | {"on": engine.describe()}))


if __name__ == "__main__":
    main()
