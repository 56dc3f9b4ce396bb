"""The chaos test: runs the service under faults, and checks that no job is lost or corrupted.

It then removes one safeguard at a time, to show that the checks can fail.
"""

import argparse
import json
import signal
import sys
import time
from collections import Counter
from random import Random

from tests.chaos.deployment import STACKS
from tests.chaos.faults import KINDS, schedule
from tests.chaos.trial import run_trial

# For each safeguard that a trial can remove, this gives the faults to inflict and the problem that
# the checker must then report.
SABOTAGE = {
    "fencing": (["supersede worker"] * 6, "from a stale attempt"),
    "repair": (["kill worker", "flush broker"], "stuck"),
}


def report(stack, faults, seed, **options):
    """Run a trial and print its line. Return its figures, and the problems that it found."""
    start = time.monotonic()
    checker = run_trial(stack, faults, seed, **options)
    seconds = round(time.monotonic() - start)
    figures = {"faults": checker.faults.total(), **checker.counts, "seconds": seconds}
    details = {"kinds": dict(sorted(checker.faults.items())), "retries": checker.retries}
    problems = {problem: len(found) for problem, found in checker.problems.items()}
    line = {"stack": stack, "seed": seed, **options, **figures, **details, "problems": problems}
    print(json.dumps(line), flush=True)
    return figures, checker.problems


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--stacks", nargs="*", choices=STACKS, default=STACKS)
    parser.add_argument("--without", nargs="*", choices=SABOTAGE, default=SABOTAGE)
    every_kind = sorted(set().union(*KINDS.values()))
    parser.add_argument(
        "--kinds", nargs="+", choices=every_kind, default=every_kind, metavar="'kill worker'"
    )
    parser.add_argument("--rounds", type=int, default=6, help="How often each kind of fault comes")
    parser.add_argument("--jobs-per-fault", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main():
    arguments, failures, total, problem_counts = parse_arguments(), [], Counter(), Counter()
    # SIGTERM acts like Ctrl-C, so that the servers are stopped and the disks are unmounted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    seed, jobs_per_fault = arguments.seed, arguments.jobs_per_fault
    for stack in arguments.stacks:
        kinds = [kind for kind in KINDS[stack] if kind in arguments.kinds]
        if faults := schedule(kinds, arguments.rounds, Random(f"{stack} {seed}")):
            figures, problems = report(stack, faults, seed, jobs_per_fault=jobs_per_fault)
            total.update(figures)
            for problem, found in problems.items():
                problem_counts[problem] += len(found)
                failures += [f"{stack}, {problem}: {subject}" for subject in found[:3]]
    for safeguard in arguments.without:
        faults, expected = SABOTAGE[safeguard]
        _, problems = report("redis", faults, seed, without=safeguard, patience=20)
        if expected not in problems:
            failures.append(f"The checker did not notice that {safeguard} was removed")
    # The total leaves out the trials without a safeguard.
    print(json.dumps({"stack": "total", **total, "problems": problem_counts}))
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
