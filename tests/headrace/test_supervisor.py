import signal
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading, time
from headrace import supervisor

def part(stopping):
    for _ in range(2):
        os.kill(os.getpid(), signal.SIGTERM)
        stopping.wait()
    time.sleep(1)

supervisor.ECHO_SECONDS = float(sys.argv[1])
supervisor.run_parts([part], threading.Event())
"""


@pytest.mark.parametrize(("echo_seconds", "status"), [("600", 0), ("0", -signal.SIGTERM)])
def test_a_second_signal_does_not_wait_unless_it_echoes_the_first(echo_seconds, status):
    command = [sys.executable, "-c", SCRIPT, echo_seconds]
    assert subprocess.run(command, timeout=60, check=False).returncode == status
