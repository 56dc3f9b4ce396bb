"""Runs a release or the current code for the upgrade tests, only by commands and over HTTP."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil

from tests.releases.fixed_model import save_fixed_model
from tests.support.waiting import eventually

# The model's path is relative so that it is the same in every working folder. `headrace run` stores
# this option, and refuses to resume if it has changed.
MODEL = "tiny=model"
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "HEADRACE_MODEL": MODEL,
    "HEADRACE_DEVICE": "cpu",
    # In 16 bits, the generated text could differ between processors.
    "HEADRACE_DTYPE": "float32",
    "HEADRACE_KV_CACHE_MB": "16",
    # Speculative decoding is off, so that a step adds one token to each answer.
    "HEADRACE_PROMPT_LOOKUP": "0",
    "HEADRACE_PORT": "0",
    "HEADRACE_WEBHOOK_ALLOW": "127.0.0.1",
    "HEADRACE_WEBHOOK_TIMEOUT": "300",
}


class Installation:
    """The copy of Headrace that `python` imports, run in a new folder that holds the test model."""

    def __init__(self, python, folder, **settings):
        self.python, self.folder = python, Path(tempfile.mkdtemp(dir=folder))
        unwanted = ("HEADRACE_", "PYTHONPATH", "TRITON_INTERPRET", "XDG_DATA_HOME")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        self.env = inherited | SETTINGS | settings
        self.sqlite_url = f"sqlite:///{self.folder}/headrace.db"
        self._log = self.folder / "log"
        save_fixed_model(self.folder / "model")

    def use_database(self, url):
        if url == self.sqlite_url:
            self.env["HEADRACE_DATA_DIR"] = str(self.folder)
        else:
            self.env["HEADRACE_DATABASE_URL"] = url

    def run_python(self, *arguments):
        command = [self.python, *arguments]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=90
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run(self, *arguments):
        return self.run_python("-m", "headrace", *arguments)

    def describe_commands(self):
        return json.loads(self.run_python(Path(__file__).with_name("describe_commands.py")))

    @contextlib.contextmanager
    def start(self, *arguments):
        """Run a command in the background, and kill it and its engine when the block ends."""
        with self._log.open("w") as log:
            command = [self.python, "-m", "headrace", *arguments]
            process = psutil.Popen(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)
        try:
            yield process
        except BaseException as error:
            error.add_note(self._log.read_text())
            raise
        finally:
            if process.poll() is None:
                # Kill the parent first. Otherwise it would notice the engine's death and requeue
                # the running jobs.
                for each in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()

    @contextlib.contextmanager
    def serve(self, key):
        """Start `headrace serve`, and yield its process and a client once the model is loaded."""
        with self.start("serve") as process:

            def address():
                assert process.poll() is None
                return re.search(r"http://127\.0\.0\.1:\d+", self._log.read_text())

            with ApiCaller(eventually(address)[0], key) as client:
                eventually(lambda: client.get("/readyz").is_success, pause=0.1)
                yield process, client


class ApiCaller(httpx.Client):
    def __init__(self, url, key):
        super().__init__(base_url=url, headers=bearer(key), timeout=90, trust_env=False)

    def fetch(self, path):
        return self._checked(self.get(path))

    def read(self, path):
        return self.fetch(path).json()

    def create(self, path, body=None, **options):
        return self._checked(self.post(path, json=body, **options)).json()

    def wait_until_ended(self, path):
        unfinished = {"queued", "validating", "in_progress", "cancelling", "finalizing"}
        eventually(lambda: self.read(f"{path}?wait=30")["status"] not in unfinished)
        return self.read(path)

    @staticmethod
    def _checked(response):
        assert response.is_success, f"{response.url}: {response.text}"
        return response


def bearer(key):
    return {"Authorization": f"Bearer {key}"}
