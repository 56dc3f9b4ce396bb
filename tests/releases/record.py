"""Record a release in tests/releases/<commit>/, where the tests find it by themselves.

    python -m tests.releases.record [--python PATH]

The release is the Headrace that the interpreter imports, which must be a clean git checkout.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.releases.compatibility import changed_values, describe_api, without_prose
from tests.releases.dumps import dump_database
from tests.releases.installation import Installation
from tests.releases.recording import RECEIVER, Recording
from tests.releases.replay import DATABASES, RUN_STATE, replay_run, replay_service
from tests.releases.scenario import RECORDING_SETTINGS, interrupt_run, store_service_data
from tests.support.receiver import Receiver
from tests.support.servers import PostgreSQL


class ReleaseRecorder:
    def __init__(self, python, scratch):
        self._python, self._scratch = python, scratch
        self.recording = Recording(scratch / "recording")

    def record_commit(self):
        """Save which commit is recorded, and return its short name."""
        code = "import headrace; print(headrace.__path__[0])"
        package = self._install().run_python("-c", code).strip()

        def git(*arguments):
            return subprocess.check_output(["git", "-C", package, *arguments], text=True).strip()

        if not git("ls-files") or git("status", "--porcelain", "--untracked-files=no"):
            sys.exit(f"{package} is not part of a clean git checkout.")
        commit, seconds = git("log", "-1", "--format=%H %ct").split()
        self.recording.write("release.json", {"commit": commit, "committed_at": int(seconds)})
        return commit[:7]

    def record_commands(self):
        self.recording.write("commands.json", without_prose(self._install().describe_commands()))

    def record_service(self, kind, postgresql):
        def new_database(installation):
            return installation.sqlite_url if kind == "sqlite" else postgresql.new_database()

        installation = self._install(**RECORDING_SETTINGS)
        url = new_database(installation)
        with Receiver() as receiver:
            scenario, objects, openapi = store_service_data(installation, url, receiver)
        address = f"127.0.0.1:{receiver.port}"
        self.recording.write("api.json", describe_api(openapi))
        self.recording.write(f"{kind}/scenario.json", scenario)
        sql = dump_database(url).replace(address, RECEIVER)
        self.recording.write_text(f"{kind}/database.sql", sql)

        installation = self._install()
        seen, *_ = replay_service(installation, self.recording, kind, new_database(installation))
        _check_restored(objects, seen["objects"], address)
        self.recording.write(f"{kind}/expected.json", seen)

    def record_run(self):
        installation = self._install(**RECORDING_SETTINGS)
        self.recording.write("run/scenario.json", interrupt_run(installation))
        folder = installation.folder
        for file in [*folder.glob("*.jsonl"), *(folder / RUN_STATE).iterdir()]:
            name = f"run/files/{file.relative_to(folder)}"
            if file.suffix == ".db":
                self.recording.write_text(f"{name}.sql", dump_database(f"sqlite:///{file}"))
            elif file.suffix not in (".db-wal", ".db-shm"):
                self.recording.write_text(name, file.read_text())
        self.recording.write("run/expected.json", replay_run(self._install(), self.recording))

    def _install(self, **settings):
        return Installation(self._python, self._scratch, **settings)


def _check_restored(original, restored, receiver_address):
    """Check that the API shows the same objects after a dump and restore, except running jobs."""
    original = json.loads(json.dumps(original).replace(receiver_address, RECEIVER))
    for path, value in original.items():
        is_running = isinstance(value, dict) and value.get("status") == "in_progress"
        if not (is_running and value["object"] == "job"):
            changes = list(changed_values(value, restored[path], path))
            assert not changes, changes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--python",
        type=Path,
        default=sys.executable,
        help="The release's interpreter. The default is this one.",
    )
    python = parser.parse_args().python.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        recorder = ReleaseRecorder(python, Path(scratch))
        target = Path(__file__).with_name(recorder.record_commit())
        if target.exists():
            sys.exit(f"{target} exists. Delete it to record that release again.")
        recorder.record_commands()
        with PostgreSQL() as postgresql:
            for kind in DATABASES:
                recorder.record_service(kind, postgresql)
        recorder.record_run()
        shutil.copytree(recorder.recording.folder, target)
    print(f"Recorded {target}")


if __name__ == "__main__":
    main()
