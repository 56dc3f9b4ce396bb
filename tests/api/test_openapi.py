"""The OpenAPI document, from which users generate clients."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.stacks("embedded")


def test_the_api_describes_its_request_bodies(client):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert "priority" in schemas["Submission"]["properties"]
    assert "min_p" in schemas["ChatBody"]["properties"]


def test_the_names_that_generated_clients_use_do_not_change(app):
    """When the API gains a name, add it to public_names.json. Never remove one: clients use it."""
    document = app.openapi()
    schemas = document["components"]["schemas"]
    operations = [each for path in document["paths"].values() for each in path.values()]
    assert json.loads(Path(__file__).with_name("public_names.json").read_text()) == {
        "components": sorted(schemas),
        "operations": sorted(operation["operationId"] for operation in operations),
        "tags": sorted({tag for operation in operations for tag in operation["tags"]}),
    }
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) <= set(schemas)
    assert schemas["Submission"]["title"] == "Submission"
    assert app.openapi() == document
