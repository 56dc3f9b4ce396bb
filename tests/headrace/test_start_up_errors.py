"""A command that cannot start says why in one line."""

import json
import shutil
import socket

import pytest

from headrace.inference_options import InferenceOptions
from jobs.model.errors import ConfigurationError
from tests.support.servers import free_port


@pytest.fixture
def failure(headrace, tmp_path, tiny_model):
    def run(*arguments):
        # The default model might have to be downloaded, which draws progress bars.
        env = {"HEADRACE_DATA_DIR": str(tmp_path / "data"), "HEADRACE_MODEL": str(tiny_model)}
        command = headrace(*arguments, env=env)
        assert command.wait() == 1
        (line,) = [line for line in command.output.splitlines() if " INFO " not in line]
        assert line.startswith("headrace: ")
        return line

    return run


def test_a_default_effort_is_for_all_models_or_for_one():
    options = InferenceOptions(reasoning_effort=["low", "a=b=none"])
    options.check_efforts(["a=b", "c"])
    assert [options.effort_of(name) for name in ("a=b", "c")] == ["none", "low"]
    for mistyped in (["off"], ["d=low"], ["low", "high"]):
        with pytest.raises(ConfigurationError, match="NAME is one of: c"):
            InferenceOptions(reasoning_effort=mistyped).check_efforts(["c"])


def test_a_network_for_images_that_are_never_fetched(failure):
    assert "without --image-urls" in failure("serve", "--port", 0, "--image-allow", "10.0.0.0/8")


def test_a_busy_port(failure):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in failure("serve", "--port", port)


@pytest.mark.parametrize("command", [["migrate"], ["serve", "--port", 0]], ids=lambda c: c[0])
def test_an_unreachable_database(failure, command):
    line = failure(*command, "--database-url", f"postgresql://me:secret@127.0.0.1:{free_port()}/x")
    assert "Cannot use the database" in line
    assert "secret" not in line


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_an_unreachable_broker(failure, scheme):
    url = f"{scheme}://me:secret@127.0.0.1:{free_port()}"
    line = failure("serve", "--port", 0, "--broker-url", url)
    assert "Cannot use the broker" in line
    assert "secret" not in line


def test_a_file_that_is_not_a_database(failure, tmp_path):
    (tmp_path / "notes").write_text("Not a database. " * 100)
    assert "not a database" in failure("migrate", "--database-url", f"sqlite:///{tmp_path}/notes")


def test_a_mistyped_data_folder_is_not_made(failure, tmp_path):
    assert "--data-dir" in failure("keys", "list", "--data-dir", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_kind_of_database_that_is_not_supported(failure):
    assert "must be postgresql" in failure("migrate", "--database-url", "mysql://127.0.0.1/x")


def test_a_cluster_process_needs_a_broker_and_a_migrated_database(failure, redis_url):
    assert "needs a --broker-url" in failure("tasks")
    assert "run `headrace migrate`" in failure("tasks", "--broker-url", redis_url)


def test_an_unsupported_model(failure, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["MyForCausalLM"]}))
    assert "cannot serve MyForCausalLM" in failure("serve", "--port", 0, "--model", tmp_path)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (("--device", "cuda"), "or use --device cpu"),
        (("--backend", "triton"), "needs a GPU"),
        (("--backend", "flash"), "needs a GPU"),
    ],
)
@pytest.mark.long
def test_no_gpu_is_no_reason_to_use_the_cpu(failure, tiny_model, monkeypatch, options, advice):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert advice in failure("serve", "--port", 0, "--model", tiny_model, *options)


@pytest.mark.long
def test_a_folder_that_does_not_exist(failure, tmp_path):
    assert "is not a folder" in failure("serve", "--port", 0, "--model", tmp_path / "missing")


@pytest.mark.parametrize("ending", ["?socket_timeout=3", "/abc"])
def test_a_broker_url_that_cannot_be_used(failure, redis_url, ending):
    assert "--broker-url" in failure("tasks", "--broker-url", redis_url + ending)


@pytest.mark.long
def test_a_config_that_fails_only_once_it_is_used(failure, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"] |= {"rope_theta": "10000"}
    (folder / "config.json").write_text(json.dumps(config))
    assert str(folder) in failure("serve", "--port", 0, "--model", folder)


@pytest.mark.stacks("embedded", long=["redis"])
def test_a_second_server_on_one_database(failure, headrace, tiny_model, empty_database_url):
    options = ("--port", 0, "--model", tiny_model, "--database-url", empty_database_url)
    headrace("serve", *options).wait_for("Listening")
    assert "Another Headrace is using" in failure("serve", *options)
