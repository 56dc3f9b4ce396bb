"""Keeps class names unique, so that a search for a name finds one meaning."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("api", "benchmarks", "examples", "gpu_worker", "headrace", "jobs", "tests")


def test_no_two_classes_share_a_name():
    files_by_name = defaultdict(list)
    for file in (file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files_by_name[node.name].append(str(file.relative_to(ROOT)))
    assert "Worker" in files_by_name
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
