"""`headrace serve` as a real process, with a real model."""

from pathlib import Path

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.api_client import chat, endless, text_of
from tests.support.commands import Command
from tests.support.servers import has_ended
from tests.support.tiny_model import save_weights
from tests.support.waiting import eventually

ONE_SLOT = ("--max-batch-size", 1, "--dtype", "float32")


def serve(tiny_model, folder, *options):
    return "serve", "--port", 0, "--model", f"tiny={tiny_model}", "--data-dir", folder, *options


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    # This KV cache holds 30,720 tokens, which is less than the model's context.
    options = (*ONE_SLOT, "--kv-cache-mb", 15)
    with Command(*serve(tiny_model, tmp_path_factory.mktemp("data"), *options)) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.mark.long
def test_the_start_up_line_names_the_tuned_path(server):
    server.wait_for(
        r"Serving tiny: device cpu.*backend cpu, instruction set \w+, dtype float32, KV cache 15 M"
    )


def test_only_the_engine_loads_torch(shared_server):
    assert shared_server.client().run(chat(max_tokens=3))["status"] == "completed"
    assert "libtorch" not in Path(f"/proc/{shared_server.process.pid}/maps").read_text()
    assert "PyTorch" not in shared_server.output


def test_a_chat_job_gives_the_answer_of_transformers(client, tiny_model):
    body, tokenizer = chat("日本 🙂\0", max_tokens=40), AutoTokenizer.from_pretrained(tiny_model)
    prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)[
        "input_ids"
    ]
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=40)[0, len(prompt) :]

    result = ChatCompletion.model_validate(client.run(body)["result"])
    assert result.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (
        len(prompt),
        len(tokens),
    )


def test_a_text_job_stops_at_its_stop_string(client):
    body = {"prompt": "Once", "temperature": 0, "ignore_eos": True, "max_tokens": 200}
    whole = text_of(client.run(body, endpoint="/v1/completions"))
    stop = whole[20:24]
    job = client.run(body | {"stop": stop, "max_tokens": 30_000}, endpoint="/v1/completions")
    (choice,) = Completion.model_validate(job["result"]).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_cached_tokens_are_reported(client):
    usages = [client.run(chat("q" * 100, max_tokens=1))["result"]["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 112]


def test_a_seed_repeats_its_answer(client):
    def answer(seed):
        return text_of(client.run(chat(temperature=1, seed=seed, max_tokens=30, ignore_eos=True)))

    assert answer(1) == answer(1) != answer(2)


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        ("x" * 40_000, "context_length_exceeded", "the context holds"),
        ("x" * 31_000, "context_length_exceeded", "the KV cache holds"),
        ("refuse", "invalid_prompt", "not that"),
    ],
    ids=["context", "cache", "template"],
)
def test_a_job_that_cannot_run_fails_alone(client, content, code, cause):
    bad, good = client.submit(chat(content)), client.submit(chat(max_tokens=3))
    bad = client.ended(bad)
    assert (bad["status"], bad["error"]["code"]) == ("failed", code)
    assert cause in bad["error"]["message"]
    assert client.ended(good)["status"] == "completed"


def test_a_cancel_frees_the_slot_for_the_highest_priority(client):
    blocker = client.started(client.submit(endless()))
    low, normal, high = (
        client.submit(chat(max_tokens=20), priority=p) for p in ("low", "normal", "high")
    )
    client.ended(high)  # The high-priority job runs even though `blocker` holds the only slot.
    assert client.cancel(blocker)["status"] == "cancelled"
    assert client.ended(normal)["started_at"] < client.ended(low)["started_at"]


def test_an_engine_that_dies_is_replaced_and_its_job_runs_again(server, client):
    job = client.started(client.submit(endless()))
    server.engine().kill()
    eventually(lambda: client.job(job)["attempts"] == 2)
    client.cancel(job)
    assert client.run(chat(max_tokens=3))["status"] == "completed"


@pytest.mark.long
def test_jobs_survive_a_stop_and_a_kill(headrace, tiny_model, tmp_path):
    command = serve(tiny_model, tmp_path, *ONE_SLOT, "--lease-seconds", 600)
    client = (server := headrace(*command)).client()
    done = client.run(chat(max_tokens=5))
    running = client.started(client.submit(endless()))
    waiting = client.submit(chat(max_tokens=5))
    assert server.stop() == 0
    assert "Traceback" not in server.output

    client = (server := headrace(*command)).client()
    assert client.started(running)["attempts"] == 1  # A clean stop costs no attempt.
    engine = server.engine()
    server.kill()
    eventually(lambda: has_ended(engine))

    other = headrace("serve", "--port", 0, "--model", f"new={tiny_model}", "--data-dir", tmp_path)
    other.wait_for("Jobs wait for the model 'tiny'")
    other.stop()

    client = headrace(*command).client()
    assert client.job(done) == done
    # The restarted server retries the job at once, without waiting out the 600-second lease.
    eventually(lambda: client.job(running)["attempts"] == 2)
    client.cancel(running)
    assert text_of(client.ended(waiting)) == text_of(done)


@pytest.mark.long
def test_int8_with_a_draft_model_answers_as_int8_alone(headrace, client, tiny_model, tmp_path):
    save_weights(tmp_path / "draft", num_hidden_layers=1, intermediate_size=16)
    speculating = headrace(
        *serve(
            tiny_model, tmp_path / "a", "--quantize", "int8", "--draft-model", tmp_path / "draft"
        )
    )
    plain = headrace(*serve(tiny_model, tmp_path / "b", "--quantize", "int8", "--no-prompt-lookup"))
    methods = "speculative decoding by prompt lookup, speculative decoding by a draft model"
    speculating.wait_for(f"weights int8.*{methods}")
    plain.wait_for(r"weights int8.*context [\d,]+ run by")
    body = chat("ab" * 20, max_tokens=300, ignore_eos=True)
    clients = speculating.client(), plain.client(), client
    with_draft, without, unquantized = (each.run(body)["result"] for each in clients)
    assert with_draft["choices"] == without["choices"]
    assert with_draft["system_fingerprint"] != unquantized["system_fingerprint"]
