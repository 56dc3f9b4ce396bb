"""Times answers that copy from their prompt, with and without speculative decoding.

The requests run one at a time, are greedy, and may stop at an end token. The benchmark fails if
speculative decoding changes any token.
"""

import argparse
import inspect
import json
import shutil
import statistics
import sys
import textwrap
from dataclasses import replace

from benchmarks.engine import ENGINE_OPTIONS, BareEngine, parse_engine_options
from benchmarks.workload import MODEL, WARM_UP

TASKS = [
    ("Remove the comments from this function.", inspect.getsource(shutil.copyfileobj)),
    ("Rename the argument `text` to `string` in this function.", inspect.getsource(textwrap.fill)),
    ("Correct the spelling in this text.", inspect.getdoc(textwrap.dedent)),
    ("Repeat this text exactly.", inspect.getdoc(statistics.median_low)),
    ("Rewrite this text with British spelling.", inspect.getdoc(shutil.copymode)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[ENGINE_OPTIONS])
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    options = parse_engine_options(arguments)
    speculative = BareEngine(arguments.model, options)
    plain = BareEngine(arguments.model, replace(options, prompt_lookup=False, draft_model=None))
    for bench in (plain, speculative):
        bench.run([WARM_UP])

    total_without = total_with = 0.0
    for task, text in TASKS:
        body = {"messages": [{"role": "user", "content": f"{task}\n\n{text}"}], "temperature": 0}
        without, (expected,) = plain.run([body | {"max_tokens": 600}])
        seconds, (tokens,) = speculative.run([body | {"max_tokens": 600}])
        if tokens != expected:
            sys.exit(f"Speculative decoding changed the answer to: {task}")
        # Leave an answer that reaches max_tokens out of the totals. It is probably repeating
        # itself, which would exaggerate the speed-up.
        if stopped := tokens[-1] in plain.tokenizer.end_tokens:
            total_without, total_with = total_without + without, total_with + seconds
        result = {"tokens": len(tokens), "stopped": stopped, "gain": round(without / seconds, 2)}
        print(json.dumps({"task": task} | result), flush=True)
    print(json.dumps({"gain_over_those_that_stopped": round(total_without / total_with, 2)}))


if __name__ == "__main__":
    main()
