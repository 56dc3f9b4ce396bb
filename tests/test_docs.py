"""The reference pages, against the code."""

import re
from pathlib import Path

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from gpu_worker.engine.models.config import ENCODERS
from gpu_worker.engine.models.families import FAMILIES
from jobs.bodies import BODIES

DOCS = Path(__file__).parents[1] / "docs"


def rows_of(page, heading):
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    lines = (line for line in section.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines][1:]


def names_in(cell):
    return re.findall("`(.+?)`", cell)


@pytest.mark.parametrize(
    ("column", "endpoint", "openais"),
    [
        (1, "/v1/chat/completions", chat_params.CompletionCreateParamsBase),
        (2, "/v1/completions", completion_create_params.CompletionCreateParamsBase),
        (3, "/v1/responses", response_create_params.ResponseCreateParamsBase),
        (4, "/v1/embeddings", embedding_create_params.EmbeddingCreateParams),
    ],
)
def test_every_parameter_has_its_fate_in_the_table(column, endpoint, openais):
    rows, body = rows_of("requests.md", "Parameters"), BODIES[endpoint]
    listed = {name: row[column] for row in rows for name in names_in(row[0]) if row[column]}
    actual = dict.fromkeys(openais.__annotations__, "refused")
    actual |= dict.fromkeys(body.model_fields, "yes") | dict.fromkeys(body.harmless, "ignored")
    assert listed == actual


def test_every_architecture_is_listed():
    listed = {name for row in rows_of("models.md", "Models") for name in names_in(row[1])}
    assert listed == {*FAMILIES, *ENCODERS}
