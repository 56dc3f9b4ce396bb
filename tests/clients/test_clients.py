"""Agent frameworks work against a real model, with only their base URL changed."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import missing

PYTHON = Path(__file__).parents[2] / "build/clients/bin/python"
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.mark.long
def test_openai_agents_pydantic_ai_and_instructor_work(headrace, tmp_path):
    if not PYTHON.exists():
        missing("The clients' environment (`make test-all` builds it)")
    # A copy of the model that decodes greedily gives the same answers on every run.
    from huggingface_hub import snapshot_download

    (folder := tmp_path / "model").mkdir()
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.*"])).glob("*.*"):
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 80}')
    options = "--model", f"small={folder}", "--kv-cache-mb", 200, "--data-dir", tmp_path
    client = headrace("serve", *options, "--port", 0).client()
    env = {"OPENAI_BASE_URL": str(client.base_url.join("/v1")), "OPENAI_API_KEY": "unused"}
    # So small a model seldom chooses to call a function, so the first call is required.
    command = [PYTHON, Path(__file__).with_name("use_clients.py"), "small", "required"]
    found = json.loads(subprocess.check_output(command, env=os.environ | env, timeout=600))
    assert found["openai-agents"]["asked"][0] == "Oslo"
    assert found["openai-agents"]["answer"]
    assert found["pydantic-ai"]["name"] == found["instructor"]["name"] == "Paris"
