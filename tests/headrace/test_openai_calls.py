"""The official `openai` and LangChain clients, against `serve` with chat and embedding models."""

import json
import re
import socket
from enum import Enum
from typing import Literal

import numpy as np
import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.support.batches import Batches
from tests.support.commands import Command
from tests.support.tiny_encoder import save_encoder
from tests.support.waiting import eventually

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
CHAT = {"model": "chat", "messages": HELLO, "max_tokens": 12, "temperature": 0}
RESPONSE = {"model": "chat", "input": "Hi", "max_output_tokens": 3, "temperature": 0}


class Size(Enum):
    SMALL, LARGE = "small", "large"


class Mill(BaseModel):
    size: Size
    wheels: int = Field(ge=1, le=9)


class River(BaseModel):
    name: str = Field(pattern="^[A-Z][a-z]{2,5}$")
    sea: Literal["North", "Red"] | None
    mills: list[Mill] = Field(max_length=2)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("encoder")), save_encoder(folder)


@pytest.fixture(scope="module")
def client(tiny_model, encoder, tmp_path_factory):
    models = "--model", f"chat={tiny_model}", "--model", f"embed={encoder[0]}"
    place = "--port", 0, "--data-dir", tmp_path_factory.mktemp("data")
    with Command("serve", *models, *place, "--dtype", "float32") as server:
        yield server.client()


@pytest.fixture
def stock(client):
    with client.openai() as stock:
        yield stock


def test_a_synchronous_request_is_a_high_job_and_streams_the_same_choices(stock, client):
    asked = CHAT | {"n": 3, "temperature": 1, "seed": 4, "logprobs": True, "top_logprobs": 2}
    asked["messages"] = [{"role": "developer", "content": "Be brief. " * 5}, *HELLO]
    whole = stock.chat.completions.create(**asked, user="u", store=False, service_tier="auto")
    job = client.job({"id": whole._request_id})
    assert (job["priority"], job["result"]["id"]) == ("high", whole.id)
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (
        whole.usage.prompt_tokens
        == stock.chat.completions.create(**asked | {"n": 1}).usage.prompt_tokens
    )

    *chunks, last = stock.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [entry for c in own for entry in c.logprobs.content] == choice.logprobs.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)


def test_parse_returns_the_object(stock):
    parsed = stock.chat.completions.parse(model="chat", messages=HELLO, response_format=River, n=4)
    assert all(isinstance(choice.message.parsed, River) for choice in parsed.choices)


def test_a_request_without_a_model_goes_to_the_one_that_can_answer(client):
    for route, body, model in (
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}, "chat"),
        ("/v1/embeddings", {"input": "Hello"}, "embed"),
    ):
        assert client.post(route, json=body).json()["model"] == model


def test_regex_and_choice(stock):
    def answer(**format_):
        asked = CHAT | {"temperature": 1, "extra_body": format_ | {"ignore_eos": True}}
        (choice,) = stock.chat.completions.create(**asked).choices
        assert choice.finish_reason == "stop"
        return choice.message.content

    assert re.fullmatch(r"\d{3}-\d{2}", answer(regex=r"[0-9]{3}-[0-9]{2}"))
    assert answer(choice=["sí", "no"]) in ("sí", "no")


def test_a_required_call_can_be_parsed_and_sent_back(stock):
    asked = {
        "model": "chat",
        "tools": [openai.pydantic_function_tool(Mill)],
        "tool_choice": "required",
    }
    with stock.chat.completions.stream(messages=HELLO, **asked) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Mill)
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    assert stock.chat.completions.parse(messages=messages, **asked).choices[0].message.tool_calls


def test_an_evaluation_harness_scores_prompts(client):
    def complete(**body):
        asked = {"model": "chat", "temperature": 0, "logprobs": 1} | body
        return client.post("/v1/completions", json=asked).raise_for_status().json()

    prompt = [0, *range(70, 110)]
    (free,) = complete(prompt=prompt, max_tokens=1, logit_bias={"69": 100})["choices"]
    scored = complete(prompt=[[*prompt, 69], [0, 70]], max_tokens=0, echo=True)
    first, second = (choice["logprobs"] for choice in scored["choices"])
    assert first["token_logprobs"][-1] == pytest.approx(free["logprobs"]["token_logprobs"][0])
    assert (first["tokens"][-1], free["text"], scored["usage"]["completion_tokens"]) == (
        "c",
        "c",
        0,
    )
    assert second["token_logprobs"] == [None, first["token_logprobs"][1]]
    (echo,) = complete(prompt="né", max_tokens=1, echo=True, logit_bias={"69": 100})["choices"]
    assert (echo["text"], echo["logprobs"]["text_offset"]) == ("néc", [0, 0, 1, 1, 2])
    assert echo["logprobs"]["tokens"] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", "c"]


def test_embeddings(client, encoder):
    texts = ["The Nile", "a", "A mill stands by the weir."]
    with client.openai() as stock:
        # The client asks for base64 embeddings, which its own response type does not allow.
        stock._strict_response_validation = False
        made = stock.embeddings.create(model="embed", input=texts)
    np.testing.assert_allclose(
        [e.embedding for e in made.data], encoder[1].encode(texts), atol=1e-4
    )


def test_responses_wait_stream_and_parse(stock):
    asked = {"model": "chat", "input": "Hello", "temperature": 0, "max_output_tokens": 12}
    whole = stock.responses.create(**asked, metadata={"a": "b"})
    assert whole.output_text == stock.chat.completions.create(**CHAT).choices[0].message.content
    assert (whole.status, whole.usage.output_tokens, whole.metadata) == (
        "incomplete",
        12,
        {"a": "b"},
    )
    assert stock.responses.retrieve(whole.id) == whole
    events = list(stock.responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type.endswith(".delta")) == whole.output_text
    history = [*HELLO, *whole.output, *HELLO]
    parsed = stock.responses.parse(
        model="chat", input=history, instructions="Hi", text_format=River
    )
    assert isinstance(parsed.output_parsed, River)
    stock.responses.delete(whole.id)
    with pytest.raises(openai.NotFoundError):
        stock.responses.retrieve(whole.id)


@pytest.mark.parametrize("created_as_stream", [True, False])
def test_responses_stream_on_a_background_response(stock, created_as_stream):
    asked = {
        "model": "chat",
        "input": "Hello",
        "background": True,
        "extra_body": {"regex": "[a-z]{30}"},
    }
    if created_as_stream:
        with stock.responses.stream(**asked) as stream:
            queued = next(iter(stream)).response  # The client hangs up after one event.
    else:
        queued = stock.responses.create(**asked)
    assert queued.background
    with stock.responses.stream(response_id=queued.id, starting_after=0) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        assert stream.get_final_response().output_text == text
    assert re.fullmatch("[a-z]{30}", text)
    assert stock.responses.retrieve(queued.id).status == "completed"


def test_langchain_works_unchanged(client):
    model = ChatOpenAI(model="chat", base_url=str(client.base_url.join("/v1")), api_key="unused")
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            model.with_structured_output(Mill, method=method, strict=True).invoke("Hi"), Mill
        )
    brief = model.bind(temperature=0, max_tokens=20)
    pieces = [chunk.content for chunk in brief.stream("Hello")]
    assert "".join(pieces) == brief.invoke("Hello").content
    assert len(pieces) > 1
    assert isinstance(list(model.with_structured_output(River).stream("Hello"))[-1], River)


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_hangs_up_frees_the_slot(client, stream):
    body = CHAT | {"max_tokens": 32_000, "ignore_eos": True, "stream": stream}

    def newest_status():
        return next((job["status"] for job in client.get("/v1/jobs").json()["data"]), None)

    if stream:
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            next(response.iter_lines())
    else:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
            text = json.dumps(body)
            head = f"Host: localhost\r\nContent-Length: {len(text)}"
            caller.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
            # A caller who hangs up before the server has read the request leaves no job to cancel.
            eventually(lambda: newest_status() == "in_progress")
    eventually(lambda: newest_status() == "cancelled")


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    }


def chain(length):
    return {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (schema_format({"type": "banana"}), "cannot be enforced.*banana"),
        (schema_format({"$ref": "#/$defs/gone"}), "cannot be enforced.*gone"),
        (schema_format({"type": "integer", "minimum": 5, "maximum": 4}), "cannot be enforced"),
        (schema_format({"$ref": "#/$defs/d0", "$defs": chain(3500)}), "cannot be enforced.*d3500"),
        (schema_format({"$ref": "#/$defs/d0", "$defs": chain(20_000)}), "the limit is 524,288"),
        ({"regex": "(?=a)b"}, "cannot be enforced"),
        ({"regex": "a", "choice": ["a"]}, "choice: It cannot be given together with regex"),
        ({"model": "embed"}, "only makes embeddings"),
        ({"messages": [{"role": "user", "content": "refuse"}]}, "not that"),
        (
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "takes only text",
        ),
        ({"min_tokens": 13}, "min_tokens is 13"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"logit_bias": {"259": 1}}, "the token 259"),
        ({"top_logprobs": 2}, "needs logprobs"),
    ],
)
def test_a_bad_request_is_a_400_with_its_cause(client, changes, cause, stream):
    response = client.post("/v1/chat/completions", json=CHAT | changes | {"stream": stream})
    assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
    assert re.search(cause, response.json()["error"]["message"])


def test_a_huge_maximum_at_worst_fails_its_job(client):
    for maximum in (10**18, 10**30, 1e300):
        body = CHAT | schema_format({"type": "integer", "minimum": 0, "maximum": maximum})
        assert client.post("/v1/chat/completions", json=body).status_code in (200, 400)


@pytest.mark.parametrize(
    ("endpoint", "good", "bad"),
    [
        ("/v1/embeddings", {"model": "embed", "input": ["a", "bc"]}, {"input": "x" * 99}),
        ("/v1/responses", RESPONSE, {"regex": "("}),
        ("/v1/chat/completions", CHAT | {"n": 2, "choice": ["a", "b"]}, {"model": "embed"}),
    ],
)
def test_each_endpoint_runs_as_batch_lines(client, stock, endpoint, good, bad):
    bodies = {"good": good, "duplicate": good, "bad": good | bad}
    lines = (json.dumps({"custom_id": name, "body": body}) for name, body in bodies.items())
    batches = Batches(stock)
    batch = batches.create("\n".join(lines).encode(), endpoint=endpoint, cache=True)
    done = batches.wait_until(batch, lambda now: now.status == "completed")
    assert (done.request_counts.completed, done.request_counts.failed) == (2, 1)
    line = json.loads(stock.files.content(done.output_file_id).text.splitlines()[0])
    usage = client.post(endpoint, json=good).json()["usage"]
    assert line["response"]["body"]["usage"]["total_tokens"] == usage["total_tokens"]
    assert done.usage.total_tokens == 2 * usage["total_tokens"]
