import kombu
import pytest

from jobs.messaging.broker import Broker, Queue
from jobs.messaging.signals import (
    FANOUT,
    Assignment,
    BacklogChanged,
    CachedPrefix,
    Claimed,
    Ended,
    Published,
    Signal,
    SignalBus,
    Stopping,
    Streamed,
    Submitted,
    TasksDue,
    TokensUsed,
    UrgentJob,
)
from jobs.model.job import Lane, Priority, Tier
from tests.support.waiting import eventually


@pytest.mark.stacks("redis", long=["rabbitmq"])
def test_signals_cross_processes_and_survive_junk_and_a_restart(broker, in_background, caplog):
    caplog.set_level("INFO")
    here, there, heard_here, heard_there = SignalBus(broker.url), SignalBus(broker.url), [], []
    here.listen(Ended, lambda signal: heard_here.extend(signal.ids))
    there.listen(Ended, lambda signal: heard_there.extend(signal.ids))
    in_background(here.run_sender, here.run_receiver, there.run_receiver)
    sent = []

    def arrives(name):
        sent.append(name)
        here.send(Ended((name,)))
        return name in heard_there

    eventually(lambda: arrives("before"))
    with Broker(broker.url).connected() as connection:
        kombu.Producer(connection.default_channel, FANOUT).publish({}, serializer="pickle")
    eventually(lambda: arrives("behind a pickle"))
    broker.stop()
    try:
        arrives("during")
    finally:
        broker.start()  # Later tests share this server.
    eventually(lambda: arrives("after"))
    assert "Receiving signals has resumed" in caplog.messages
    # The sender's own listener gets each signal once, with no echo from the broker.
    assert heard_here == sent


@pytest.mark.stacks("redis")
def test_every_kind_of_signal_arrives_as_it_was_sent(broker, in_background):
    queue = Queue("a model, with spaces", Tier.LOW)
    signals = [
        BacklogChanged(),
        TasksDue(),
        Submitted(Lane("tiny", Priority.HIGH, "tenant")),
        UrgentJob(queue.model, "job_1"),
        Published(queue, (Assignment("worker_1", ("job_1", "job_2")),)),
        Claimed((CachedPrefix("worker_1", queue.model, "tenant", "0a1b2c"),)),
        Streamed(("job_1",)),
        Ended(("job_1", "batch_1")),
        TokensUsed("tenant", 300, 20),
    ]
    assert {type(signal) for signal in signals} == {*Signal.__subclasses__()} - {Stopping}
    here, there, heard = SignalBus(broker.url), SignalBus(broker.url), set()
    for signal in signals:
        there.listen(type(signal), lambda arrived: heard.add(repr(arrived)))
    in_background(here.run_sender, there.run_receiver)

    def all_arrive():
        for signal in signals:
            here.send(signal)
        return heard == set(map(repr, signals))

    eventually(all_arrive)
