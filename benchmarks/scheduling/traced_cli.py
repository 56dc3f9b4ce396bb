"""The `headrace` command, patched to append a line to the file $TRACE for each engine step.

If $WITHOUT_PREFIXES is set, jobs are not grouped by prompt prefix, and run in order of arrival.
"""

import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gpu_worker.runtime.engine_process import StepReport
from gpu_worker.runtime.local import LocalRuntime
from headrace.cli import main
from jobs.model import estimate
from jobs.model.job import Tier


def traced(
    runtime: LocalRuntime, report: StepReport, apply: Any = LocalRuntime._apply_step
) -> None:
    urgent, by_tenant = [], Counter[str]()
    for output in report.outputs:
        if answer := runtime._answer_by_request.get(output.request_id):
            prompt = 0 if answer.num_new_tokens else len(answer.requests[0].prompt)
            by_tenant[answer.requests[0].cache_salt] += prompt + 1
            if prompt and answer.tier == Tier.HIGH:
                urgent.append(answer.attempt.job_id)
    tokens, running = report.activity.tokens, report.activity.running.total()
    step = [time.time(), report.seconds, tokens, running, urgent, by_tenant]
    with Path(os.environ["TRACE"]).open("a") as trace:
        trace.write(f"{json.dumps(step)}\n")
    apply(runtime, report)


if __name__ == "__main__":
    setattr(LocalRuntime, "_apply_step", traced)  # noqa: B010
    if os.environ.get("WITHOUT_PREFIXES"):
        estimate.PREFIX_LENGTHS.clear()
    main()
