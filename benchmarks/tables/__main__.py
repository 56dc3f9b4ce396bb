"""Times `headrace map`: on a large table, against `headrace run`, and against its own estimate.

Each time is that of a whole command, from its start to its exit. FILE is a batch file of chats,
whose system and user messages become a table's two columns.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from benchmarks.workload import MODEL, Body, read_bodies
from headrace.map.options import TaskOptions
from headrace.options import DEFAULT_EMBEDDER

NO_OP = "benchmarks.tables.no_op_cli"
LABELS = {
    "distinct first tokens": "billing,technical,sales,other",
    "shared first tokens": "very good,very bad,quite good,quite bad,neutral",
}
SCHEMA = {
    "properties": {"topic": {"type": "string", "maxLength": 60}, "is_code": {"type": "boolean"}},
    "required": ["topic", "is_code"],
}


class CommandRun(NamedTuple):
    seconds: float
    peak_mib: int
    printed: str


def headrace(*arguments: object, module: str = "headrace") -> CommandRun:
    start, command = time.perf_counter(), [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        ended = CommandRun(time.perf_counter() - start, usage.ru_maxrss // 1024, log.read())
    if process.returncode not in (0, 1):
        sys.exit(ended.printed)
    # A run with failed rows keeps its answers, which the next run must not reuse.
    for state in Path().glob("*.headrace/prompts.db"):
        state.unlink()
    return ended


def report(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)


def write_table(rows: Iterable[dict[str, str]]) -> None:
    with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["rubric", "text"])
        writer.writeheader()
        writer.writerows(rows)


def passages(median_words: int, most_words: int) -> Iterator[dict[str, str]]:
    """Yield different excerpts of Python's built-in manual, whose lengths vary widely."""
    generator, words = random.Random(0), " ".join(topics.values()).split()
    for number in range(sys.maxsize):
        length = min(most_words, round(median_words * generator.lognormvariate(0, 0.8)) + 1)
        start = generator.randrange(len(words) - length)
        yield {"rubric": "", "text": f"{' '.join(words[start : start + length])} ({number})"}


def rows_of(bodies: list[Body]) -> list[dict[str, str]]:
    texts = ({m["role"]: m["content"] for m in body["messages"]} for body in bodies)
    return [{"rubric": each.get("system", ""), "text": each["user"]} for each in texts]


def as_arguments(asked: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in asked.items() if value]


def compare(
    name: str,
    rows: list[dict[str, str]],
    asked: dict[str, Any],
    pairs: int,
    module: str = "headrace",
) -> None:
    """Time `map` against `run` on the same requests, except that `run` generates its labels."""
    asked |= {"prompt": "{text}", "system": "{rubric}" if rows[0]["rubric"] else None}
    write_table(rows)
    task = TaskOptions(**asked).task()
    with Path("in.jsonl").open("w") as file:
        for number, row in enumerate(rows):
            (body := task.body([row])).pop("choice_probabilities", None)
            print(json.dumps({"custom_id": number, "body": body}), file=file)
    commands = {
        "map": ["map", "in.csv", "--output=out.csv", *as_arguments(asked)],
        "run": ["run", "in.jsonl", "--output=out.jsonl"],
    }
    seconds: dict[str, list[float]] = {"map": [], "run": []}
    for pair in range(pairs):
        for command in sorted(commands, reverse=bool(pair % 2)):
            ended = headrace(*commands[command], "--model", MODEL, module=module)
            seconds[command].append(round(ended.seconds, 2))
    ratios = (ours / theirs for ours, theirs in zip(*seconds.values(), strict=True))
    report(case=name, **seconds, median_ratio=round(statistics.median(ratios), 3))


def scale(sizes: list[int], output: str) -> None:
    for size in sizes:
        write_table(islice(passages(20, 200), size))
        ended = headrace(
            "map", "in.csv", "--prompt=Sum up: {text}", "--output", output, module=NO_OP
        )
        if f"{size:,} of {size:,} rows succeeded" not in ended.printed:
            sys.exit(ended.printed)
        per_row = round(ended.seconds / size * 1e6)
        report(rows=size, seconds=round(ended.seconds), us_per_row=per_row, mib=ended.peak_mib)


def estimates(rubric_rows: list[dict[str, str]], repeats: int) -> None:
    Path("schema.json").write_text(json.dumps(SCHEMA))
    chat = ["--model", MODEL, "--prompt"]
    cases = {
        "labels": (rubric_rows, [*chat, "{text}", "--system={rubric}", "--choices=yes,no,maybe"]),
        "free text": (
            islice(passages(30, 300), 1000),
            [*chat, "Sum up: {text}", "--max-tokens=96"],
        ),
        "records": (islice(passages(40, 400), 1500), [*chat, "{text}", "--schema=schema.json"]),
        "vectors": (
            islice(passages(40, 150), 10_000),
            ["--model", DEFAULT_EMBEDDER, "--embed={text}"],
        ),
    }
    for name, (rows, options) in cases.items():
        write_table(rows)
        tried = [headrace("map", "in.csv", *options, "--estimate") for _ in range(repeats)]
        whole = headrace("map", "in.csv", *options, "--output=out.parquet")
        times = (re.findall(r"Time: +(\d+):(\d+):(\d+)", each.printed)[0] for each in tried)
        estimated = [3600 * int(h) + 60 * int(m) + int(s) for h, m, s in times]
        report(
            case=name,
            sample=re.findall("Estimate for (.*):", tried[0].printed)[0],
            estimating_seconds=[round(each.seconds) for each in tried],
            estimated_seconds=estimated,
            seconds=round(whole.seconds),
            estimated_tokens=[re.findall("Tokens: +(.*)", each.printed)[0] for each in tried],
            tokens=re.findall("; ([^;]* out);", whole.printed)[0],
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("scenario", choices=["scale", "overhead", "labels", "estimate"])
    parser.add_argument("file", nargs="?", type=Path, metavar="FILE")
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--output", default="out.parquet", help="Its extension chooses the format.")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if (given.scenario == "scale") == bool(given.file):
        parser.error("every scenario but scale takes a FILE")
    rows = rows_of(read_bodies(given.file)) if given.file else []
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        match given.scenario:
            case "scale":
                scale(given.rows, given.output)
            case "overhead":
                compare("free text", rows, {"max_tokens": 96}, given.repeats)
                compare("no-op", list(islice(passages(20, 200), 50_000)), {}, given.repeats, NO_OP)
            case "labels":
                for name, choices in LABELS.items():
                    compare(name, rows, {"choices": choices}, given.repeats)
            case "estimate":
                estimates(rows, given.repeats)


if __name__ == "__main__":
    main()
