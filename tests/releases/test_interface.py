"""The current code keeps the routes, fields, commands and options of each recorded release."""

import copy
import sys

import pytest

from api.app import create_app
from tests.releases.compatibility import (
    broken_components,
    broken_operations,
    broken_schema,
    describe_api,
)
from tests.releases.installation import Installation
from tests.releases.recording import Recording

for_each_release = pytest.mark.parametrize(
    "recording", Recording.find_all(), ids=lambda recording: recording.folder.name
)


@pytest.fixture(scope="module")
def current_api():
    return describe_api(create_app(None).openapi())


@pytest.fixture(scope="module")
def current_commands(tmp_path_factory):
    return Installation(sys.executable, tmp_path_factory.mktemp("commands")).describe_commands()


@for_each_release
def test_routes_keep_their_ids_parameters_and_responses(recording, current_api):
    assert list(broken_operations(recording.read("api.json"), current_api)) == []


@for_each_release
def test_requests_and_responses_keep_their_names_and_fields(recording, current_api):
    assert list(broken_components(recording.read("api.json"), current_api)) == []


@for_each_release
def test_commands_keep_their_options_defaults_and_variables(recording, current_commands):
    released, current = recording.read("commands.json"), copy.deepcopy(current_commands)
    for name in released.keys() & current.keys():
        for option in current[name]["properties"]:
            if not any(each.get("type") == "array" for each in forms_of(released[name], option)):
                # An option that has become repeatable can still be given once.
                for form in forms_of(current[name], option):
                    form.update(form.pop("items", {}))
    assert list(broken_schema({"properties": released}, {"properties": current}, "commands")) == []


def forms_of(command, option):
    schema = command["properties"].get(option, {})
    return schema.get("anyOf", [schema])


SCHEMA = {
    "type": "object",
    "required": ["id"],
    "properties": {
        "id": {"type": "string"},
        "size": {"type": "integer", "maximum": 10, "default": 1, "env": "SIZE"},
        "kinds": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
}


@pytest.mark.parametrize(
    ("field", "change", "breaks_request", "breaks_response"),
    [
        ("new", {"type": "string"}, False, False),
        ("size", {"maximum": 11}, False, False),
        ("kinds", {"items": {"type": "string", "enum": ["a", "b", "c"]}}, False, False),
        ("size", {"type": "number"}, False, True),
        ("id", {"anyOf": [{"type": "string"}, {"type": "null"}]}, False, True),
        (None, {"required": []}, False, True),
        (None, {"required": ["id", "size"]}, True, False),
        (None, {"properties": {}}, True, True),
        (None, {"additionalProperties": False}, True, True),
        ("size", {"default": 2}, True, True),
        ("size", {"env": "OTHER"}, True, True),
        ("size", {"maximum": 9}, True, True),
        ("size", {"minimum": 0}, True, True),
        ("id", {"type": "integer"}, True, True),
        ("id", {"pattern": "a+"}, True, True),
        ("id", {"const": "a"}, True, True),
        ("kinds", {"items": {"type": "string", "enum": ["a"]}}, True, True),
        ("note", {"anyOf": [{"type": "string"}]}, True, True),
    ],
)
def test_the_comparison_allows_only_additions(field, change, breaks_request, breaks_response):
    changed = copy.deepcopy(SCHEMA)
    (changed["properties"].setdefault(field, {}) if field else changed).update(change)
    assert any(broken_schema(SCHEMA, changed, "schema")) == breaks_request
    assert any(broken_schema(SCHEMA, changed, "schema", is_response=True)) == breaks_response
