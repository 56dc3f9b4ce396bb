"""Dumps SQLite and PostgreSQL databases as plain SQL text, and restores them."""

import contextlib
import re
import sqlite3
import subprocess

import psycopg

from tests.support.servers import program

SQLITE = "sqlite:///"


def connect(url):
    if url.startswith(SQLITE):
        return contextlib.closing(sqlite3.connect(url.removeprefix(SQLITE), isolation_level=None))
    return psycopg.connect(url, autocommit=True)


def dump_database(url):
    return _dump_sqlite(url) if url.startswith(SQLITE) else _dump_postgresql(url)


def restore_database(url, sql):
    with connect(url) as connection:
        if url.startswith(SQLITE):
            connection.executescript(f"BEGIN; {sql} COMMIT; PRAGMA journal_mode = WAL;")
        else:
            connection.execute(sql)


def _dump_postgresql(url):
    command = [program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", url]
    lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
    # Drop comments, blank lines, SET statements (which depend on the server's version) and
    # backslash commands (which only psql understands).
    return "".join(line for line in lines if not re.match(r"--|SET |\\|$", line))


def _dump_sqlite(url):
    """Return the database as SQL, with floats written in full.

    sqlite3's `iterdump` may write a float with an exponent, and a replay could then not find and
    shift the timestamps in the dump.
    """
    statements = []
    with connect(url) as connection:
        schema = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY rowid"
        for kind, name, sql in connection.execute(schema).fetchall():
            statements.append(re.sub(r" +\n", "\n", sql))
            if kind == "table":
                for row in connection.execute(f"SELECT * FROM {name}"):
                    statements.append(
                        f"INSERT INTO {name} VALUES ({', '.join(map(_literal, row))})"
                    )
    return "".join(f"{statement};\n" for statement in statements)


def _literal(value):
    match value:
        case None:
            return "NULL"
        case bytes():
            return f"X'{value.hex()}'"
        case str():
            return "'" + value.replace("'", "''") + "'"
    return repr(value)
