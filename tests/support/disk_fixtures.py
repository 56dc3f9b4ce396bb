"""Fixtures that put a test's database on a small disk. A test module opts in by naming them."""

import shutil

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
    server.create_tablespace("small", disk)
    url = server.new_database(f"{template} TABLESPACE small")
    yield url
    disk.release()
    server.drop_database(url)
    server.execute("DROP TABLESPACE small")
