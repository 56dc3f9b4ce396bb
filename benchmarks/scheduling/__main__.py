"""Runs a scenario of the scheduler, for up to ten minutes, and prints its figures.

It makes and drops databases of its own. Nothing else may be using the broker.
"""

import argparse
import json
from pathlib import Path

from benchmarks.scheduling import overload, prefixes, rounds, tenants, urgent
from benchmarks.workload import read_bodies

ON_A_WORKLOAD = {"urgent": urgent, "tenants": tenants, "overload": overload}
ON_SERVERS = {"prefixes": prefixes, "rounds": rounds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    scenarios = parser.add_subparsers(dest="scenario", required=True)
    for name, module in ON_A_WORKLOAD.items():
        scenarios.add_parser(name, help=module.__doc__).add_argument("workload", type=Path)
    for name, module in ON_SERVERS.items():
        scenario = scenarios.add_parser(name, help=module.__doc__)
        scenario.add_argument("--database-url", required=True, help="postgresql://…")
        scenario.add_argument("--broker-url", required=True, help="redis://…")
    given = parser.parse_args()
    if given.scenario in ON_A_WORKLOAD:
        figures = ON_A_WORKLOAD[given.scenario].measure(read_bodies(given.workload))
    else:
        figures = ON_SERVERS[given.scenario].measure(given.database_url, given.broker_url)
    print(json.dumps({"scenario": given.scenario, **figures}))


if __name__ == "__main__":
    main()
