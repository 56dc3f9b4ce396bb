"""Checks that the docs agree with the code."""

import re
import tomllib
from pathlib import Path

import pytest
import transformers
import typer
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from api.app import create_app
from api.routes.metrics import MetricsCollector
from gpu_worker.engine.config.families import FAMILIES
from gpu_worker.engine.config.reader import ENCODERS
from headrace.cli import app
from jobs.metrics.series import Totals
from jobs.model.bodies import BODIES
from jobs.monitoring.snapshot import Snapshot
from tests.support.commands import commands_under

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PACKAGES = ["api", "benchmarks", "gpu_worker", "headrace", "jobs", "migrations", "tests"]
FOLDERS = [*PACKAGES, ".ci", "deploy", "docs", "examples"]
KERNELS = ROOT / "gpu_worker/engine/backends/csrc"

for_every_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)


def rows_of(page, heading):
    """Return the cells of the table rows under a heading, without the first header row."""
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    lines = (line for line in section.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines][1:]


def names_in(cell):
    return re.findall("`(.+?)`", cell)


@pytest.mark.parametrize(
    ("column", "endpoint", "openai_params"),
    [
        (1, "/v1/chat/completions", chat_params.CompletionCreateParamsBase),
        (2, "/v1/completions", completion_create_params.CompletionCreateParamsBase),
        (3, "/v1/responses", response_create_params.ResponseCreateParamsBase),
        (4, "/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
    ],
)
def test_every_parameter_is_listed_as_supported_ignored_or_refused(column, endpoint, openai_params):
    rows, body = rows_of("requests.md", "Parameters"), BODIES[endpoint]
    listed = {name: row[column] for row in rows for name in names_in(row[0]) if row[column]}
    actual = dict.fromkeys(openai_params.__annotations__, "refused")
    actual |= dict.fromkeys(body.model_fields, "yes") | dict.fromkeys(
        body.ignored_fields, "ignored"
    )
    assert listed == actual


def architectures_by_path(path):
    rows = rows_of("models.md", "Models")
    return {name for row in rows if row[2] == path for name in names_in(row[1])}


def test_every_family_is_listed_and_the_adapters_classes_exist():
    assert architectures_by_path("family") == {*FAMILIES, *ENCODERS}
    assert architectures_by_path("adapter") <= set(dir(transformers)) - {*FAMILIES, *ENCODERS}


def test_every_route_is_in_the_reference():
    paths = create_app(None).openapi()["paths"]
    actual = {f"{m.upper()} {re.sub('{.+?}', '{id}', p)}" for p in paths for m in paths[p]}
    assert {name for row in rows_of("api.md", "Routes") for name in names_in(row[0])} == actual


def test_every_command_and_option_is_in_the_reference():
    commands = dict(commands_under(typer.main.get_command(app)))
    listed = {name for row in rows_of("settings.md", "Commands") for name in names_in(row[0])}
    assert {re.sub(" [A-Z].*", "", name) for name in listed} == commands.keys()
    options = {p.opts[0] for c in commands.values() for p in c.params if p.opts[0].startswith("--")}
    rows = rows_of("settings.md", "Options")
    assert {name for row in rows for name in names_in(row[0])} == options
    for row in (row for row in rows if re.fullmatch("[0-9.,]+", row[1])):
        defaults = {
            p.default for c in commands.values() for p in c.params if p.opts[0] in names_in(row[0])
        }
        assert defaults - {None} == {float(row[1].replace(",", ""))}, row


def test_every_metric_is_in_the_reference():
    names = {
        m.name.removeprefix("headrace_") for m in MetricsCollector(Snapshot(), Totals()).collect()
    }
    listed = {name for row in rows_of("monitoring.md", "Metrics") for name in names_in(row[0])}
    assert {name.removesuffix("_total") for name in listed} == names


@for_every_page
def test_every_link_has_a_target(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub("[^a-z0-9 _-]", "", h.lower()).replace(" ", "-") for h in headings
            ]


@for_every_page
def test_every_named_path_exists(page):
    folders = "|".join(map(re.escape, FOLDERS))
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*(?<!\.)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


@for_every_page
def test_every_named_source_file_exists(page):
    """The docs name a Python file by its path from the root, and a C++ header by its name."""
    names = re.findall(r"`([\w/.-]+\.(?:py|h))`", page.read_text())
    files = [(KERNELS if name.endswith(".h") else ROOT) / name for name in names]
    assert [file for file in files if not file.exists()] == []


@for_every_page
def test_every_module_named_after_python_m_exists(page):
    for module in re.findall(r"python3? -m\s+([\w.]*\w)", page.read_text()):
        path = ROOT / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@pytest.mark.parametrize("page", ["architecture.md", "models.md"])
def test_every_named_class_exists(page):
    sources = (file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    defined = {name for text in sources for name in re.findall(r"(?m)^(?:class )?(\w+)", text)}
    named = set(re.findall(r"`([A-Z][a-z]\w*)[`.]", (DOCS / page).read_text()))
    assert named - defined - {*FAMILIES, *ENCODERS, *architectures_by_path("adapter")} == set()


def test_the_layers_are_those_that_import_linter_enforces():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    enforced = {
        (".".join([*contract.get("containers", []), name]), number)
        for contract in settings["contracts"]
        for number, layer in enumerate(contract.get("layers", []), start=1)
        for name in layer.split(" | ")
    }
    rows = re.findall(r"(?m)^\| (\d+) \| (.+?) \|", (DOCS / "architecture.md").read_text())
    listed = {
        (path.removesuffix(".py").strip("/").replace("/", "."), int(number))
        for number, paths in rows
        for path in names_in(paths)
    }
    assert listed == enforced
