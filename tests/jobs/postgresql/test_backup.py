"""`pg_dump` can run while the service works."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import migrations
from tests.support.postgresql import (
    open_snapshot,
    opened,
    rows,
)
from tests.support.servers import program

pytestmark = pytest.mark.stacks("redis")


def test_a_backup_during_a_drain_is_whole_and_disturbs_nothing(
    queue, database_url, new_postgresql_database, tmp_path
):
    dump, worker, dumped = tmp_path / "dump", queue.add_worker(), threading.Event()
    job_ids = [queue.submit() for _ in range(10)]

    def keep_draining():
        while not dumped.is_set():
            job_ids.append(queue.submit())
            queue.drain(worker, limit=1)

    with open_snapshot(database_url), ThreadPoolExecutor(1) as thread:
        draining = thread.submit(keep_draining)
        status = subprocess.call([program("pg_dump"), "-Fc", "-f", dump, database_url])
        dumped.set()
        draining.result()
        queue.drain(worker)
    assert status == 0
    assert {(queue.job(i).status, queue.job(i).attempts) for i in job_ids} == {("completed", 1)}

    restored_url = new_postgresql_database()
    subprocess.run([program("pg_restore"), "-d", restored_url, dump], check=True)
    with opened(restored_url) as restored:
        migrations.require_current(restored)
    assert {(job_id,) for job_id in job_ids[:10]} <= set(rows(restored_url, "SELECT id FROM jobs"))
