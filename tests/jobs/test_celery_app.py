"""Sending a task imports nothing of Celery's, which could deadlock with the worker's imports."""

import subprocess
import sys

SCRIPT = """
import sys
from jobs.background.celery_app import CeleryApp, _wake_up

app = CeleryApp("memory://", [], 1)
before = set(sys.modules)
app.send(_wake_up)
print(sorted(name for name in set(sys.modules) - before if name.startswith("celery")))
"""


def test_the_first_task_is_sent_with_no_import_of_celerys():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=90) == "[]\n"
