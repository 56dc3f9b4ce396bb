"""The `headrace` command. It appends a line to the file $TRACE for each step of its engine.

With $WITHOUT_PREFIXES it gives no job a prefix key, so all run in the order of their arrival.
"""

import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gpu_worker.engine_process import Report
from gpu_worker.workload import Workload
from headrace.cli import main
from jobs.job import Tier
from jobs.policies import estimate


def traced(workload: Workload, report: Report, apply: Any = Workload.apply) -> None:
    urgent, by_tenant = [], Counter[str]()
    for output in report.outputs:
        if answer := workload._owners.get(output.request_id):
            prompt = 0 if answer.num_new_tokens else len(answer.requests[0].prompt)
            by_tenant[answer.requests[0].cache_salt] += prompt + 1
            if prompt and answer.tier == Tier.HIGH:
                urgent.append(answer.attempt.job_id)
    tokens, running = report.activity.tokens, report.activity.running.total()
    step = [time.time(), report.seconds, tokens, running, urgent, by_tenant]
    with Path(os.environ["TRACE"]).open("a") as trace:
        trace.write(f"{json.dumps(step)}\n")
    apply(workload, report)


if __name__ == "__main__":
    setattr(Workload, "apply", traced)  # noqa: B010
    if os.environ.get("WITHOUT_PREFIXES"):
        estimate.LEVELS.clear()
    main()
