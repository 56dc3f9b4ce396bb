"""Tests that SQLite gives the space of deleted data back, also if an earlier release made it."""

import contextlib
import shutil
import sqlite3
import threading

import pytest
import sqlalchemy as sa

from jobs.db.database import Database
from jobs.db.tables.files import CHUNK_BYTES
from jobs.files.store import FileStore
from jobs.files.upload import erase_upload
from jobs.model.api_requests import UploadRequest
from jobs.model.errors import DatabaseUnavailable
from jobs.model.limits import Limits
from tests.support.small_disk import MB, small_disk

pytestmark = pytest.mark.stacks("embedded")


def store(database, chunks, byte=b"x"):
    upload = FileStore(database).begin_upload("default")
    for _ in range(chunks):
        upload.append(byte * CHUNK_BYTES)
    return upload.finish("in", UploadRequest(purpose="batch"), Limits(), None)


def size(database):
    return sum(path.stat().st_size for path in database.file.parent.iterdir())


def sizes_while_erasing(database, file):
    steps = (erase_upload(database, file.id), database.space.maintain())
    return [size(database) for each in steps for _ in each] + [size(database)]


@contextlib.contextmanager
def earlier_database(template, folder):
    path = shutil.copy(template, folder)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    with contextlib.closing(Database(f"sqlite:///{path}")) as database:
        yield database


def test_deleted_space_comes_back_and_deleting_takes_none(database):
    list(database.space.maintain())
    before = size(database)
    deleted, kept = store(database, 40), store(database, 2, b"k")
    peak = size(database)
    sizes = sizes_while_erasing(database, deleted)
    assert max(sizes) <= peak + 4 * MB
    assert sizes[-1] <= before + kept.size + MB
    assert b"".join(FileStore(database).content(kept, range(kept.size))) == b"k" * kept.size


def test_a_reader_with_a_snapshot_only_puts_off_the_shrinking(database):
    list(database.space.maintain())
    before = size(database)
    deleted, kept = store(database, 20), store(database, 20)
    peak = size(database)
    with contextlib.closing(sqlite3.connect(database.file)) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT count(*) FROM files").fetchall()
        assert max(sizes_while_erasing(database, deleted)) <= peak + 3 * MB
        assert backup.execute("SELECT count(*) FROM file_chunks").fetchall() == [(40,)]
    list(database.space.maintain())
    assert size(database) <= before + kept.size + MB


def test_an_error_while_shrinking_is_an_outage(database):
    def deny_shrinking(_, name, *__):
        return sqlite3.SQLITE_DENY if name == "incremental_vacuum" else sqlite3.SQLITE_OK

    list(erase_upload(database, store(database, 4).id))
    with database.read() as connection:
        engine = connection.engine
    sa.event.listen(engine, "checkout", lambda driver, *_: driver.set_authorizer(deny_shrinking))
    with pytest.raises(DatabaseUnavailable, match="not authorized"):
        list(database.space.maintain())


def test_an_earlier_database_is_rewritten_once_unless_it_is_large(migrated_sqlite, tmp_path):
    with earlier_database(migrated_sqlite, tmp_path) as database:
        database.space.enable_shrinking(max_bytes=1)
        assert sizes_while_erasing(database, store(database, 20))[-1] > 20 * MB
        database.space.enable_shrinking()
        before = size(database)
        assert database.file.stat().st_size < MB
        assert sizes_while_erasing(database, store(database, 20))[-1] <= before + MB


def test_without_room_an_earlier_database_reuses_its_free_pages(migrated_sqlite, caplog):
    with small_disk(60 * MB) as disk, earlier_database(migrated_sqlite, disk.path) as database:
        sizes_while_erasing(database, store(database, 30))
        disk.fill()
        database.space.enable_shrinking()
        assert "headrace migrate" in caplog.text
        store(database, 15)


def test_a_writer_waits_for_other_threads_only_until_its_deadline(database_url):
    errors = []

    def write():
        with pytest.raises(DatabaseUnavailable) as error, database.write():
            pass
        errors.append(error)

    with contextlib.closing(Database(database_url, timeout=0.05)) as database, database.write():
        (thread := threading.Thread(target=write)).start()
        thread.join(30)
        assert errors
