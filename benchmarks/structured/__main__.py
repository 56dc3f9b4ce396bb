"""Samples ten answers for each of twenty schemas through `headrace serve`, and validates them.

The benchmark then compares throughput with the same prompts and answer lengths but no schema.
Tokens that a schema forces (the only valid continuation) are cheap, which hides the cost of
constrained decoding. So a schema for one long free-form string is timed too. Options are passed to
`headrace serve`.
"""

import argparse
import json
import statistics
import time
from collections import Counter

import httpx
from pydantic import ValidationError

from benchmarks.service import results, run, serving
from benchmarks.structured.schemas import SCHEMAS
from benchmarks.workload import MODEL, Body

SAMPLES, MAX_TOKENS, ROUNDS = 10, 256, 3
ENDLESS_STRING = {"type": "string", "minLength": 100_000}


def with_schema(body: Body, schema: Body) -> Body:
    return body | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tokens_per_second(client: httpx.Client, bodies: list[Body]) -> float:
    start = time.perf_counter()
    tokens = run(client, bodies)
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    arguments, options = parser.parse_known_args()
    kinds = [kind for kind in SCHEMAS for _ in range(SAMPLES)]
    plain: list[Body] = [
        {"messages": [{"role": "user", "content": f"{kind.__doc__} Answer in JSON."}]}
        | {"seed": seed, "temperature": 1, "max_tokens": MAX_TOKENS}
        for seed, kind in enumerate(kinds)
    ]
    constrained = [
        with_schema(b, kind.model_json_schema()) for b, kind in zip(plain, kinds, strict=True)
    ]
    with serving(["--model", arguments.model, *options]) as client:
        unended, invalid = Counter[str](), []
        for kind, body, result in zip(kinds, plain, results(client, constrained), strict=True):
            # The plain request is timed later, with an answer as long as the constrained one.
            body |= {"max_tokens": result["usage"]["completion_tokens"], "ignore_eos": True}
            (choice,) = result["choices"]
            if choice["finish_reason"] != "stop":
                unended[kind.__name__] += 1
                continue
            try:
                kind.model_validate_json(choice["message"]["content"])
            except ValidationError:
                invalid.append(choice["message"]["content"])
        ended = len(kinds) - unended.total()
        print(json.dumps({"ended": ended, "unended": unended, "invalid": invalid}), flush=True)

        variants = {"plain": plain, "schemas": constrained}
        variants["nothing_forced"] = [with_schema(body, ENDLESS_STRING) for body in plain]
        rounds = [
            [tokens_per_second(client, variant) for variant in variants.values()]
            for _ in range(ROUNDS)
        ]
    medians = (round(statistics.median(rates)) for rates in zip(*rounds, strict=True))
    print(json.dumps({"tokens_a_second": dict(zip(variants, medians, strict=True))}))


if __name__ == "__main__":
    main()
