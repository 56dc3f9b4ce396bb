import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from gpu_worker.engine.errors import SetupError
from gpu_worker.runtime.model_source import ModelSource

FIRST, LATER = "a" * 40, "b" * 40
FILES = ["config.json", "model.safetensors", "model.safetensors.index.json", "modules.json"]


class MovingHub(BaseHTTPRequestHandler):
    """A fake Hugging Face Hub whose `main` branch moves in the middle of a download.

    File requests resolve `main` to the commit FIRST, and API requests resolve it to LATER. The
    content of each file is the id of its commit.
    """

    def do_HEAD(self):
        self.server.calls += 1
        commit = LATER if LATER in self.path else FIRST
        body = commit.encode()
        if "/revision/" in self.path:
            body = json.dumps({"id": "a/b", "sha": LATER}).encode()
        elif "/tree/" in self.path:
            entry = {"type": "file", "oid": commit, "size": len(body)}
            body = json.dumps([entry | {"path": file} for file in self.server.files]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body + Path(self.path).name.encode()).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), MovingHub) as server:
        server.calls, server.files = 0, FILES
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub_env(hub, tmp_path):
    """Return the environment for a process that uses the fake hub, with `tmp_path` as its cache."""
    url = f"http://127.0.0.1:{hub.server_port}"
    return os.environ | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("org/model", ("org/model", "org/model", None)),
        ("org/model@v2", ("org/model", "org/model", "v2")),
        ("gpt-4o-mini=org/model@refs/pr/1", ("gpt-4o-mini", "org/model", "refs/pr/1")),
    ],
)
def test_the_name_and_the_revision_are_optional(text, expected):
    assert ModelSource.parse(text) == ModelSource(*expected)


def test_a_folder_may_have_the_separators_in_its_name(tmp_path):
    (folder := tmp_path / "lr=3@step9").mkdir()
    assert ModelSource.parse(str(folder)) == ModelSource(str(folder), str(folder))
    assert ModelSource.parse(f"mine={folder}") == ModelSource("mine", str(folder))


@pytest.mark.parametrize("text", ["", "name=", "@main", "a\nb=org/model", "x" * 300])
def test_a_malformed_source_is_refused(text):
    with pytest.raises(SetupError, match="--model should be"):
        ModelSource.parse(text)


def test_weights_come_from_the_commit_whose_config_was_checked_even_offline(hub_env):
    script = (
        "from gpu_worker.runtime.model_source import ModelSource\n"
        "print(ModelSource('', 'a/b').fetch(print))"
    )
    # Each fetch needs a new process, because the hub's client reads its settings on import.
    for offline in ("0", "1"):
        env = hub_env | {"HF_HUB_OFFLINE": offline}
        output = subprocess.check_output([sys.executable, "-c", script], env=env)
        checked, fetched = output.decode().splitlines()
        assert fetched == checked
        assert {Path(fetched, name).read_text() for name in FILES} == {FIRST}


@pytest.mark.long
def test_a_model_is_checked_with_every_file_but_its_weights(hub_env, tmp_path):
    script = (
        "from gpu_worker.engine.errors import SetupError\n"
        "from gpu_worker.runtime.model_source import ModelSource\n"
        "def refuse(folder):\n"
        "    raise SetupError(f'saw {sorted(file.name for file in folder.iterdir())}')\n"
        "ModelSource('', 'a/b').fetch(refuse)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], env=hub_env, capture_output=True, check=False
    )
    assert f"saw {[name for name in FILES if name != 'model.safetensors']}" in run.stderr.decode()
    assert list(tmp_path.rglob("*.safetensors")) == []


def test_the_hub_is_asked_only_for_what_is_not_wholly_cached(hub, hub_env, tmp_path):
    def fetch(revision=None):
        """Return the commit that is fetched, and whether that took any call or printed anything."""
        script = (
            "from gpu_worker.runtime.model_source import ModelSource\n"
            f"print(ModelSource('', 'a/b', {revision!r}).fetch(str))"
        )
        hub.calls = 0
        run = subprocess.run(
            [sys.executable, "-c", script], env=hub_env, capture_output=True, check=True
        )
        folder = Path(run.stdout.decode().strip())
        assert sorted(file.name for file in folder.iterdir()) == FILES
        return folder.name, bool(hub.calls or run.stderr)

    repository = tmp_path / "hub/models--a--b"
    assert [fetch(), fetch(), fetch(FIRST)] == [(FIRST, True), (FIRST, False), (FIRST, False)]
    (repository / "snapshots" / FIRST / "modules.json").unlink()
    assert fetch() == (FIRST, True)
    assert fetch(LATER) == (LATER, True)
    # `hf download` moves the cached branch like this.
    (repository / "refs/main").write_text(LATER)
    assert fetch() == (LATER, False)
    # Without Headrace's own record, the snapshot might be one that another program left partial.
    shutil.rmtree(tmp_path / "assets")
    assert fetch(LATER) == (LATER, True)


def test_only_templates_and_sentence_modules_are_fetched_from_subfolders(hub, hub_env, tmp_path):
    wanted = {*FILES, "1_Pooling/config.json", "additional_chat_templates/tool_use.jinja"}
    others = ["onnx/config.json", "onnx/vocab.txt", "original/a.model", "model_8/a.safetensors"]
    hub.files = [*wanted, *others, "checkpoint-5/chat_template.jinja"]
    script = "from gpu_worker.runtime.model_source import *; ModelSource('', 'a/b').fetch(str)"
    subprocess.run([sys.executable, "-c", script], env=hub_env, check=True)
    snapshot = tmp_path / "hub/models--a--b/snapshots" / FIRST
    assert {str(file.relative_to(snapshot)) for file in snapshot.rglob("*.*")} == wanted


def test_an_adapter_that_another_program_has_downloaded_starts_offline(tiny_model, tmp_path):
    repository = tmp_path / "hub/models--a--b"
    (snapshot := repository / "snapshots" / FIRST).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(FIRST)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(snapshot)
    script = (
        "from gpu_worker.runtime.model_source import *; print(ModelSource('', 'a/b').fetch(str))"
    )
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    folder = Path(subprocess.check_output([sys.executable, "-c", script], env=env).decode().strip())
    assert (folder / "adapter_config.json").samefile(snapshot / "adapter_config.json")
    assert (folder / "config.json").samefile(tiny_model / "config.json")


def test_a_partial_snapshot_that_was_used_offline_is_completed_later(hub_env, tmp_path):
    config_only = "import huggingface_hub as hub; hub.hf_hub_download('a/b', 'config.json')"
    fetch = "from gpu_worker.runtime.model_source import *; ModelSource('', 'a/b').fetch(str)"
    for script, offline in ((config_only, "0"), (fetch, "1"), (fetch, "0")):
        env = hub_env | {"HF_HUB_OFFLINE": offline}
        subprocess.run([sys.executable, "-c", script], env=env, check=offline == "0")
    assert sorted(file.name for file in tmp_path.glob("hub/*/snapshots/*/*")) == FILES
