import kombu
import pytest

from jobs.broker import Broker
from jobs.signals import FANOUT, Signals, Topic
from tests.support.servers import BROKERS
from tests.support.waiting import eventually


@pytest.mark.parametrize("name", BROKERS)
def test_signals_cross_processes_and_survive_junk_and_a_restart(in_background, name):
    with BROKERS[name]() as broker:
        here, there, heard_here, heard_there = Signals(broker.url), Signals(broker.url), [], []
        here.listen(Topic.ENDED, heard_here.extend)
        there.listen(Topic.ENDED, heard_there.extend)
        in_background(here.run_sender, here.run_receiver, there.run_receiver)
        sent = []

        def arrives(name):
            sent.append(name)
            here.send(Topic.ENDED, [name])
            return name in heard_there

        eventually(lambda: arrives("before"))
        with Broker(broker.url).connected() as connection:
            kombu.Producer(connection.default_channel, FANOUT).publish({}, serializer="pickle")
        eventually(lambda: arrives("behind a pickle"))
        broker.stop()
        arrives("during")
        broker.start()
        eventually(lambda: arrives("after"))
        assert heard_here == sent  # each once, with no echo
