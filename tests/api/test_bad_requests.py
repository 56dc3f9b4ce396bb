"""A bad request gets a 4xx error in OpenAI's format, while harmless variations are accepted."""

import json

import pytest

from tests.support.api_client import chat

TEXT = {"endpoint": "/v1/completions"}
AUDIO = [{"type": "input_audio", "input_audio": {"data": "x", "format": "wav"}}]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def test_a_bad_field_is_named(client):
    for body, fields, param in [
        (None, {}, "body"),
        ("hello", {}, "body"),
        (chat(), {"priority": "urgent"}, "priority"),
        (chat(), {"endpoint": "/v1/images"}, "endpoint"),
        (chat(), {"expires_in": 0}, "expires_in"),
        (chat(), {"metadata": {"big": "x" * 20_000}}, "metadata"),
        ({}, {}, "body.messages"),
        ({"messages": []}, {}, "body.messages"),
        ({"messages": ["hi"]}, {}, "body.messages[0]"),
        ({"messages": [{"role": "robot", "content": ""}]}, {}, "body.messages[0].role"),
        (chat(5), {}, "body.messages[0].content"),
        (chat(AUDIO), {}, "body.messages[0].content[0].type"),
        (chat(temperature=2.1), {}, "body.temperature"),
        (chat(temperature="1"), {}, "body.temperature"),
        (chat(temperature=float("nan")), {}, "body.temperature"),
        (chat(top_p=1.5), {}, "body.top_p"),
        (chat(top_k=10**30), {}, "body.top_k"),
        (chat(max_tokens=0), {}, "body.max_tokens"),
        (chat(max_tokens=True), {}, "body.max_tokens"),
        (chat(repetition_penalty=0), {}, "body.repetition_penalty"),
        (chat(stop=["a", ""]), {}, "body.stop[1]"),
        ({"prompt": ["a", 1]}, TEXT, "body.prompt"),
        (chat("\ud83d"), {}, "body.messages[0].content"),
        (chat(stop=["\udc00"]), {}, "body.stop[0]"),
        (chat(), {"metadata": {"\ud83d": 1}}, "metadata.\\ud83d"),
    ]:
        error = error_of(client.post_job(body, **fields))
        assert error["param"] == param
        assert param in error["message"]
    assert client.get("/v1/jobs").json()["data"] == []


def test_an_unsupported_parameter_that_would_change_the_output_is_refused(client):
    for name, value in {
        "modalities": ["audio"],
        "functions": [{"name": "f"}],
        "web_search_options": {"search_context_size": "low"},
        "temprature": 0,
    }.items():
        error = error_of(client.post_job(chat(**{name: value})))
        assert (error["code"], error["param"]) == ("unsupported_parameter", f"body.{name}")
    error = error_of(client.post_job({"prompt": "", "suffix": "a"}, **TEXT))
    assert error["param"] == "body.suffix"


def test_fields_that_conflict_are_refused_by_name(client):
    tool = {"type": "function", "function": {"name": "f"}}
    only_g = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "g"}}]}
    for param, fields in {
        "guided_choice": {"regex": "a", "guided_choice": ["a"]},
        "guided_json": {"guided_json": "{not JSON"},
        "structured_outputs": {"structured_outputs": {"regex": "a", "json_object": True}},
        "structured_outputs.structural_tag": {"structured_outputs": {"structural_tag": "a"}},
        "tools": {"guided_regex": "a", "tools": [tool]},
        "tool_choice": {
            "tools": [tool],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": only_g},
        },
        "reasoning_effort": {"reasoning": {"effort": "low"}, "reasoning_effort": "high"},
        "skip_special_tokens": {"skip_special_tokens": False},
    }.items():
        assert error_of(client.post_job(chat(**fields)))["param"] == f"body.{param}"


def test_a_response_names_the_item_or_tool_that_it_cannot_take(client):
    for param, fields in {
        "input[0]": {"input": [{"type": "item_reference", "id": "msg_1"}]},
        "input[0].output": {"input": [{"type": "function_call_output", "call_id": "a"}]},
        "tools[0]": {"tools": [{"type": "web_search"}]},
        "tool_choice": {"tool_choice": "required"},
    }.items():
        response = client.post("/v1/responses", json={"input": "?"} | fields)
        assert error_of(response)["param"] == param


def test_parameters_that_have_no_effect_are_accepted(client):
    body = chat(n=1, stream=False, tools=[], stop=None, user="u", response_format={"type": "text"})
    assert client.post_job(body).status_code == 202


def test_a_body_that_is_not_a_json_object_is_refused(client):
    for content in (
        b" ",
        b"{",
        b"[1]",
        b"null",
        b"a=1",
        b'{"a": "\xff"}',
        b'{"a":' + b"9" * 5000 + b"}",
    ):
        assert error_of(client.post("/v1/jobs", content=content))["code"] == "invalid_json"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_in_a_windows_encoding_is_accepted(client, encoding):
    text = json.dumps({"body": chat(), "metadata": {"é": "🙂"}}, ensure_ascii=False, indent=1)
    response = client.post("/v1/jobs", content=text.replace("\n", "\r\n").encode(encoding))
    assert response.json()["metadata"] == {"é": "🙂"}


def test_nesting_is_limited(client):
    def nested(depth):
        value = "[" * (depth - 2) + "]" * (depth - 2)
        return client.post(
            "/v1/jobs", content=f'{{"body": {json.dumps(chat())}, "metadata": {{"x": {value}}}}}'
        )

    assert nested(64).status_code == 202
    assert error_of(nested(65))["code"] == error_of(nested(100_000))["code"] == "request_too_deep"


@pytest.mark.parametrize("chunked", [False, True])
def test_size_is_limited(client, chunked):
    content = json.dumps({"body": chat("x" * 8 * 2**20)}).encode()
    response = client.post("/v1/jobs", content=iter([content]) if chunked else content)
    assert "--max-request-bytes" in error_of(response, 413)["message"]


def test_bad_query_parameters_and_unknown_routes_are_refused(client):
    for url, param in {
        "/v1/jobs/job_1?wait=61": "wait",
        "/v1/jobs/job_1?wait=nan": "wait",
        "/v1/jobs?limit=0": "limit",
        "/v1/jobs?status=done": "status",
        "/v1/jobs?after=%00": "after",
    }.items():
        assert error_of(client.get(url))["param"] == param
    assert error_of(client.get("/v1/nothing"), 404)["code"] == "unknown_url"
    assert error_of(client.put("/v1/jobs"), 405)["code"] == "method_not_allowed"
