"""What reaches an upstream server, and what comes back from it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs.model.bodies import PASS_THROUGH_BODIES
from jobs.model.errors import Refusal
from tests.support.api_client import chat, text_of
from tests.support.batches import line, numbered
from tests.support.queue import MODEL, SPARE
from tests.support.upstream import END, REMOTE, USAGE, ScriptedServer, always, chunk, completion
from tests.support.waiting import eventually

pytestmark = pytest.mark.stacks("embedded")

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}


def test_the_servers_own_parameters_reach_it_and_its_own_fields_come_back(client, server, worker):
    reply = completion({"content": "A cat.", "reasoning": "Fur."}, timings={"ms": 3.5})
    server.script = always(reply)
    body = chat([IMAGE], temperature=7.5, mirostat=2, top_k=None, extra={"deep": [1.0]})
    job = client.run(body | {"model": MODEL})
    (call,) = server.calls
    assert call.body == body | {"model": REMOTE}
    assert job["result"] == reply | {"id": f"chatcmpl-{job['id'][4:]}", "model": MODEL}


def test_an_image_is_not_estimated_by_its_bytes():
    body = PASS_THROUGH_BODIES["/v1/chat/completions"].read(chat([IMAGE], max_tokens=10))
    assert 500 < body.estimate.tokens < 550


def test_a_model_with_a_local_worker_keeps_the_full_checks(client, queue, start_worker):
    queue.add_worker(model=SPARE)
    start_worker()
    start_worker(name=SPARE)
    assert client.post_job(chat(model=MODEL, mirostat=2)).status_code == 202
    refused = client.post_job(chat(model=SPARE, mirostat=2))
    assert refused.json()["error"]["param"] == "body.mirostat"


def test_what_the_queue_needs_is_still_checked(client, worker):
    assert client.post_job(chat(stream="yes")).json()["error"]["param"] == "body.stream"
    assert client.post_job(chat(model=["tiny"])).json()["error"]["param"] == "body.model"


def test_completions_and_embeddings_go_to_their_own_routes(client, server, worker):
    assert text_of(client.run({"prompt": [1, 2]}, endpoint="/v1/completions")) == "!"
    job = client.run({"input": "a", "normalize": False}, endpoint="/v1/embeddings")
    assert job["result"]["data"][0]["embedding"] == [0.5, 1.5]
    assert [call.path for call in server.calls] == ["/v1/completions", "/v1/embeddings"]


def test_a_batch_passes_through_and_counts_its_usage(batches, queue, server, worker):
    streamed = line("streamed", stream=True, stream_options={"include_usage": True})
    batch = batches.create([*numbered(40, mirostat=2), streamed])
    queue.step_batches()
    ended = batches.ended(batch)
    output, errors = batches.files(batch)
    texts = [item["response"]["body"]["choices"][0]["message"]["content"] for item in output]
    assert (texts, errors) == ([f"Re: Say {item['custom_id']}" for item in output], [])
    assert (len(server.calls), ended.usage.total_tokens) == (41, 410)
    assert not any({"stream", "stream_options"} & call.body.keys() for call in server.calls)


@pytest.mark.parametrize(
    "usage",
    [None, "many", {"prompt_tokens": "7", "prompt_tokens_details": {"cached_tokens": None}}],
)
def test_an_answer_with_no_usable_usage_is_stored_and_cached(client, server, worker, usage):
    server.script = always(completion("Yes.", usage=usage))
    first, second = client.run(chat(), cache=True), client.run(chat(), cache=True)
    assert (text_of(first), text_of(second), len(server.calls)) == ("Yes.", "Yes.", 1)


def test_the_cache_tells_apart_parameters_that_only_the_server_knows(client, server, worker):
    random = {"temperature": 1, "seed": -1}
    for body in ({"mirostat": 1}, {"mirostat": 2}, {"mirostat": 1}, random, random):
        client.run(chat(**body), cache=True)
    assert [call.body.get("mirostat") for call in server.calls] == [1, 2, None, None]


def test_default_max_tokens_applies_only_without_a_limit(client, server, start_worker):
    start_worker(default_max_tokens=9)
    for body in (chat(), chat(max_completion_tokens=3)):
        client.run(body)
    assert [call.body.get("max_tokens") for call in server.calls] == [9, None]


def test_the_default_effort_applies_only_if_the_request_sets_none(client, server, start_worker):
    start_worker(reasoning_effort="low")
    switched = chat(chat_template_kwargs={"enable_thinking": False})
    for body in (chat(), chat(reasoning_effort="high"), switched):
        client.run(body)
    assert [call.body.get("reasoning_effort") for call in server.calls] == ["low", "high", None]


def test_another_default_max_tokens_is_another_cache_tag(start_worker):
    workers = [start_worker(default_max_tokens=limit) for limit in (5, 5, 500)]
    first, same, other = (worker._runtime.status.cache_tag for worker in workers)
    assert first == same != other


def test_replicas_share_a_fingerprint_which_follows_the_servers_list(client, server, start_worker):
    def fingerprints():
        return client.get("/v1/models/tiny").json()["fingerprints"]

    start_worker()
    with ScriptedServer() as replica:
        start_worker(replica.url)
        assert len(fingerprints()) == 1
        replica.models = [{"id": REMOTE, "root": "org/fine-tune"}]
        eventually(lambda: len(fingerprints()) == 2)


def test_an_upstream_headrace_keeps_its_fingerprint_until_it_lists_other_weights(
    client, server, worker
):
    def fingerprint():
        return client.get("/v1/models/tiny").json()["fingerprint"]

    def after_listing(root, *weights):
        before, only = fingerprint(), weights[0] if len(weights) == 1 else None
        server.models = [{"id": REMOTE, "root": root, "fingerprint": only, "fingerprints": weights}]
        eventually(lambda: fingerprint() != before)
        return fingerprint()

    first = after_listing("a", "fp_old")
    after_listing("b")  # Changing the root shows when the next list has been read.
    assert after_listing("a") == first
    assert after_listing("a", "fp_old", "fp_new") != first


def test_a_stream_is_passed_on_and_stored_whole(openai_client, client, server, worker):
    def calling(index, **fields):
        return chunk({"tool_calls": [{"index": index, **fields}], "content": None})

    async def script(call):
        return await call.stream(
            chunk({"role": "assistant", "content": None}),
            chunk({"role": "assistant", "reasoning_content": "Hm"}, token_ids=[1]),
            chunk({"role": "assistant", "reasoning_content": "m."}, token_ids=[2]),
            chunk("Other", "length", index=1),
            calling(0, id="a", type="function", function={"name": "f", "arguments": ""}),
            calling(0, id=None, function={"name": None, "arguments": '{"x"'}),
            calling(0, function={"name": "f", "arguments": ": 1}"}),
            calling(0, id="b", type="function", function={"name": "g", "arguments": "{}"}),
            chunk({}, "tool_calls", matched_stop=2),
            {"choices": [], "usage": USAGE, "timings": {"ms": 1}},
            "[DONE]",
        )

    server.script = script
    stream = openai_client.chat.completions.create(
        model=MODEL, **chat(), stream=True, stream_options={"include_usage": True}
    )
    *pieces, last = stream
    deltas = [piece.choices[0].delta for piece in pieces]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hmm."
    assert (last.usage.total_tokens, last.timings, last.model) == (10, {"ms": 1}, MODEL)
    first, second = client.job({"id": stream.response.headers["X-Request-Id"]})["result"]["choices"]
    calls = [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}},
        {"id": "b", "type": "function", "function": {"name": "g", "arguments": "{}"}},
    ]
    message = {"role": "assistant", "content": None, "reasoning_content": "Hmm."}
    assert first == {
        "index": 0,
        "message": message | {"tool_calls": calls},
        "finish_reason": "tool_calls",
        "token_ids": [1, 2],
        "matched_stop": 2,
    }
    assert (second["message"]["content"], second["finish_reason"]) == ("Other", "length")


def test_a_stream_that_ends_with_its_usage_needs_no_done(client, server, worker):
    server.script = lambda call: call.stream(chunk("Yes."), *END[:-1])
    job = client.run(chat(stream=True, mirostat=2))
    assert (text_of(job), job["result"]["usage"]) == ("Yes.", USAGE)
    assert '"content":"Yes."' in client.get(f"/v1/jobs/{job['id']}/events").text


NAMES = st.sampled_from(
    [
        *("messages", "prompt", "input", "content", "text", "type", "role", "n", "max_tokens"),
        *("tools", "tool_calls", "tool_choice", "format", "reasoning", "include", "instructions"),
        *("seed", "stream_options", "function_call", "input_image"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(st.dictionaries(NAMES, VALUES, max_size=5))
def test_any_body_is_refused_or_gets_an_estimate_that_can_be_stored(given_body):
    for kind in PASS_THROUGH_BODIES.values():
        try:
            body = kind.read(given_body)
        except Refusal:
            continue
        assert 0 < body.estimate.tokens < 2**31


LABELS = {"choice": ["no", "yes"], "choice_probabilities": True}


@pytest.mark.parametrize(
    ("written", "content"),
    [('{ "answer": "yes" }', "yes"), ('{"answer": "y', '{"answer": "y'), ("Maybe", "Maybe")],
)
def test_a_server_with_no_choice_probabilities_is_held_to_a_schema(
    client, server, worker, written, content
):
    server.script = always(completion(written))
    (choice,) = client.run(chat(**LABELS))["result"]["choices"]
    assert (choice["message"]["content"], choice["choice_probabilities"]) == (content, None)
    (call,) = server.calls
    assert call.body.keys().isdisjoint(LABELS)
    schema = call.body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["answer"]["enum"] == LABELS["choice"]


def test_another_headrace_is_asked_for_choice_probabilities(client, server, start_worker):
    server.models = [{"id": REMOTE, "owned_by": "headrace"}]
    start_worker()
    reply = completion("yes")
    reply["choices"][0]["choice_probabilities"] = found = {"no": 0.25, "yes": 0.75}
    server.script = always(reply)
    assert client.run(chat(**LABELS))["result"]["choices"] == reply["choices"]
    assert server.calls[0].body == chat(**LABELS) | {"model": REMOTE}
    response = client.post("/v1/responses", json={"input": "Hello", **LABELS}).json()
    assert response["choice_probabilities"] == found
