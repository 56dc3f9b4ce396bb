"""Times a workload on the engine alone, with no API or queue, as a baseline for their overhead.

The time includes tokenising, and excludes loading the model and one warm-up request.
"""

import argparse
import json
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import get_args

from benchmarks.workload import WARM_UP, Body, figures, read_bodies
from gpu_worker.engine.config.reader import read_spec
from gpu_worker.engine.loading import load_engine
from gpu_worker.engine.options import DtypeName, EngineOptions, Quantization
from gpu_worker.engine.request import Request
from gpu_worker.runtime.model_source import ModelSource
from gpu_worker.text import begin_answer
from gpu_worker.text.loaded_model import LoadedModel
from gpu_worker.text.tokenizer import Tokenizer
from jobs.model.attempt import Attempt, Claim
from jobs.model.job import DEFAULT_TENANT, Tier

ENGINE_OPTIONS = argparse.ArgumentParser(add_help=False)
ENGINE_OPTIONS.add_argument("--dtype", choices=get_args(DtypeName), default="auto")
ENGINE_OPTIONS.add_argument("--quantize", choices=get_args(Quantization), default="none")
ENGINE_OPTIONS.add_argument("--prompt-lookup", action=argparse.BooleanOptionalAction)
ENGINE_OPTIONS.add_argument("--draft-model")


def parse_engine_options(arguments: argparse.Namespace) -> EngineOptions:
    names = vars(ENGINE_OPTIONS.parse_args([]))
    return replace(EngineOptions(), **{name: getattr(arguments, name) for name in names})


def serve_arguments(options: EngineOptions) -> list[str]:
    lookup = {None: [], True: ["--prompt-lookup"], False: ["--no-prompt-lookup"]}
    draft = ["--draft-model", options.draft_model] if options.draft_model else []
    precision = ["--dtype", options.dtype, "--quantize", options.quantize]
    return precision + lookup[options.prompt_lookup] + draft


class BareEngine:
    """An engine and its tokenizer, called directly with no queue or API in front."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        folder = ModelSource.parse(model).fetch(read_spec)
        draft = options.draft_model
        draft_folder = ModelSource.parse(draft).fetch(read_spec) if draft else None
        self.engine = load_engine(folder, options, draft_folder)
        self.tokenizer = Tokenizer(folder, self.engine.scheduler.max_context)

    def requests(self, bodies: list[Body]) -> list[Request]:
        model = LoadedModel("", "", self.tokenizer, self.engine.scheduler.max_length)
        claims = (
            Claim(Attempt(str(n), 1), DEFAULT_TENANT, "/v1/chat/completions", Tier.NORMAL, body)
            for n, body in enumerate(bodies)
        )
        return [request for claim in claims for request in begin_answer(claim, model).requests]

    def run(self, bodies: list[Body]) -> tuple[float, list[list[int]]]:
        """Run the requests, and return the elapsed seconds and each answer's tokens."""
        start, answers = time.perf_counter(), defaultdict(list)
        for request in (requests := self.requests(bodies)):
            self.engine.add(request)
        while self.engine.has_work:
            for output in self.engine.step():
                answers[output.request_id].append(output.token)
        return time.perf_counter() - start, [answers[request.id] for request in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[ENGINE_OPTIONS])
    parser.add_argument("workload", type=Path)
    arguments = parser.parse_args()
    bodies = read_bodies(arguments.workload)
    bench = BareEngine(bodies[0]["model"], parse_engine_options(arguments))
    bench.run([WARM_UP])
    seconds, answers = bench.run(bodies)
    result = figures("engine", arguments.workload, seconds, sum(map(len, answers)))
    print(json.dumps(result | {"on": bench.engine.describe()}))


if __name__ == "__main__":
    main()
