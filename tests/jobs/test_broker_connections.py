"""The queues, the signals and Celery over TLS, behind Sentinel, and with a silent broker."""

import contextlib
import itertools
import threading
from types import SimpleNamespace

import pytest

from jobs.background.celery_app import CeleryApp
from jobs.messaging.broker import Broker, JobMessage, Queue
from jobs.messaging.signals import Ended, SignalBus
from jobs.model.errors import BrokerUnavailable, ConfigurationError
from jobs.model.ids import new_id
from jobs.model.job import Tier
from tests.support.proxy import Proxy
from tests.support.secure_brokers import (
    DATA_PASSWORD,
    MASTER_NAME,
    SENTINEL_PASSWORD,
    SecureRabbitMQ,
    SecureRedis,
    SentinelGroup,
    new_certificate,
)
from tests.support.servers import free_port
from tests.support.waiting import eventually

QUEUE = Queue("tiny", Tier.NORMAL)


@contextlib.contextmanager
def running(*loops):
    stopping = threading.Event()
    threads = [threading.Thread(target=loop, args=(stopping,), daemon=True) for loop in loops]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        eventually(lambda: not any(thread.is_alive() for thread in threads))


class Messaging(contextlib.ExitStack):
    """Runs each of a cluster's uses of the broker."""

    def __init__(self, url):
        super().__init__()
        self._heard, self._ran, self._numbers = set(), set(), map(str, itertools.count())
        self._broker, self._here, there = Broker(url), SignalBus(url), SignalBus(url)
        there.listen(Ended, lambda signal: self._heard.update(signal.ids))
        self._celery = CeleryApp(url, [self._note], threads=1)
        self.callback(self._broker.close)
        loops = self._here.run_sender, there.run_receiver, self._celery.run_worker
        self.enter_context(running(*loops))

    def signal(self):
        self._here.send(Ended((number := next(self._numbers),)))
        return number

    def await_working(self):
        sent, job_ids, popped = set(), set(), set()

        def all_arrive():
            sent.add(number := self.signal())
            job_ids.add(job_id := new_id("job_"))
            with contextlib.suppress(BrokerUnavailable):
                self._celery.send(self._note, number)
                self._broker.publish(QUEUE, [JobMessage([job_id])])
                while message := self._broker.pop(QUEUE):
                    popped.update(message.job_ids)
            return sent & self._heard and sent & self._ran and job_ids & popped

        eventually(all_arrive, pause=0.1)

    def _note(self, number):
        self._ran.add(number)


def refusal(url):
    with contextlib.closing(Broker(url)) as broker, pytest.raises(BrokerUnavailable) as raised:
        broker.ping()
    message = str(raised.value)
    assert "secret" not in message
    assert "\n" not in message
    return message


def ping(url):
    with contextlib.closing(Broker(url)) as broker:
        broker.ping()


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    authority = new_certificate(folder, "authority", "DNS:authority.invalid")
    return SimpleNamespace(
        authority=authority.file,
        signed=new_certificate(folder, "signed", signer=authority),
        self_signed=new_certificate(folder, "self-signed"),
        misnamed=new_certificate(folder, "misnamed", "DNS:other.invalid", signer=authority),
    )


@pytest.fixture(params=[SecureRedis, pytest.param(SecureRabbitMQ, marks=pytest.mark.long)])
def tls_server(request):
    return request.param


def test_tls_works_with_a_private_authority_and_a_client_certificate(
    tls_server, certificates, monkeypatch
):
    signed = certificates.signed
    identity = f"ssl_certfile={signed.file}&ssl_keyfile={signed.key}"
    trust = f"ssl_ca_certs={certificates.authority}"
    with tls_server(signed, verifies_clients=True) as server:
        with Messaging(f"{server.url}?{trust}&{identity}") as messaging:
            messaging.await_working()
        ping(f"{server.url.replace('127.0.0.1', 'localhost')}?{trust}&{identity}")
        refusal(f"{server.url}?{trust}")
        assert "ssl_ca_certs=FILE" in refusal(f"{server.url}?{identity}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates.authority))
        # redis-py caches a TLS context for each set of options, so this needs a new set.
        ping(f"{server.url}?{identity}&ssl_ciphers=DEFAULT")


def test_a_self_signed_certificate_is_refused_until_it_is_trusted(tls_server, certificates, caplog):
    with tls_server(certificates.self_signed) as server:
        assert "(self-signed certificate). To trust" in refusal(server.url)
        refusal(f"{server.url}?ssl_ca_certs={certificates.authority}")
        ping(f"{server.url}?ssl_ca_certs={certificates.self_signed.file}")
        ping(f"{server.url}?ssl_cert_reqs=none")
        with Messaging(server.url):
            for activity in ("Receiving signals", "Running tasks"):
                eventually(
                    lambda start=activity: any(
                        line.startswith(start) and "ssl_ca_certs=FILE" in line
                        for line in caplog.messages
                    )
                )


def test_a_certificate_for_another_name_is_refused(tls_server, certificates):
    with tls_server(certificates.misnamed) as server:
        url = f"{server.url}?ssl_ca_certs={certificates.authority}"
        assert "not valid for '127.0.0.1'" in refusal(url)
        assert "ssl_check_hostname=false" in refusal(url.replace("127.0.0.1", "localhost"))
        ping(f"{url}&ssl_check_hostname=false")
        refusal(f"{server.url}?ssl_check_hostname=false")


@pytest.mark.long
@pytest.mark.stacks("embedded")
def test_an_api_that_started_without_its_broker_says_how_to_trust_it(
    headrace, database_url, certificates
):
    server = SecureRedis(certificates.self_signed)
    api = headrace("api", "--port", 0, "--database-url", database_url, "--broker-url", server.url)
    api.wait_for("Connection refused")
    with server:
        api.wait_for("add ssl_ca_certs=FILE")
    assert DATA_PASSWORD not in api.output


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://:secret@127.0.0.1", "must be redis://"),
        ("redis://:secret/x@127.0.0.1", "is not a URL"),
        ("redis://127.0.0.1;amqp://127.0.0.1", "the same scheme"),
        ("redis://127.0.0.1?transport_options=secret", "unknown option: transport_options"),
        ("rediss://127.0.0.1?ssl_cert_reqs=no", "required or none"),
        ("amqps://127.0.0.1?ssl_ca_certs=missing.pem", "Cannot read missing.pem"),
        ("amqps://127.0.0.1?ssl_password=secret", "unknown option: ssl_password"),
        ("sentinel://:secret@127.0.0.1", "master_name=NAME"),
    ],
)
def test_a_mistake_in_the_url_is_named(url, words):
    with pytest.raises(ConfigurationError, match=words) as raised:
        Broker(url)
    assert "secret" not in str(raised.value)


def test_a_server_that_is_down_is_passed_over_for_the_next(redis_url):
    ping(f"redis://127.0.0.1:{free_port()};{redis_url}")


def test_sentinel_leads_to_the_master_or_says_why_not(certificates):
    with SentinelGroup(certificates.signed) as group:
        with Messaging(group.url) as messaging:
            messaging.await_working()
        Broker(group.url).publish(QUEUE, [JobMessage([new_id("job_")])])
        assert list(group.master.call("INFO", "keyspace")) == ["db3"]
        ping(group.url.replace(",", ";sentinels://"))  # This is how kombu lists sentinels.
        for given, wrong, words in [
            (f"={MASTER_NAME}", "=other", "The name is unknown"),
            (SENTINEL_PASSWORD, "wrong-secret", "invalid username-password"),
            (DATA_PASSWORD, "wrong-secret", "invalid username-password"),
            (f"&ssl_ca_certs={certificates.authority}", "", "ssl_ca_certs=FILE"),
        ]:
            assert words in refusal(group.url.replace(given, wrong))


@pytest.mark.long
@pytest.mark.parametrize("old_master", ["dies", "is demoted", "is demoted and keeps its clients"])
def test_everything_follows_a_failover(old_master, caplog):
    with SentinelGroup() as group, Messaging(group.url) as messaging:
        messaging.await_working()
        if old_master == "dies":
            group.master.kill()
        else:
            group.start_failover()
        group.await_promotion()
        if old_master == "is demoted and keeps its clients":
            group.master.call("REPLICAOF", "127.0.0.1", group.replica.port)
        if old_master != "dies":
            eventually(lambda: group.master.call("ROLE")[0] == "slave")
        messaging.await_working()
        # A replica passes signals among its own clients, so a newcomer must hear them too.
        newcomer, heard = SignalBus(group.url), []
        newcomer.listen(Ended, heard.append)
        with running(newcomer.run_receiver):
            eventually(lambda: messaging.signal() and heard)
    assert "secret" not in caplog.text


@pytest.fixture
def proxy(broker):
    with Proxy(broker.port) as proxy:
        proxy.url = broker.url.replace(str(broker.port), str(proxy.port))
        yield proxy


@pytest.mark.stacks(long=["redis", "rabbitmq"])
def test_everything_reconnects_after_the_broker_was_silent(proxy):
    with Messaging(proxy.url) as messaging:
        messaging.await_working()
        proxy.strand()
        messaging.await_working()


@pytest.mark.stacks(long=["redis", "rabbitmq"])
def test_a_silent_broker_does_not_hang_a_shutdown(proxy, headrace, database_url, tiny_model):
    cluster = "--database-url", database_url, "--broker-url", proxy.url
    serve = headrace("serve", "--port", 0, "--model", tiny_model, *cluster)
    serve.client()
    with proxy.silent():
        assert serve.stop() == 0
    assert "Traceback" not in serve.output
