"""Runs one job scheduling scenario, which takes up to ten minutes, and prints its figures.

The benchmark creates and drops its own databases. Nothing else may be using the broker.
"""

import argparse
import json
from pathlib import Path

from benchmarks.scheduling import overload, prefixes, rounds, tenants, urgent
from benchmarks.workload import read_bodies

WORKLOAD_SCENARIOS = {"urgent": urgent, "tenants": tenants, "overload": overload}
CLUSTER_SCENARIOS = {"prefixes": prefixes, "rounds": rounds}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    scenarios = parser.add_subparsers(dest="scenario", required=True)
    for name, module in WORKLOAD_SCENARIOS.items():
        scenarios.add_parser(name, help=module.__doc__).add_argument("workload", type=Path)
    for name, module in CLUSTER_SCENARIOS.items():
        scenario = scenarios.add_parser(name, help=module.__doc__)
        scenario.add_argument("--database-url", required=True, help="postgresql://…")
        scenario.add_argument("--broker-url", required=True, help="redis://…")
    arguments = parser.parse_args()
    if arguments.scenario in WORKLOAD_SCENARIOS:
        figures = WORKLOAD_SCENARIOS[arguments.scenario].measure(read_bodies(arguments.workload))
    else:
        figures = CLUSTER_SCENARIOS[arguments.scenario].measure(
            arguments.database_url, arguments.broker_url
        )
    print(json.dumps({"scenario": arguments.scenario, **figures}))


if __name__ == "__main__":
    main()
