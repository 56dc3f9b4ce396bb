"""Tests of embedding requests, with sentence-transformers as the reference for the vectors."""

import base64
import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from gpu_worker.engine.config.reader import read_any_spec
from gpu_worker.engine.errors import RequestError, SetupError
from gpu_worker.engine.models.encoder import attend_by_length, attend_packed
from gpu_worker.engine.request import Request
from gpu_worker.runtime.model_source import ModelSource
from tests.support.api_client import chat
from tests.support.served_model import ServedModel
from tests.support.tiny_encoder import DIMENSIONS, MAX_LENGTH, save_encoder

TEXTS = ["", "a", "b", "The Nile", "日本の川 🙂", "A mill stands by the weir.", "Ünïcode, CAPITALS"]
LONG = "The water ran down the channel to the wheel. " * 60


class EmbeddingModel(ServedModel):
    def respond(self, body, endpoint="/v1/embeddings"):
        return super().respond(body, endpoint)

    def embed(self, texts, **body):
        return np.array(
            [each["embedding"] for each in self.respond({"input": texts, **body})["data"]]
        )


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    reference_model = save_encoder(folder := tmp_path_factory.mktemp("encoder"))
    return EmbeddingModel(folder, dtype="float32"), reference_model


@pytest.mark.parametrize(
    "name", ["all-MiniLM-L6-v2", pytest.param("all-mpnet-base-v2", marks=pytest.mark.long)]
)
def test_a_real_model_matches_in_float32_and_in_the_default_dtype(name):
    folder = ModelSource.parse(f"sentence-transformers/{name}").fetch(read_any_spec)
    texts = [*TEXTS, LONG * 9, " " * 60_000 + "The Nile", f"data:{'A' * 8000} The Nile"]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts)
    for dtype, min_similarity in (("float32", 0.999999), ("auto", 0.9995)):
        actual = EmbeddingModel(folder, dtype=dtype).embed(texts, truncate=True)
        assert (actual * expected).sum(1).min() >= min_similarity


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("model_type", "pooling", "options"),
    [
        ("bert", "cls", {}),
        ("bert", "max", {"normalizes": False}),
        ("bert", "lasttoken", {"prompts": {"query": "q: "}, "default_prompt_name": "query"}),
        ("roberta", "mean", {}),
        ("xlm-roberta", "mean_sqrt_len_tokens", {"normalizes": False}),
        ("bert", ("cls", "weightedmean"), {"truncate_dim": 40, "normalizes": False}),
        ("bert", "mean", {"has_dense": True}),
        ("mpnet", "mean", {}),
        ("modernbert", "mean", {}),
        ("qwen3", "lasttoken", {}),
        ("t5", "mean", {"has_dense": True}),
    ],
)
def test_each_architecture_and_pooling_mode_matches(
    tmp_path, backend, model_type, pooling, options
):
    reference_model = save_encoder(tmp_path, model_type, pooling, **options)
    model = EmbeddingModel(tmp_path, backend=backend, dtype="float32", max_batch_tokens=30)
    actual = model.embed([*TEXTS, LONG], truncate=True)
    np.testing.assert_allclose(actual, reference_model.encode([*TEXTS, LONG]), atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_named_prompt_goes_before_the_text(tmp_path, include_prompt):
    oracle = save_encoder(tmp_path, include_prompt=include_prompt, prompts={"query": "Find: "})
    model = EmbeddingModel(tmp_path)
    for name, encode in (("query", oracle.encode_query), ("document", oracle.encode_document)):
        np.testing.assert_allclose(
            model.embed(TEXTS[1:], prompt_name=name), encode(TEXTS[1:]), atol=1e-4
        )
    with pytest.raises(RequestError, match="prompt_name should be one of: query, document"):
        model.embed("a", prompt_name="passage")


def test_a_shortened_embedding_in_base64_matches(tiny):
    model, reference_model = tiny
    response = model.respond({"input": "Nile", "encoding_format": "base64", "dimensions": 8})
    actual = np.frombuffer(base64.b64decode(response["data"][0]["embedding"]), "<f4")
    expected = reference_model.encode("Nile", truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert response["usage"] == {"prompt_tokens": 5, "total_tokens": 5}


def test_token_ids_embed_the_same_as_their_text(tiny):
    model, _ = tiny
    tokens = model.loaded.tokenizer.encode_sentence("Nile", truncate=False)
    assert model.embed(tokens).tolist() == model.embed([tokens]).tolist()
    assert model.embed(tokens).tolist() == model.embed("Nile").tolist()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": ["a", "b" * MAX_LENGTH]}, "Input 1 is longer than the 40 tokens.*truncate"),
        ({"input": "b" * 10**6}, "Input 0 is longer"),
        ({"input": [5] * 41}, "Input 0 is longer"),
        ({"input": [259]}, "the token 259"),
        ({"input": "a", "dimensions": DIMENSIONS + 1}, "the model has 32"),
    ],
)
def test_a_bad_input_is_refused_with_its_cause(tiny, body, cause):
    with pytest.raises(RequestError, match=cause):
        tiny[0].respond(body)


def test_an_embedding_model_refuses_chat(tiny):
    with pytest.raises(RequestError, match="only makes embeddings"):
        tiny[0].respond(chat(), "/v1/chat/completions")


def test_urgent_inputs_run_first_and_aborted_inputs_never_run(tiny):
    engine = tiny[0].engine
    for name, priority in (("low", 3), ("gone", 0), ("urgent", 0)):
        engine.add(Request(name, [5] * 20, 0, priority=priority))
    engine.abort("gone")
    assert [[v.request_id for v in step] for step in iter(engine.step, [])] == [["urgent"], ["low"]]


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("modules.json", lambda _: [], "BertModel, because it is not a decoder"),
        ("modules.json", lambda m: [*m, {"type": "x.Dense", "path": "3"}], "a x.Dense module"),
        ("1_Pooling/config.json", lambda _: {"pooling_mode": "median"}, "median"),
        ("config.json", lambda c: c | {"architectures": ["MyBert"]}, "MyBert, because its code"),
    ],
)
def test_an_unsupported_module_pooling_or_architecture_is_refused_by_name(
    tmp_path, file, change, cause
):
    save_encoder(tmp_path)
    (tmp_path / file).write_text(json.dumps(change(json.loads((tmp_path / file).read_text()))))
    with pytest.raises(SetupError, match=cause):
        EmbeddingModel(tmp_path)


@pytest.mark.parametrize(
    "lengths", [[1], [16, 16], [1, 2, 3, 3, 9, 17, 30], [5, 40, 5, 33]], ids=str
)
def test_a_gpus_single_attention_call_equals_a_call_for_each_length(lengths):
    qkv = torch.randn(sum(lengths), 3 * 32, generator=torch.Generator().manual_seed(0))
    packed, apart = (plan(lengths, 4, qkv.device) for plan in (attend_packed, attend_by_length))
    torch.testing.assert_close(packed(qkv), apart(qkv))
