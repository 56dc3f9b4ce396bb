"""The `headrace` command, with each result stamped by the attempt that made it.

WITHOUT=fencing or WITHOUT=repair takes that safeguard out, to show that the checker notices.
"""

import os

from gpu_worker.answer import Answer
from gpu_worker.workload import Workload
from headrace.cli import main
from jobs.claims import Claims
from jobs.dispatcher import Dispatcher
from jobs.tables import jobs


def stamped(answer, *arguments, response=Answer._response):
    return response(answer, *arguments) | {"attempt": answer.attempt.number}


def finish_unfenced(claims, outcomes, finish=Claims.finish):
    finish(claims, outcomes)
    with claims._database.write() as connection:
        for outcome in outcomes:
            update = jobs.update().filter_by(id=outcome.attempt.job_id, batch_id=None)
            connection.execute(update.values(result=outcome.result))


if __name__ == "__main__":
    Answer._response = stamped
    match os.environ.get("WITHOUT"):
        case "fencing":
            Claims.finish, Workload.drop = finish_unfenced, lambda *_: None
        case "repair":
            Dispatcher.repair = lambda _: None
    main()
