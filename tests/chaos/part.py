"""The `headrace` command, with each result stamped by the attempt that made it.

WITHOUT=fencing or WITHOUT=repair takes that safeguard out, to show that the checker notices.
"""

import os

from gpu_worker.answers.generation import Generation
from gpu_worker.workload import Workload
from headrace.cli import main
from jobs.claims import Claims
from jobs.dispatch.dispatcher import Dispatcher
from jobs.ending import LockedJob, locking
from jobs.tables import RUNNING, jobs


def stamped(answer, *arguments, response=Generation.response):
    return response(answer, *arguments) | {"attempt": answer.attempt.number}


def no_fence(_, connection, attempts):
    """Any attempt may change a running job, whoever holds it."""
    by_id = {attempt.job_id: attempt for attempt in attempts}
    rows = connection.execute(locking(RUNNING & jobs.c.id.in_(by_id)))
    return {by_id[row.id]: LockedJob(*row) for row in rows}


if __name__ == "__main__":
    Generation.response = stamped
    match os.environ.get("WITHOUT"):
        case "fencing":
            Claims._fence, Workload.drop = no_fence, lambda *_: None
        case "repair":
            Dispatcher.repair = lambda _: None
    main()
