from jobs.signals import Signals, Topic
from tests.support.servers import Redis
from tests.support.waiting import eventually


def test_signals_cross_processes_and_survive_a_restart_of_redis(in_background):
    with Redis() as redis:
        here, there, heard_here, heard_there = Signals(redis.url), Signals(redis.url), [], []
        here.listen(Topic.ENDED, heard_here.extend)
        there.listen(Topic.ENDED, heard_there.extend)
        in_background(here.run_sender, here.run_receiver, there.run_receiver)
        sent = []

        def arrives(name):
            sent.append(name)
            here.send(Topic.ENDED, [name])
            return name in heard_there

        eventually(lambda: arrives("before"))
        redis.stop()
        arrives("during")
        redis.start()
        eventually(lambda: arrives("after"))
        assert heard_here == sent  # each once, with no echo
