"""`python -m headrace`, run in a folder that holds a user's own packages."""

import os
import subprocess
import sys

import pytest

from tests.support.batches import jsonl, numbered


@pytest.mark.long
def test_a_users_own_packages_do_not_hide_ours(tiny_model, tmp_path, request):
    for name in ("api", "jobs", "gpu_worker", "migrations"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise RuntimeError('the wrong package')")
    (tmp_path / "in.jsonl").write_bytes(jsonl(numbered(2, max_tokens=2)))
    # The -S option turns off an editable install's import hook, which would find Headrace's
    # packages even when the user's packages have the same names. The child then searches only
    # sys.path, as it does when Headrace is installed from a wheel.
    path = os.pathsep.join([str(request.config.rootpath), *filter(None, sys.path)])
    command = sys.executable, "-S", "-m", "headrace", "run", "in.jsonl", "--output", "out.jsonl"
    options = "--model", tiny_model, "--device", "cpu", "--backend", "reference"
    env = os.environ | {"PYTHONPATH": path}
    subprocess.run([*command, *options], cwd=tmp_path, env=env, check=True, timeout=90)
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 2
