"""Reasoning, tools and stored conversations, with the `openai` client and a model that reasons."""

import json

import openai
import pytest

from tests.support import thinking_model
from tests.support.batches import Batches
from tests.support.commands import Command
from tests.support.thinking_model import ANSWER, REASONING

ASK = {"model": "thinker", "temperature": 0}
HELLO = [{"role": "user", "content": "Hello"}]
PLACE = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": PLACE, "strict": True}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = thinking_model.save(tmp_path_factory.mktemp("thinker"))
    place = "--port", 0, "--data-dir", tmp_path_factory.mktemp("data")
    options = "--model", f"thinker={folder}", "--reasoning-effort", "thinker=low"
    with Command("serve", *options, *place) as server:
        yield server.client()


@pytest.fixture
def stock(client):
    with client.openai() as stock:
        yield stock


def test_chat_has_its_reasoning_apart_from_its_label(stock):
    asked = ASK | {"messages": HELLO, "n": 2, "extra_body": {"guided_choice": ["no", "yes"]}}
    answer = stock.chat.completions.create(**asked)
    assert {(c.message.reasoning_content, c.message.content) for c in answer.choices} == {
        (REASONING, ANSWER)
    }
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2 * (len(REASONING) + 3)
    choices = [chunk.choices[0] for chunk in stock.chat.completions.create(**asked, stream=True)]
    deltas = [choice.delta.model_dump() for choice in choices if choice.index == 1]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == REASONING
    assert "".join(delta["content"] or "" for delta in deltas) == ANSWER


def test_a_response_streams_its_reasoning_as_an_item(stock):
    with stock.responses.stream(**ASK, input="Hello", reasoning={"summary": "auto"}) as stream:
        events = list(stream)
    thought = "".join(e.delta for e in events if e.type == "response.reasoning_text.delta")
    kinds = [event.type.removeprefix("response.") for event in events]
    assert kinds.index("output_item.done") < kinds.index("output_text.delta")
    assert kinds.count("output_item.done") == 2
    reasoning, message = (response := events[-1].response).output
    assert (thought, reasoning.content[0].text) == (REASONING, REASONING)
    assert (message.type, response.output_text) == ("message", ANSWER)
    assert response.usage.output_tokens_details.reasoning_tokens == len(REASONING) + 3
    quick = stock.responses.create(**ASK, input="Hello", reasoning={"effort": "none"})
    assert [item.type for item in quick.output] == ["message"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "weather"}], ids=str)
def test_a_response_calls_a_function_and_takes_its_result(stock, choice):
    asked = ASK | {"tools": [WEATHER], "parallel_tool_calls": False}
    with stock.responses.stream(**asked, input=HELLO, tool_choice=choice) as stream:
        added = [e.item.type for e in stream if e.type == "response.output_item.added"]
        first = stream.get_final_response()
    assert added == [item.type for item in first.output] == ["reasoning", "function_call"]
    assert (first.output[1].name, json.loads(first.output[1].arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Snow"}
    sent_back = stock.responses.create(**asked, input=[*HELLO, *first.output, result])
    stored = stock.responses.create(**asked, input=[result], previous_response_id=first.id)
    assert (stored.previous_response_id, stored.output_text) == (first.id, ANSWER)
    assert stored.usage.input_tokens == sent_back.usage.input_tokens > first.usage.input_tokens


def test_a_conversation_outlives_its_earlier_responses(stock, client):
    first = stock.responses.create(**ASK, input="One", instructions="Only for the first.")
    second = stock.responses.create(**ASK, input="Two", previous_response_id=first.id)
    stock.responses.delete(first.id)
    third = stock.responses.create(**ASK, input="Three", previous_response_id=second.id)
    items = list(stock.responses.input_items.list(third.id, order="asc", limit=2))
    texts = [item.content[0].text for item in items]
    assert texts == ["One", REASONING, ANSWER, "Two", REASONING, ANSWER, "Three"]
    assert [item.id for item in stock.responses.input_items.list(third.id)][::-1] == [
        item.id for item in items
    ]
    answer = {"role": "assistant", "content": ANSWER, "reasoning_content": REASONING}
    one, two, three = ({"role": "user", "content": text} for text in ("One", "Two", "Three"))
    same = client.post("/tokenize", json={"messages": [one, answer, two, answer, three]})
    assert third.usage.input_tokens == same.json()["count"]
    with pytest.raises(openai.BadRequestError, match="no response with that id"):
        stock.responses.create(**ASK, input="Two", previous_response_id=first.id)


def test_a_line_of_a_batch_continues_a_response(stock):
    first = stock.responses.create(**ASK, input="One")
    body = ASK | {"input": "Two", "previous_response_id": first.id}
    lines = [
        {"custom_id": "known", "body": body},
        {"custom_id": "unknown", "body": body | {"previous_response_id": "resp_0"}},
    ]
    batches = Batches(stock)
    batch = batches.ended(batches.create(lines, endpoint="/v1/responses"))
    (known,), (unknown,) = batches.files(batch)
    same = stock.responses.create(**body)
    assert known["response"]["body"]["usage"]["input_tokens"] == same.usage.input_tokens
    assert "previous_response_not_found" in json.dumps(unknown)
    assert batch.usage.output_tokens_details.reasoning_tokens == len(REASONING) + 3


def test_a_prompt_is_tokenized_and_detokenized(client, stock):
    found = client.post("/tokenize", json={"prompt": "é<think>", "return_token_strs": True}).json()
    assert (found["count"], found["max_model_len"]) == (4, 32768)
    assert found["token_strs"] == ["<s>", "Ã", "©", "<think>"]
    back = client.post("/detokenize", json={"model": "thinker", "tokens": found["tokens"]})
    assert back.json() == {"prompt": "<s>é<think>"}
    bare = client.post("/tokenize", json={"prompt": "é<think>", "add_special_tokens": False})
    assert bare.json()["tokens"] == found["tokens"][1:]
    for tokens in ([999], [5] * 40_000):
        assert client.post("/detokenize", json={"tokens": tokens}).status_code == 400
    assert client.post("/tokenize", json={}).status_code == 400


def test_an_answer_that_misses_its_schema_fails_its_job_alone(stock):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    asked = ASK | {"messages": HELLO, "extra_body": {"guided_json": schema}}
    with pytest.raises(openai.BadRequestError, match="The answer is not JSON"):
        stock.chat.completions.create(**asked, stop=",")
    assert stock.chat.completions.create(**asked).choices[0].message.content == "[1, 1]"
