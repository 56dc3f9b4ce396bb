"""Rerankers and classifiers give the scores of sentence-transformers and transformers."""

import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from gpu_worker.engine.errors import RequestError
from gpu_worker.text.tokenizer import Tokenizer
from tests.support.architectures import save_tiny
from tests.support.served_model import ServedModel
from tests.support.tiny_model import save_tokenizer

QUERY = "Which river is the longest?"
DOCUMENTS = [
    "Everest is high.",
    "The Nile is the longest river.",
    "",
    "日本の川",
    "It flows. " * 400,
]
REVIEWS = ["A lovely walk by the river.", "The mill was shut, and the tea was cold.", "Hm"]


@pytest.fixture(scope="module")
def reranker():
    return ServedModel("cross-encoder/ms-marco-MiniLM-L6-v2")


def rerank(model, query=QUERY, documents=DOCUMENTS, **fields):
    return model.respond({"query": query, "documents": documents, **fields}, "/v1/rerank")[
        "results"
    ]


def scores_of(results):
    return [r["relevance_score"] for r in sorted(results, key=lambda result: result["index"])]


@pytest.mark.parametrize("query", [QUERY, "Which river? " * 300], ids=["short", "long"])
def test_the_ms_marco_cross_encoder_gives_its_scores_best_first(reranker, query):
    oracle = CrossEncoder(str(reranker.folder), activation_fn=torch.nn.Sigmoid(), device="cpu")
    expected = oracle.predict([(query, document) for document in DOCUMENTS])
    results = rerank(reranker, query, truncate=True)
    np.testing.assert_allclose(scores_of(results), expected, rtol=1e-3)
    assert [result["index"] for result in results] == np.argsort(-expected).tolist()


def test_top_n_keeps_the_best_and_documents_come_back_if_asked(reranker):
    documents = [{"text": text} for text in DOCUMENTS[:4]]
    (best,) = rerank(reranker, documents=documents, top_n=1, return_documents=True)
    assert (best["index"], best["document"]) == (1, documents[1])
    assert len(rerank(reranker, documents=documents, top_n=9)) == 4


def test_a_long_pair_is_refused_unless_the_request_or_the_operator_truncates(reranker):
    lenient = ServedModel(reranker.folder, default_truncate=True)
    assert rerank(lenient) == rerank(reranker, truncate=True)
    assert lenient.loaded.cache_tag != reranker.loaded.cache_tag
    for model, fields in ((reranker, {}), (lenient, {"truncate": False})):
        with pytest.raises(RequestError, match="The query with document 4 is longer than the 512"):
            rerank(model, **fields)


@pytest.mark.parametrize("limit", [20, 21])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_as_transformers_cuts_it(reranker, tmp_path, limit, side):
    oracle = AutoTokenizer.from_pretrained(reranker.folder, truncation_side=side)
    oracle.save_pretrained(tmp_path)
    shutil.copy(reranker.folder / "config.json", tmp_path)
    texts = [" ".join(map(str, range(length))) for length in (1, 7, 8, 9, 10, 17, 30, 31)]
    for query in texts:
        pairs = list(Tokenizer(tmp_path, limit).encode_pairs(query, texts))
        expected = oracle([query] * len(texts), texts, truncation=True, max_length=limit)
        assert [pair.tokens for pair in pairs] == expected["input_ids"]
        assert [list(pair.types) for pair in pairs] == expected["token_type_ids"]
        assert [p.is_cut for p in pairs] == [bool(e.overflowing) for e in expected.encodings]


def test_the_sst_2_distilbert_gives_transformers_labels_and_probabilities():
    served = ServedModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    data = served.respond({"input": REVIEWS}, "/v1/classify")["data"]
    expected = pipeline("text-classification", str(served.folder), top_k=None, device="cpu")(
        REVIEWS
    )
    assert [(item["index"], item["label"]) for item in data[:2]] == [
        (0, "POSITIVE"),
        (1, "NEGATIVE"),
    ]
    for item, ranked in zip(data, expected, strict=True):
        by_label = {each["label"]: each["score"] for each in ranked}
        assert item["probs"] == pytest.approx(
            [by_label["NEGATIVE"], by_label["POSITIVE"]], abs=1e-5
        )
    with pytest.raises(RequestError, match="only classifies texts, so it cannot answer /v1/rerank"):
        rerank(served, documents=["a"])


@pytest.mark.parametrize(
    ("model_type", "config", "activation"),
    [
        ("bert", {"num_labels": 3}, "softmax"),
        ("xlm-roberta", {"num_labels": 1}, "sigmoid"),
        ("modernbert", {"num_labels": 3, "problem_type": "multi_label_classification"}, "sigmoid"),
        (
            "deberta-v2",
            {"num_labels": 1, "problem_type": "regression", "pooler_hidden_size": 64},
            "clone",
        ),
        ("qwen3", {"num_labels": 2, "pad_token_id": 2}, "softmax"),
        ("llama", {"num_labels": 2, "pad_token_id": None}, "softmax"),
    ],
)
def test_each_kind_of_classifier_gives_transformers_results(
    tmp_path, model_type, config, activation
):
    config = config | {"is_decoder": False}
    oracle = save_tiny(tmp_path, model_type, AutoModelForSequenceClassification, **config)
    save_tokenizer(tmp_path)
    # The tokenizer's first token is the padding token of these configs, so token ids are given.
    inputs = [AutoTokenizer.from_pretrained(tmp_path).encode(text)[1:] for text in REVIEWS]
    data = ServedModel(tmp_path).respond({"input": inputs}, "/v1/classify")["data"]
    for item, ids in zip(data, inputs, strict=True):
        logits = oracle(torch.tensor([ids])).logits[0]
        expected = logits.softmax(0) if activation == "softmax" else getattr(logits, activation)()
        assert item["probs"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert item["label"] == f"LABEL_{logits.argmax()}"


def test_the_adapter_gives_a_pair_its_token_types(reranker):
    adapted = ServedModel(reranker.folder, model_impl="transformers")
    own = scores_of(rerank(reranker, truncate=True))
    assert scores_of(rerank(adapted, truncate=True)) == pytest.approx(own, rel=1e-3)


@pytest.mark.parametrize(
    ("endpoint", "body"), [("/v1/embeddings", {"input": "a"}), ("/v1/completions", {"prompt": "a"})]
)
def test_a_reranker_refuses_other_endpoints(reranker, endpoint, body):
    with pytest.raises(RequestError, match="only reranks"):
        reranker.respond(body, endpoint)
