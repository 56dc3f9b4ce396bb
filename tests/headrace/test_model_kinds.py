"""Images, scores and hybrid models through the whole service, as real processes."""

import json
import sqlite3
from contextlib import closing

import openai
import pytest
from transformers import AutoModelForSequenceClassification

from jobs.model.attempt import Checkpoint
from tests.support.api_client import chat, text_of
from tests.support.architectures import save_tiny
from tests.support.batches import Batches
from tests.support.tables import csv_text, read_rows
from tests.support.tiny_model import save_tokenizer
from tests.support.tiny_vision import asking, data_url, file_of, noise_image, save_vision_model
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_vision_model(folder / "vision", "llava")
    for name, labels in (("reranker", 1), ("classifier", 3)):
        config = {"num_labels": labels, "is_decoder": False}
        save_tiny(folder / name, "bert", AutoModelForSequenceClassification, **config)
        save_tokenizer(folder / name)
    return folder


def run_batch(stock, endpoint, bodies):
    lines = (json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies))
    batches = Batches(stock)
    batch = batches.create("\n".join(lines).encode(), endpoint=endpoint)
    batches.wait_until(batch, lambda now: now.status == "completed")
    output, errors = batches.files(batch)
    return sorted(output + errors, key=lambda result: result["custom_id"])


def test_each_endpoint_finds_its_model_and_takes_jobs_and_batch_lines(headrace, models, tmp_path):
    named = [f"--model={name}={models / name}" for name in ("vision", "reranker", "classifier")]
    options = "--port", 0, "--data-dir", tmp_path, "--dtype", "float32"
    client = headrace("serve", *options, *named).client()
    search = {"query": "q", "documents": ["a", "bb", "ccc"], "top_n": 2}
    texts = {"input": ["a", "b"]}
    with client.openai() as stock:
        for endpoint, body, field in (
            ("/v1/rerank", search, "results"),
            ("/v1/classify", texts, "data"),
        ):
            direct = client.post(endpoint, json=body).raise_for_status().json()
            job = client.ended(
                client.post("/v1/jobs", json={"endpoint": endpoint, "body": body}).json()
            )
            (line,) = run_batch(stock, endpoint, [body])
            assert len(direct[field]) == 2
            assert direct == job["result"] == line["response"]["body"]

        first, second = noise_image(0), noise_image(1)
        bodies = [
            asking(image, "Hi", logprobs=True) for image in (first, second, file_of(first)[:200])
        ]
        cached = [client.run(body, cache=True)["result"]["choices"] for body in 2 * bodies[:2]]
        assert cached[0] == cached[2] != cached[1] == cached[3]
        *good, broken = run_batch(stock, "/v1/chat/completions", bodies)
        assert [line["response"]["body"]["choices"] for line in good] == cached[:2]
        assert "Image 1 is broken" in json.dumps(broken)

        parts = [
            {"type": "input_image", "image_url": data_url(file_of(first))},
            {"type": "input_text", "text": "Hi"},
        ]
        ask = {"model": "vision", "max_output_tokens": 6, "temperature": 0}
        response = stock.responses.create(input=[{"role": "user", "content": parts}], **ask)
        assert response.output_text == cached[0][0]["message"]["content"]
        later = stock.responses.create(input="And?", previous_response_id=response.id, **ask)
        assert later.usage.input_tokens_details.cached_tokens >= 16
        parts[0]["image_url"] = f"{client.base_url}/cat.png"
        with pytest.raises(openai.BadRequestError, match="--image-urls"):
            stock.responses.create(input=[{"role": "user", "content": parts}], **ask)


@pytest.mark.long
def test_map_takes_paths_and_runs_a_row_again_when_its_image_changes(headrace, models, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for seed, name in enumerate(("a.png", "b.png")):
        noise_image(seed).save(photos / name)
    (photos / "notes.png").write_text("Not an image")
    paths = [
        "photos/a.png",
        str(photos / "b.png"),
        "photos\\a.png ",
        "photos/none.png",
        "photos/notes.png",
    ]
    (table := tmp_path / "in.csv").write_text(csv_text([["photo"], *([path] for path in paths)]))
    command = "map", table, "--image", "photo", "--prompt", "What is it?", "--choices", "cat,dog"
    command += "--model", models / "vision", "--output", (output := tmp_path / "out.csv")
    assert headrace(*command).wait() == 1
    a, b, same, missing, text = read_rows(output)
    assert a["confidence"] == same["confidence"] != b["confidence"]
    assert ("no file" in missing["error"], "not a JPEG" in text["error"]) == (True, True)

    noise_image(1).save(photos / "a.png")
    assert headrace(*command).wait() == 1
    assert float(read_rows(output)[0]["confidence"]) == pytest.approx(
        float(b["confidence"]), abs=1e-5
    )


@pytest.mark.long
def test_a_hybrid_models_answer_is_the_same_after_its_workers_death(headrace, tmp_path, faults):
    save_tiny(model := tmp_path / "hybrid", "qwen3_5_text")
    save_tokenizer(model)
    options = "--port", 0, "--model", model, "--data-dir", tmp_path / "data", "--dtype", "float32"
    options += "--lease-seconds", 3, "--checkpoint-seconds", 0.1
    body, first = chat(max_tokens=100, ignore_eos=True), headrace("serve", *options, env=faults.env)
    undisturbed = first.client().run(body)

    faults.hang.write_text("40")
    job = first.client().submit(body)
    with closing(sqlite3.connect(tmp_path / "data" / "headrace.db")) as database:
        query = "SELECT checkpoint FROM jobs WHERE checkpoint IS NOT NULL"

        def saved_tokens():
            rows = database.execute(query).fetchall()
            return [len(Checkpoint.read(json.loads(text)).progress[0].tokens) for (text,) in rows]

        eventually(lambda: saved_tokens() == [40])
    first.kill_with_engine()
    faults.hang.unlink()
    job = headrace("serve", *options, env=faults.env).client().ended(job)
    assert (text_of(job), job["attempts"]) == (text_of(undisturbed), 2)
    assert faults.num_generated() == 2 * 100
