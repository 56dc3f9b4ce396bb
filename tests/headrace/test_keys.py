"""`headrace keys`, and what `serve` does with and without API keys."""

import json
import subprocess
import sys

import pytest

from headrace.options import AuthOptions
from headrace.process import prepare_keys
from jobs.model.errors import ConfigurationError
from jobs.tenants.keys import Keys
from tests.support.api_client import Client, chat

ADMIN_KEY = "a-key-that-the-operator-chose"


@pytest.mark.long
def test_a_key_from_creation_to_revocation(headrace, tiny_model, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "headrace", *arguments, "--data-dir", tmp_path / "new"]
        return subprocess.check_output(command, text=True).splitlines()

    (key,) = run("keys", "create", "--tenant", "acme")
    options = ("--port", 0, "--model", tiny_model, "--data-dir", tmp_path / "new")
    server = headrace("serve", *options, "--admin-key", ADMIN_KEY)
    acme, admin = server.client(key), server.client(ADMIN_KEY)
    assert Client(acme.base_url.port).get("/v1/models").status_code == 401
    assert [worker["running"] for worker in admin.get("/v1/workers").json()["data"]] == [0]

    results = [c.run(chat("q" * 100, max_tokens=1))["result"] for c in (acme, admin, acme)]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in results] == [0, 0, 112]

    listed = [json.loads(line) for line in run("keys", "list")]
    assert [(k["tenant"], k["is_admin"]) for k in listed] == [("acme", False), ("default", True)]
    assert [json.loads(line)["name"] for line in run("tenants", "list")] == ["acme", "default"]
    run("keys", "revoke", listed[0]["id"])
    assert acme.get("/v1/models").status_code == 401

    stored = b"".join(file.read_bytes() for file in (tmp_path / "new").iterdir())
    for secret in (key, ADMIN_KEY):
        assert secret.encode() not in stored
        assert secret not in server.output + str(listed)


@pytest.mark.stacks("embedded")
def test_an_address_beyond_loopback_needs_a_key_or_no_auth(database):
    keys = Keys(database)
    for address in ("127.0.0.1", "::1"):
        prepare_keys(keys, AuthOptions(), address)
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        prepare_keys(keys, AuthOptions(no_auth=True), address)
        with pytest.raises(ConfigurationError, match="--admin-key or --no-auth"):
            prepare_keys(keys, AuthOptions(), address)
    with pytest.raises(ConfigurationError, match="16 to 256"):
        prepare_keys(keys, AuthOptions(admin_key="short"), "0.0.0.0")

    prepare_keys(keys, AuthOptions(admin_key=ADMIN_KEY), "0.0.0.0")
    keys.revoke(ADMIN_KEY)
    prepare_keys(keys, AuthOptions(admin_key=ADMIN_KEY), "0.0.0.0")
    assert [bool(key.revoked_at) for key in keys.all()] == [True]
