"""Runs each set-up under faults, and then shows that the checker fails without the safeguards."""

import argparse
import json
import sys
import time
from random import Random

from tests.chaos.deployment import SETUPS
from tests.chaos.faults import CLUSTER, EMBEDDED, schedule
from tests.chaos.trial import run_trial

# Without each safeguard, these faults must bring about this problem.
SABOTAGE = {
    "fencing": (["freeze worker"] * 12, "from a stale attempt"),
    "repair": (["kill worker", "flush broker"], "stuck"),
}


def report(setup, faults, seed, **options):
    start = time.monotonic()
    checker = run_trial(setup, faults, seed, **options)
    problems = {problem: len(found) for problem, found in checker.problems.items()}
    figures = {"faults": len(faults), **checker.counts, "seconds": round(time.monotonic() - start)}
    print(json.dumps({"setup": setup, **options, **figures, "problems": problems}), flush=True)
    return checker.problems


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=SETUPS)
    parser.add_argument("--without", nargs="*", choices=SABOTAGE, default=SABOTAGE)
    parser.add_argument("--rounds", type=int, default=6, help="How often each kind of fault comes")
    parser.add_argument("--seed", type=int, default=0)
    arguments, failures = parser.parse_args(), []
    for setup in arguments.setups:
        kinds = EMBEDDED if setup == "embedded" else CLUSTER
        faults = schedule(kinds, arguments.rounds, Random(f"{setup} {arguments.seed}"))
        for problem, found in report(setup, faults, arguments.seed).items():
            failures += [f"{setup}, {problem}: {subject}" for subject in found[:3]]
    for safeguard in arguments.without:
        faults, expected = SABOTAGE[safeguard]
        if expected not in report("redis", faults, arguments.seed, without=safeguard, patience=20):
            failures.append(f"The checker did not miss {safeguard}")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
