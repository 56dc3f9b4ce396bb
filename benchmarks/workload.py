"""Reads benchmark workloads, which are OpenAI batch files. Run this module to print an example."""

import json
import random
from pathlib import Path
from typing import Any

Body = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 8}
WORDS = (
    "the mill wheel turns when water from the river runs down a narrow channel and falls on its "
    "blades so that grain is ground into flour by two heavy stones all through the night"
)


def read_bodies(file: Path) -> list[Body]:
    with file.open("rb") as lines:
        return [json.loads(line)["body"] for line in lines if line.strip()]


def figures(name: str, file: Path, seconds: float, output_tokens: int) -> Body:
    return {
        "benchmark": name,
        "workload": file.stem,
        "seconds": round(seconds, 2),
        "output_tokens_per_s": round(output_tokens / seconds, 1),
    }


def main() -> None:
    generator = random.Random(0)

    def length() -> int:
        return min(512, max(4, round(generator.lognormvariate(4.1, 0.8))))

    for number in range(96):
        text = " ".join(generator.choices(WORDS.split(), k=length()))
        body = {
            "model": MODEL,
            "messages": [{"role": "user", "content": text}],
            "max_tokens": length(),
            "temperature": 0,
            "ignore_eos": True,  # Fixed lengths make every engine do the same work.
        }
        line = {"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions"}
        print(json.dumps(line | {"body": body}))


if __name__ == "__main__":
    main()
