import signal
import subprocess
import sys

import pytest

SCRIPT = """
import itertools, os, signal, sys, threading, time
from headrace import supervisor

def component(stopping):
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGTERM)
        stopping.wait()
    time.sleep(1)

readings = itertools.count(step=int(sys.argv[1]))
supervisor.run_components([component], threading.Event(), clock=lambda: next(readings))
"""


@pytest.mark.parametrize(("seconds_apart", "status"), [("0", 0), ("600", -signal.SIGTERM)])
def test_a_second_signal_exits_at_once_unless_it_duplicates_the_first(seconds_apart, status):
    command = [sys.executable, "-c", SCRIPT, seconds_apart]
    assert subprocess.run(command, timeout=60, check=False).returncode == status
