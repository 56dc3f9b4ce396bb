"""The Responses API on a server that has only chat completions."""

import pytest

from tests.support.queue import MODEL
from tests.support.upstream import END, REMOTE, always, chunk, completion
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded")

TOOL = {"type": "function", "name": "depth", "parameters": {"type": "object"}, "strict": True}
CALL = {"id": "call_1", "type": "function", "function": {"name": "depth", "arguments": "{}"}}


def test_a_request_becomes_the_chat_request_that_means_the_same(openai_client, server, worker):
    image = {"type": "input_image", "image_url": "data:,", "detail": "low"}
    openai_client.responses.create(
        model=MODEL,
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": "Use metres."},
            {"role": "user", "content": [{"type": "input_text", "text": "How deep?"}, image]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"type": "function_call", "call_id": "call_1", "name": "depth", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "call_1", "output": "9"},
        ],
        tools=[TOOL],
        tool_choice={"type": "function", "name": "depth"},
        text={"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}},
        reasoning={"effort": "low"},
        max_output_tokens=20,
        metadata={"mine": "1"},
        store=False,
        extra_body={"top_k": 3},
    )
    (call,) = server.calls
    parts = [
        {"type": "text", "text": "How deep?"},
        {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}},
    ]
    function = {"name": "depth", "parameters": {"type": "object"}, "strict": True}
    schema = {"name": "n", "schema": {"type": "integer"}}
    assert call.path == "/v1/chat/completions"
    assert call.body == {
        "model": REMOTE,
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "system", "content": "Use metres."},
            {"role": "user", "content": parts},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "9"},
        ],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "depth"}},
        "response_format": {"type": "json_schema", "json_schema": schema},
        "reasoning_effort": "low",
        "max_tokens": 20,
        "top_k": 3,
    }


def test_reasoning_text_and_calls_become_output_items(openai_client, server, worker):
    message = {"content": "Let me look.", "reasoning": "Hmm.", "tool_calls": [CALL]}
    server.script = always(completion(message, "tool_calls", timings={"ms": 1}))
    created = openai_client.responses.create(model=MODEL, input="?", tools=[TOOL], background=True)
    retrieve = openai_client.responses.retrieve
    response = eventually(lambda: (now := retrieve(created.id)).status == "completed" and now)
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hmm.", "Let me look.")
    assert (call.call_id, call.name, call.arguments) == ("call_1", "depth", "{}")
    assert (response.usage.output_tokens, response.timings) == (3, {"ms": 1})
    assert [tool.name for tool in response.tools] == ["depth"]


def test_a_previous_response_is_sent_as_messages(openai_client, server, worker):
    server.script = always(completion({"content": "Nine."}))
    first = openai_client.responses.create(model=MODEL, input="How deep?")
    openai_client.responses.create(model=MODEL, input="Why?", previous_response_id=first.id)
    assert server.calls[1].body == {
        "model": REMOTE,
        "messages": [
            {"role": "user", "content": "How deep?"},
            {"role": "assistant", "content": [{"type": "text", "text": "Nine."}]},
            {"role": "user", "content": "Why?"},
        ],
    }


def test_an_answer_at_its_limit_is_incomplete(openai_client, server, worker):
    server.script = always(completion({"content": None, "reasoning_content": "Hm"}, "length"))
    response = openai_client.responses.create(model=MODEL, input="?")
    assert response.status == "incomplete"
    assert (response.incomplete_details.reason, response.output_text) == ("max_output_tokens", "")


def test_the_stock_client_rebuilds_a_streamed_response(openai_client, server, worker):
    server.script = lambda call: call.stream(
        chunk({"role": "assistant"}),
        *(chunk({"reasoning_content": text}) for text in ("Hm", "m.")),
        *map(chunk, ("Nine ", "metres.")),
        chunk({"tool_calls": [CALL | {"index": 0}]}),
        *END,
    )
    with openai_client.responses.stream(model=MODEL, input="?", tools=[TOOL]) as stream:
        deltas = [(e.output_index, e.delta) for e in stream if e.type.endswith(".delta")]
        response = stream.get_final_response()
    assert deltas == [(0, "Hm"), (0, "m."), (1, "Nine "), (1, "metres."), (2, "{}")]
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert response.output_text == "Nine metres."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("conversation", "conv_1"),
        ("tools", [{"type": "web_search"}]),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]),
        ("include", ["message.output_text.logprobs"]),
        ("logprobs", True),
        ("text", "plain"),
    ],
)
def test_what_chat_cannot_express_is_refused(client, worker, name, value):
    reply = client.post("/v1/responses", json={"input": "?"} | {name: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
