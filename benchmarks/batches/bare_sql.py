"""A baseline: how fast PostgreSQL alone inserts, claims and finishes rows the size of a job."""

import time
from itertools import islice

import psycopg

from benchmarks.batches.round_trip import lines
from benchmarks.workload import Body

ROWS_PER_CLAIM = 64
RESULT = "x" * 400
CLAIM = """
    UPDATE jobs SET status = 'running'
    WHERE id = ANY (ARRAY (
        SELECT id FROM jobs WHERE status = 'queued' ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED))
    RETURNING id, body"""
FINISH = """
    UPDATE jobs SET status = 'done', result = given.result
    FROM unnest(%s::bigint[], %s::text[]) AS given (id, result)
    WHERE jobs.id = given.id AND status = 'running'"""


def time_bare_sql(url: str, count: int) -> Body:
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(
            "CREATE TABLE jobs (id bigint PRIMARY KEY, status text, result text, body text)"
        )
        start = time.perf_counter()
        with connection.cursor().copy("COPY jobs (id, status, body) FROM STDIN") as copy:
            numbered = enumerate(lines(count))
            while block := b"".join(b"%d\tqueued\t%b" % row for row in islice(numbered, 1000)):
                copy.write(block)
        copy_seconds = time.perf_counter() - start

        connection.execute("CREATE INDEX ON jobs (id) WHERE status = 'queued'; ANALYZE jobs")
        start = time.perf_counter()
        while claimed := connection.execute(CLAIM, [ROWS_PER_CLAIM]).fetchall():
            connection.execute(FINISH, [[row[0] for row in claimed], [RESULT] * len(claimed)])
        move_seconds = time.perf_counter() - start
    return {"copy_per_s": round(count / copy_seconds), "moves_per_s": round(count / move_seconds)}
