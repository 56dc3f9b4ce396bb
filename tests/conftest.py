import contextlib
import gc
import os
import shutil
import threading

import pytest
import torch
from hypothesis import settings

import migrations
from jobs.db.database import Database
from tests.support.commands import Command
from tests.support.queue import ManualQueue
from tests.support.receiver import Receiver
from tests.support.servers import PostgreSQL, RabbitMQ, Redis

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Collecting garbage less often saves a sixth of the time that imports take.
gc.set_threshold(200_000)

# Tests run in parallel, and OpenMP threads that compete for cores are many times slower than one.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel's module is imported.


def pytest_addoption(parser):
    parser.addoption("--fuzz-examples", type=int, default=15, help="Fuzzed requests for each route")


def pytest_generate_tests(metafunc):
    """Choose the stacks that a test runs on. A stack is a database and a broker.

    "embedded" is SQLite with the broker in memory; "redis" and "rabbitmq" go with PostgreSQL.
    A test names its stacks with `@pytest.mark.stacks("embedded", long=["redis"])`. Those under
    `long` run only in `make test-all`.
    """
    if "stack" in metafunc.fixturenames:
        default = pytest.mark.stacks("embedded", long=["redis", "rabbitmq"]).mark
        mark = metafunc.definition.get_closest_marker("stacks", default)
        long = [pytest.param(name, marks=pytest.mark.long) for name in mark.kwargs.get("long", [])]
        metafunc.parametrize("stack", [*mark.args, *long])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs an NVIDIA GPU")


def migrate(url):
    with contextlib.closing(Database(url)) as database:
        migrations.upgrade(database)


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    redis_server.flush()
    return redis_server.url


@pytest.fixture(scope="session")
def rabbitmq_server():
    with RabbitMQ() as server:
        yield server


@pytest.fixture
def broker(request, stack):
    """Return the stack's broker server, emptied, or None if the broker is in memory."""
    if stack == "embedded":
        return None
    (server := request.getfixturevalue(f"{stack}_server")).flush()
    return server


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "headrace.db"
    migrate(f"sqlite:///{path}")
    return path


@pytest.fixture(scope="session")
def migrated_postgresql(postgresql):
    url = postgresql.new_database()
    migrate(url)
    return url.rpartition("/")[2]


@pytest.fixture
def new_postgresql_database(postgresql):
    """Give the test a function that creates databases, and drop them afterwards.

    Dropping them now is cheaper than at the end of the run, because their files have usually not
    been written to disk yet.
    """
    urls = []

    def create(template="template1"):
        urls.append(postgresql.new_database(template))
        return urls[-1]

    yield create
    for url in urls:
        postgresql.drop_database(url)


@pytest.fixture
def empty_database_url(request, stack, tmp_path):
    if stack == "embedded":
        return f"sqlite:///{tmp_path}/headrace.db"
    return request.getfixturevalue("new_postgresql_database")()


@pytest.fixture
def database_url(request, stack, tmp_path):
    """Return the URL of a copy of a migrated database. Copying is quicker than migrating."""
    if stack == "embedded":
        path = shutil.copy(request.getfixturevalue("migrated_sqlite"), tmp_path)
        return f"sqlite:///{path}"
    template = request.getfixturevalue("migrated_postgresql")
    return request.getfixturevalue("new_postgresql_database")(template)


@pytest.fixture
def database(database_url):
    with contextlib.closing(Database(database_url)) as database:
        yield database


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support import tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    tiny_model.save_weights(folder)
    tiny_model.save_tokenizer(folder)
    return folder


@pytest.fixture
def headrace():
    """Give the test a function that starts `headrace` commands, and kill them afterwards."""
    with contextlib.ExitStack() as started:
        yield lambda *arguments, **options: started.enter_context(Command(*arguments, **options))


@pytest.fixture
def in_background():
    """Give the test a function that runs loops in threads, and stop the loops afterwards."""
    stopping, threads = threading.Event(), []

    def start(*loops):
        for loop in loops:
            threads.append(threading.Thread(target=loop, args=(stopping,)))
            threads[-1].start()

    yield start
    stopping.set()
    for thread in threads:
        thread.join()


@pytest.fixture
def receivers():
    """Give the test a function that starts webhook receivers on loopback."""
    with contextlib.ExitStack() as started:
        yield lambda **options: started.enter_context(Receiver(**options))


@pytest.fixture
def queue(database, broker):
    queue = ManualQueue(database, broker.url if broker else "memory://")
    yield queue
    queue.broker.close()


@pytest.fixture
def fresh_counts(queue):
    """Make the cached backlog statistics always look stale, so that each use counts afresh."""
    queue.stats_clock.seconds_per_reading = 3600
