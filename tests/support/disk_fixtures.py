"""Fixtures that put a test's database on a small disk. A test module opts in by naming them."""

import shutil

import psycopg
import pytest

from jobs.db import postgresql_space
from tests.support.small_disk import MB, small_disk


@pytest.fixture
def disk(request):
    with small_disk(getattr(request, "param", 80 * MB)) as disk:
        yield disk


@pytest.fixture
def database_url(request, stack, disk, monkeypatch):
    if stack == "embedded":
        yield f"sqlite:///{shutil.copy(request.getfixturevalue('migrated_sqlite'), disk.path)}"
        return
    monkeypatch.setattr(postgresql_space, "RECHECK_SECONDS", 0)
    server, template = map(request.getfixturevalue, ("postgresql", "migrated_postgresql"))
    (folder := disk.path / "tablespace").mkdir()
    if server.user:
        shutil.chown(folder, server.user)
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute(f"CREATE TABLESPACE small LOCATION '{folder}'")
        url = server.new_database(f"{template} TABLESPACE small")
        yield url
        disk.release()
        server.drop_database(url)
        connection.execute("DROP TABLESPACE small")
