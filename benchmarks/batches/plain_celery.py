"""A baseline with the usual design: one Celery task per job, on the prefork pool."""

import os
import subprocess
import sys
import time

import celery
import redis

from benchmarks.workload import Body

QUEUE = "headrace.benchmark"
URL_VARIABLE = "BENCHMARK_BROKER_URL"

app = celery.Celery(broker=os.environ.get(URL_VARIABLE))
app.conf.update(task_default_queue=QUEUE, task_ignore_result=True)


def no_op() -> None:
    pass


app.task(name="no_op")(no_op)


def time_celery(broker_url: str, count: int) -> Body:
    """Queue `count` empty tasks, and time a worker from taking the first to taking the last."""
    app.conf.broker_url = broker_url
    app.control.purge()
    for _ in range(count):
        app.send_task("no_op", ignore_result=True)
    command = [sys.executable, "-m", "celery", "-q", "-A", __name__, "worker", "--pool", "prefork"]
    env = os.environ | {URL_VARIABLE: broker_url}
    with redis.Redis.from_url(broker_url) as broker, subprocess.Popen(command, env=env) as worker:
        try:
            while broker.llen(QUEUE) == count and worker.poll() is None:
                time.sleep(0.005)
            start = time.perf_counter()
            while broker.llen(QUEUE):
                if worker.poll() is not None:
                    raise RuntimeError("The Celery worker has ended")
                time.sleep(0.05)
            return {"celery_prefork_per_s": round(count / (time.perf_counter() - start))}
        finally:
            worker.terminate()
